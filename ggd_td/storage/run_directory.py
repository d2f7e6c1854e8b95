"""Finds run directories, and reads and writes their args.json and script source. It runs none of their code."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ggd_td.errors import InputError, require, reraise_as_input_error
from ggd_td.storage import FORMAT
from ggd_td.storage.atomic import open_atomic
from ggd_td.storage.flags import Flags, build_args
from ggd_td.storage.migrations import migrate_flags


@dataclass(frozen=True)
class SavedRun:
    """A run directory's args.json, migrated to the current format."""

    path: Path
    script: str  # the file's name, without .py
    flags: Flags
    id: str | None = None  # of the W&B run
    previous_total_timesteps: list[int] = field(default_factory=list)  # not empty if resuming changed the total
    eval_env_count: int = 1  # copies of the environment that shared the evaluation's episodes

    @classmethod
    def read(cls, path: Path) -> Self:
        file = path / "args.json"
        require(file.is_file(), f"{path} holds no run: there is no {file}")
        with reraise_as_input_error(f"{file} is damaged", ValueError, RecursionError):
            metadata = json.loads(file.read_bytes())
        match metadata:
            case {
                "format": 1 | 2 | 3,
                "script": str(script),
                "args": {"env_id": str(), "seed": int(), "total_timesteps": int()},
            } if Path(script).name == script:  # a path here could point the tools at any file
                flags = migrate_flags(metadata["args"], metadata["format"])
                optional_keys = metadata.keys() & {"id", "previous_total_timesteps", "eval_env_count"}
                return cls(path, script, flags, **{key: metadata[key] for key in optional_keys})
        raise InputError(f"{file} does not describe a run in format 1, 2 or 3")

    def write(self, versions: dict[str, str]) -> None:
        metadata = {
            "format": FORMAT,
            "script": self.script,
            "args": self.flags,
            "versions": versions,
            "id": self.id,
            "previous_total_timesteps": self.previous_total_timesteps,
            "eval_env_count": self.eval_env_count,
        }
        with open_atomic(self.path / "args.json") as file:
            file.write(json.dumps(metadata, indent=2).encode())

    def build_args(self, args_class: Any) -> Any:
        """The run's flags as an instance of a script's Args."""
        prefix = f"{self.path / 'args.json'} is damaged, or is from another script ({self.script}.py)"
        with reraise_as_input_error(prefix, ValueError, TypeError):
            return build_args(args_class, self.flags)

    def write_source(self, source: bytes, step: int) -> None:
        suffix = f".from-step-{step}" if step else ""
        with open_atomic(self.path / f"{self.script}{suffix}.py") as file:
            file.write(source)

    def read_sources(self) -> list[bytes]:
        """Each saved copy of the script, the latest last. Runs from 0.3.0 and before saved none."""
        files = [file for file in self.path.glob("*.py") if file.name.startswith(f"{self.script}.")]
        files.sort(key=lambda file: (len(file.name), file.name))  # by step
        return [normalize_newlines(file.read_bytes()) for file in files]

    def get_source_digest(self) -> str:
        """Distinguishes runs whose scripts differed."""
        sources = sorted(set(self.read_sources()))
        return compute_digest(b"".join(sources)) if sources else "unknown"


def normalize_newlines(source: bytes) -> bytes:
    return source.replace(b"\r\n", b"\n")


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def is_run_directory(path: Path) -> bool:
    return (path / "args.json").is_file() and any((path / name).is_file() for name in ("checkpoint.pt", "agent.pt"))


def find_run_directories(root: Path) -> list[Path]:
    """`root` itself if it holds a run, and every run below it."""
    return sorted(file.parent for file in root.rglob("args.json"))
