"""Expands a study file into its runs, and rejects it if a script would reject one of them."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggd_td.errors import InputError, require, reraise_as_input_error
from ggd_td.plans import PlannedRun
from ggd_td.scripts import SCRIPTS, find_script, import_script
from ggd_td.storage.flags import get_flags
from ggd_td.storage.run_directory import compute_digest
from ggd_td.sweep.arguments import format_public_flags, parse_script_args, split_flags
from ggd_td.sweep.study_file import StudyFile, TaskEntry, describe_unknown_choice, read_study_file
from ggd_td.sweep.study_filter import NO_FILTER, StudyFilter

MAX_NAME_BYTES = 240  # file systems allow 255, and a log's name adds a suffix


@dataclass(frozen=True)
class Study:
    runs: list[PlannedRun]
    slurm: dict[str, Any]


def plan_study(
    file: Path, output_directory: Path, study_filter: StudyFilter = NO_FILTER, added_argv: Sequence[str] = ()
) -> Study:
    """The runs are ordered by seed, so that a study that is stopped early is still balanced."""
    max_steps = study_filter.max_steps
    with reraise_as_input_error(str(file), InputError):
        study = read_study_file(file)
        runs = []
        for task in study_filter.select_tasks(study.tasks):
            runs += plan_task(task, study, output_directory, study_filter, added_argv)
        check_duplicate_runs(runs)
    longest = max(run.flags["total_timesteps"] for run in runs)
    message = f"--total-timesteps can only shorten runs, and the longest has {longest:,} steps"
    require(max_steps in (None, longest), message)
    return Study(sorted(runs, key=lambda run: run.flags["seed"]), study.slurm)


def plan_task(
    task: TaskEntry, study: StudyFile, output_directory: Path, study_filter: StudyFilter, added_argv: Sequence[str]
) -> list[PlannedRun]:
    script_file = locate_script(task.script, study.path.parent)
    script = import_script(script_file)
    defaults = get_flags(script.Args())
    study_path = str(study.path.resolve())
    runs = []
    for variant in task.variants:
        with reraise_as_input_error(f"{script_file.stem} on {task.title}, variant {variant}", InputError):
            argv = [x for text in (study.flags, task.flags, study.variants[variant]) for x in split_flags(text)]
            argv += [*added_argv, f"--env-id={task.env_id}", f"--exp-name={variant}"]
            args = parse_script_args(script, argv)
            if shortening_argv := study_filter.build_shortening_argv(get_flags(args)):
                argv += shortening_argv
                args = parse_script_args(script, argv)
        suffixes = build_suffixes(study_filter.max_steps if shortening_argv else None, added_argv)
        for seed in task.seeds:
            name = "__".join([task.title, script_file.stem, variant, str(seed), *suffixes])
            run = PlannedRun(
                script=str(script_file),
                variant=variant,
                flags=get_flags(dataclasses.replace(args, seed=seed)),
                argv=[*argv, f"--seed={seed}"],
                directory=output_directory / encode_directory_name(name),
                defaults=defaults,
                task_name=task.name,
                added_flags=format_public_flags(added_argv),
                study_file=study_path,
            )
            runs.append(run)
    return runs


def build_suffixes(shortened_steps: int | None, added_argv: Sequence[str]) -> list[str]:
    """For the name of a directory, so that a modified run is never resumed as one of the study's own."""
    suffixes = [f"{shortened_steps}-steps"] if shortened_steps else []
    if added_argv:
        suffixes.append(f"flags-{compute_digest(shlex.join(added_argv).encode(errors='replace'))}")
    return suffixes


def check_duplicate_runs(runs: Sequence[PlannedRun]) -> None:
    runs_by_name: dict[str, PlannedRun] = {}
    for run in runs:
        first = runs_by_name.setdefault(run.directory.name.casefold(), run)  # some file systems ignore case
        if first is not run:
            is_other_task = first.variant == run.variant and first.flags != run.flags
            hint = '. Give each of these tasks its own name = "..."' if is_other_task else ""
            prefix = f"{run.script_name} on {run.env_title}, variant {run.variant}"
            raise InputError(f"{prefix}: seed {run.flags['seed']} is listed twice{hint}")


def locate_script(reference: str, study_directory: Path) -> Path:
    """A path is relative to the study file. For a bare name, the working directory and our scripts come first."""
    name = reference.removesuffix(".py")
    is_bare_name = Path(name).name == name
    relative_to_study = study_directory / Path(f"{name}.py").expanduser()
    for candidate in (find_script(name) if is_bare_name else None, relative_to_study, Path(f"{name}.py")):
        if candidate and candidate.is_file():
            return candidate.resolve()
    require(is_bare_name, f"there is no script at {relative_to_study}")
    raise InputError(describe_unknown_choice(name, SCRIPTS, "script"))


def encode_directory_name(text: str) -> str:
    """Percent-encodes any text as one path component. Different texts give different names."""
    name = re.sub(r"[^\w.=+-]", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), text)
    require(len(name.encode()) <= MAX_NAME_BYTES, f"{text} is too long for a directory name")
    return name
