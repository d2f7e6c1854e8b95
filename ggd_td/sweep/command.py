"""Runs every task, variant and seed of a study, locally or on a Slurm cluster.

    python benchmarks/sweep.py benchmarks/studies/quick.toml
    python benchmarks/sweep.py benchmarks/studies/quick.toml --seeds 1 --total-timesteps 4096
    python benchmarks/sweep.py benchmarks/studies/quick.toml --flags "--gamma 0.9"

Repeat the command to resume: finished runs are skipped, and the others resume from their checkpoints.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from ggd_td.errors import InputError, exit_on_input_error, require, reraise_as_input_error
from ggd_td.plans import FLAG_MISMATCH, PlannedRun, read_plan, write_plan
from ggd_td.sweep.arguments import split_flags
from ggd_td.sweep.local import run_locally
from ggd_td.sweep.planning import build_suffixes, plan_study
from ggd_td.sweep.process import build_command
from ggd_td.sweep.study_filter import NO_FILTER, StudyFilter
from ggd_td.sweep.summary import describe_changed_scripts, describe_extended_runs, format_count, summarize_runs

CPU_COUNT = os.process_cpu_count() or 1


@dataclass
class Args:
    study: tyro.conf.Positional[Path]
    """the study, a TOML file"""
    out: Path | None = None
    """the output directory (default: runs/ and the study's name, with a suffix for --total-timesteps or --flags)"""
    flags: str = ""
    """flags to add to every run, in quotes. These runs are stored and reported apart from the study's own"""
    workers: int = CPU_COUNT
    """concurrent local runs, each on one thread"""
    dry_run: bool = False
    """validate the study, print the status of each task's runs, and start nothing"""
    commands: bool = False
    """a dry run that also prints each run's status and command"""
    slurm: bool = False
    """submit the runs as a job array, with the study's [slurm] settings, and return at once"""
    study_filter: Annotated[StudyFilter, tyro.conf.arg(name="")] = NO_FILTER


def run_sweep(args: Args) -> None:
    require(args.workers >= 1, f"--workers must be 1 or more, not {args.workers}")
    with reraise_as_input_error("--flags", InputError):
        added_argv = split_flags(args.flags)
    suffixes = build_suffixes(args.study_filter.max_steps, added_argv)
    output_directory = (args.out or Path("runs", "-".join([get_study_name(args.study), *suffixes]))).expanduser()
    study = plan_study(args.study, output_directory, args.study_filter, added_argv)
    earlier_runs = read_plan(output_directory)
    if not args.out:
        check_same_study(args.study, earlier_runs)

    statuses = [(run, run.read_status()) for run in study.runs]
    pending = [run for run, status in statuses if status != "finished"]
    if args.commands:
        for run, status in statuses:
            print(f"{status}: {shlex.join(build_command(run))}")
    print("\n".join(summarize_runs(statuses)))
    print(f"{format_count(len(study.runs), 'run')} in {output_directory}, {len(pending)} to do", flush=True)
    resumable = [run for run, status in statuses if status in ("unfinished", "failed")]
    for warning in describe_changed_scripts(study.runs, earlier_runs) + describe_extended_runs(resumable):
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    if args.dry_run or args.commands:
        return

    for run, status in statuses:
        if status == FLAG_MISMATCH:
            changes = "; ".join(run.find_changed_flags())
            raise InputError(f"{run.directory} was {status}: {changes}. Move it, or choose another --out")
    write_plan(output_directory, study.runs, is_whole_study=args.study_filter == NO_FILTER and not added_argv)
    if args.slurm and pending:
        submit_to_slurm(pending, output_directory, study.slurm)
    else:
        run_locally(pending, args.workers)
    print(f"For the results: {shlex.join([*get_report_command(), str(output_directory)])}")


def get_study_name(file: Path) -> str:
    """The stem, after any subdirectories of studies/: studies/paper/ppo.toml is paper-ppo."""
    path = file.resolve()
    for directory in path.parents:
        if Path.cwd().is_relative_to(directory) and directory.name != "studies":
            break  # a studies/ above the project is unrelated to it
        if directory.name == "studies":
            return "-".join([*path.parent.relative_to(directory).parts, file.stem])
    return file.stem


def check_same_study(file: Path, earlier_runs: Sequence[PlannedRun]) -> None:
    """Two study files of one name have the same default output directory. A file that was moved is the same study."""
    for other_file, directory in {run.study_file: run.directory.parent for run in earlier_runs}.items():
        is_other_study = Path(other_file).is_file() and not file.samefile(other_file)
        require(not is_other_study, f"{directory} holds the runs of {other_file}. Choose a directory with --out")


def submit_to_slurm(runs: list[PlannedRun], output_directory: Path, settings: dict[str, Any]) -> None:
    try:
        from ggd_td.sweep.slurm import submit_runs
    except ImportError as error:
        raise InputError(f"{error}. --slurm needs: uv sync --inexact --extra slurm") from error
    print(f"Submitted job {submit_runs(runs, output_directory, settings)}. --dry-run shows its progress")


def get_report_command() -> list[str]:
    program = Path(sys.argv[0])
    return ["python", str(program.with_name("report.py"))] if program.name == "sweep.py" else ["ggd-td-report"]


def join_flags_value(argv: Sequence[str]) -> list[str]:
    """Rewrites `--flags VALUE` as `--flags=VALUE`. Otherwise tyro parses a VALUE that starts with -- as a flag."""
    joined: list[str] = []
    for argument in argv:
        if joined and joined[-1] == "--flags":
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def main() -> None:
    with exit_on_input_error():
        run_sweep(tyro.cli(Args, args=join_flags_value(sys.argv[1:]), description=__doc__))
