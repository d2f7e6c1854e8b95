"""Reads a study file, and rejects one with invalid keys, types or size. docs/studies.md gives the format."""

import difflib
import tomllib
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from ggd_td.errors import InputError, require

STUDY_KEYS = {"seeds": list[int], "flags": str, "variants": dict, "tasks": list[dict], "slurm": dict}
TASK_KEYS = {"name": str, "script": str, "env_id": str, "flags": str, "seeds": list[int], "variants": list[str]}
SLURM_KEYS = {"partition": str, "account": str, "memory": str, "minutes": int, "gpus": int, "setup": list[str]}
MAX_RUNS = 100_000
MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class TaskEntry:
    """One [[tasks]] table: a script on an environment."""

    script: str
    env_id: str
    seeds: list[int]
    variants: list[str]
    name: str = ""
    flags: str = ""

    @property
    def title(self) -> str:
        return self.name or self.env_id


@dataclass(frozen=True)
class StudyFile:
    path: Path
    flags: str
    variants: dict[str, str]  # flags by name
    tasks: list[TaskEntry]
    slurm: dict[str, Any]


def read_study_file(file: Path) -> StudyFile:
    table = read_toml(file)
    check_table(table, STUDY_KEYS, "the study", required=("variants", "tasks"))
    check_table(table.get("slurm", {}), SLURM_KEYS, "[slurm]")
    variants = parse_variants(table["variants"])
    inherited = {"seeds": table.get("seeds", []), "variants": list(variants)}
    tasks, run_count = [], 0
    for entry in table["tasks"]:
        task = parse_task(inherited | entry, variants)
        run_count += len(task.seeds) * len(task.variants)
        require(run_count <= MAX_RUNS, f"its tasks, variants and seeds make more than {MAX_RUNS:,} runs. Split it")
        tasks.append(task)
    return StudyFile(file, table.get("flags", ""), variants, tasks, table.get("slurm", {}))


def read_toml(file: Path) -> dict[str, Any]:
    require(file.stat().st_size <= MAX_BYTES, f"a study file may hold {MAX_BYTES:,} bytes at most")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError("the file is not UTF-8. Save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(str(error)) from error
    except RecursionError as error:
        raise InputError("its lists or tables are nested too deeply") from error


def parse_variants(table: dict[str, Any]) -> dict[str, str]:
    variants = {}
    for key, flags in table.items():
        if isinstance(flags, dict) and flags:  # TOML reads a.b as b inside a
            raise InputError(f'a name with a dot needs quotes: write "{key}.{next(iter(flags))}" = ...')
        name = parse_name(key, "variant")
        require(name not in variants, f"the variant {name} is listed twice")
        variants[name] = flags
    check_table(variants, dict.fromkeys(variants, str), "[variants]")
    return variants


def parse_task(entry: dict[str, Any], known_variants: Collection[str]) -> TaskEntry:
    check_table(entry, TASK_KEYS, "[[tasks]]", required=("script", "env_id", "seeds", "variants"))
    name = parse_name(entry["name"], "task") if "name" in entry else ""
    for seed in entry["seeds"]:
        require(0 <= seed < 2**32, f"seeds must be 0 to 2^32 - 1, not {seed}")
    variants = [normalize_spaces(variant) for variant in entry["variants"]]
    for variant in variants:
        check_choice(variant, known_variants, "variant")
    fields: dict[str, Any] = entry | {"name": name, "variants": variants}
    return TaskEntry(**fields)


def parse_name(text: str, kind: str) -> str:
    name = normalize_spaces(text)
    require(name.strip(), f"a {kind}'s name is blank")
    require(name.isprintable(), f"the {kind}'s name {name!r} holds an unprintable character")
    return name


def normalize_spaces(name: str) -> str:
    """A pasted name may hold a non-breaking space, and must match the same name when it is typed."""
    if name.isascii():
        return name
    return "".join(" " if unicodedata.category(character) == "Zs" else character for character in name)


def check_table(table: dict[str, Any], types: dict[str, Any], table_name: str, required: tuple[str, ...] = ()) -> None:
    """The messages name types and never values, since flags may hold --env-kwargs."""
    for key, value in table.items():
        check_choice(key, types, f"key in {table_name}")
        value_type, item_types = get_origin(types[key]) or types[key], get_args(types[key])
        prefix = f"{key} in {table_name} must be {types[key] if item_types else value_type.__name__}"
        require(type(value) is value_type, f"{prefix}, not {type(value).__name__}")
        for item in value if item_types else []:
            require(type(item) in item_types, f"{prefix}, but holds a {type(item).__name__}")
    for key in required:
        require(table.get(key), f"{table_name} needs {key}")


def check_choice(name: str, choices: Collection[str], kind: str) -> None:
    if name not in choices:
        raise InputError(describe_unknown_choice(name, choices, kind))


def describe_unknown_choice(name: str, choices: Collection[str], kind: str) -> str:
    matches = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(choices)}"
    return f"unknown {kind}: {name}. {hint}"
