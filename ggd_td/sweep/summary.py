"""The summary and the warnings that a sweep prints before it starts."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ggd_td.plans import PlannedRun
from ggd_td.storage.flags import Flags
from ggd_td.storage.run_directory import compute_digest, normalize_newlines


def summarize_runs(statuses: Sequence[tuple[PlannedRun, str]]) -> list[str]:
    """A line for each script, environment and length, with the statuses of its runs."""
    groups = defaultdict(list)
    for run, status in statuses:
        steps = format_count(run.flags["total_timesteps"], "step")
        evaluations = format_count(count_evaluations(run.flags), "evaluation")
        groups[f"{run.script_name} on {run.env_title}, {steps}, {evaluations}"].append((run, status))
    lines = []
    for title, group in groups.items():
        variants = format_count(len({run.variant for run, _ in group}), "variant")
        seeds = format_count(len({run.flags["seed"] for run, _ in group}), "seed")
        counts = ", ".join(f"{count} {status}" for status, count in Counter(status for _, status in group).items())
        lines.append(f"{title}: {variants}, {seeds} ({counts})")
    return lines


def count_evaluations(flags: Flags) -> int:
    """PPO evaluates only between rollouts, so it may evaluate less often than --eval-every."""
    if not flags["eval_episodes"]:
        return 0
    steps_per_iteration = flags["num_envs"] * flags.get("num_steps", 1)
    iteration_count = math.ceil(flags["total_timesteps"] / steps_per_iteration) - 1  # the last always evaluates
    return min(iteration_count, iteration_count * steps_per_iteration // flags["eval_every"]) + 1


def describe_changed_scripts(runs: Sequence[PlannedRun], earlier_runs: Sequence[PlannedRun]) -> list[str]:
    """A warning for each script whose source differs from that of existing runs in the output directory."""
    files = {run.script_name: run.script for run in runs}
    scripts = {run.directory: (run, files[run.script_name]) for run in earlier_runs if run.script_name in files}
    scripts |= {run.directory: (run, run.script) for run in runs}
    digests = {file: compute_digest(normalize_newlines(Path(file).read_bytes())) for file in {x.script for x in runs}}
    changed_counts: Counter[str] = Counter()
    for run, file in scripts.values():
        if (saved := run.read_saved_run()) and saved.get_source_digest() != digests[file]:
            changed_counts[file] += 1
    return [
        f"{file} has changed since it made {format_count(count, 'run')} here. Old and new runs of a variant are "
        "reported as two variants, and those resumed across the change as a third. To rerun all, choose another --out"
        for file, count in changed_counts.items()
    ]


def describe_extended_runs(runs: Sequence[PlannedRun]) -> list[str]:
    """A warning if resuming these runs changes their total_timesteps."""
    saved_runs = [(run, saved) for run in runs if (saved := run.read_saved_run())]
    count = sum(run.flags["total_timesteps"] != saved.flags["total_timesteps"] for run, saved in saved_runs)
    warning = (
        f"{format_count(count, 'run')} here had another --total-timesteps. An extended run has other schedules "
        "than a new one, so it is reported as another variant. To rerun all, choose another --out"
    )
    return [warning] if count else []


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
