"""A study's plan.json, and the status of each run in it. The sweep writes the file, and the report reads it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ggd_td.errors import InputError, reraise_as_input_error
from ggd_td.storage.atomic import open_atomic
from ggd_td.storage.checkpoints import read_progress
from ggd_td.storage.flags import Flags, format_flag
from ggd_td.storage.migrations import MIGRATED_FLAG_NAMES, migrate_flags
from ggd_td.storage.run_directory import SavedRun, is_run_directory
from ggd_td.variants import OUTPUT_FLAGS, PERFORMANCE_FLAGS

PLAN_FILE = "plan.json"
FLAG_MISMATCH = "made with other flags"


@dataclass(frozen=True)
class PlannedRun:
    script: str  # the file's path
    variant: str
    flags: Flags
    argv: list[str]
    directory: Path
    defaults: Flags = field(default_factory=dict)  # the script's, which apply to any flag that a saved run lacks
    task_name: str = ""  # the `name` in [[tasks]]
    added_flags: str = ""  # the sweep's --flags, without private values
    study_file: str = ""

    @property
    def script_name(self) -> str:
        return Path(self.script).name.removesuffix(".py")

    @property
    def env_title(self) -> str:
        return self.task_name or self.flags["env_id"]

    @property
    def log_file(self) -> Path:
        """Outside the run directory, since a script rejects a directory that holds other files."""
        return self.directory.parent / "logs" / f"{self.directory.name}.log"

    @property
    def failure_file(self) -> Path:
        return self.log_file.with_suffix(".failed")

    def read_saved_run(self) -> SavedRun | None:
        """None if the run has not started, or its args.json is damaged."""
        try:
            return SavedRun.read(self.directory) if is_run_directory(self.directory) else None
        except InputError:
            return None

    def find_changed_flags(self) -> list[str]:
        """Describes each saved flag that differs from the planned one. A higher total_timesteps extends the run."""
        run = SavedRun.read(self.directory)
        saved, total = self.defaults | run.flags, self.flags["total_timesteps"]
        ignored = OUTPUT_FLAGS | PERFORMANCE_FLAGS
        ignored |= MIGRATED_FLAG_NAMES - self.flags.keys()  # an edited copy of an older script lacks these
        if total >= saved["total_timesteps"] or total > read_progress(run).step:
            ignored |= {"total_timesteps"}
        changed = [name for name in saved if name not in ignored and saved[name] != self.flags.get(name)]
        return [describe_change(name, saved[name], self.flags.get(name)) for name in changed]

    def read_status(self) -> str:
        """finished, failed, unfinished, missing, damaged, or FLAG_MISMATCH."""
        status = "missing"
        try:
            if (self.directory / "checkpoint.pt").exists() or is_run_directory(self.directory):
                if self.find_changed_flags():
                    return FLAG_MISMATCH
                progress = read_progress(SavedRun.read(self.directory))
                if progress.is_finished and progress.step >= self.flags["total_timesteps"]:
                    return "finished"
                status = "unfinished"
        except InputError:
            return "damaged"
        return "failed" if self.failure_file.exists() else status


def describe_change(name: str, saved: Any, planned: Any) -> str:
    if name != "env_kwargs":
        return f"{format_flag(name)} was {saved}"
    # A value may be a credential, so name only the keys.
    saved, planned = (x if isinstance(x, dict) else {} for x in (saved, planned))
    keys = [key for key in saved | planned if key not in saved or key not in planned or saved[key] != planned[key]]
    return f"--env-kwargs differs in {', '.join(keys)}"


def read_plan(directory: Path) -> list[PlannedRun]:
    """Empty if `directory` has no plan."""
    file = directory / PLAN_FILE
    if not file.exists():
        return []
    prefix = f"{file} is damaged, or is not a study's plan"
    with reraise_as_input_error(prefix, KeyError, TypeError, ValueError, RecursionError):
        return [parse_entry(entry, directory) for entry in json.loads(file.read_bytes())]


def parse_entry(entry: dict[str, Any], directory: Path) -> PlannedRun:
    optional = {key: entry[key] for key in ("defaults", "task_name", "added_flags", "study_file") if key in entry}
    flags = fill_missing_flags(entry["flags"])
    return PlannedRun(entry["script"], entry["variant"], flags, entry["argv"], directory / entry["folder"], **optional)


def fill_missing_flags(flags: Flags) -> Flags:
    """For flags stored outside a run directory, with no format number. Those of a current script lack nothing."""
    return migrate_flags(flags, run_format=2)


def write_plan(directory: Path, runs: Sequence[PlannedRun], is_whole_study: bool = True) -> None:
    """Lists the runs, so that a report can tell which are missing.

    The runs of an earlier plan stay listed, unless they never started and the study no longer has them.
    """
    earlier_runs = [run for run in read_plan(directory) if run.directory.exists() or not is_whole_study]
    entries = {run.directory.name: asdict(run) for run in [*earlier_runs, *runs]}
    for entry in entries.values():
        entry["folder"] = entry.pop("directory").name
    with open_atomic(directory / PLAN_FILE) as file:
        file.write(json.dumps(list(entries.values())).encode())
