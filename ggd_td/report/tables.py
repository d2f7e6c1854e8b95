"""The contents of the report's tables, as plain text. markdown.py and latex.py format them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ggd_td.formatting import format_return
from ggd_td.report.comparisons import Comparison
from ggd_td.report.curves import TRUE_RETURN
from ggd_td.report.statistics import (
    MIN_SEEDS,
    SCORES,
    compute_bootstrap_interval,
    compute_iqm,
    compute_probability_of_improvement,
)
from ggd_td.variants import EXTENDED_FROM

STATISTICS = ("IQM [95%]", "P(> baseline)")


@dataclass(frozen=True)
class Table:
    title: str
    baseline: str
    rows: dict[str, list[str]]  # by label: the run count, and then the STATISTICS of each of the SCORES
    notes: Sequence[str] = ()


def build_tables(comparisons: Sequence[Comparison]) -> list[Table]:
    """A table per comparison, then an aggregate table for each algorithm that has several environments."""
    tables = [build_table(x.title, [x], list(x.variants), build_notes(x)) for x in comparisons]
    for algorithm in dict.fromkeys(comparison.algorithm for comparison in comparisons):
        group = select_longest([x for x in comparisons if x.algorithm == algorithm and x.finished_curves])
        if len(group) < 2:
            continue
        if labels := [label for label in group[0].variants if all(x.get_finished_curves(label) for x in group)]:
            title = f"{algorithm} on all {len(group)} environments, each scaled from its worst run (0) to its best (1)"
            tables.append(build_table(title, group, labels))
    return tables


def select_longest(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Each environment at its largest total_timesteps, so that none counts twice in an aggregate table."""
    totals = {x.environment: x.total_timesteps for x in sorted(comparisons, key=lambda x: x.total_timesteps)}
    return [x for x in comparisons if x.total_timesteps == totals[x.environment]]


def build_notes(comparison: Comparison) -> list[str]:
    notes, steps, finished = [], comparison.steps, comparison.finished_curves
    if any(curve.tag == TRUE_RETURN for curve in finished):
        notes.append(f"Scored by the environment's true return, {TRUE_RETURN}")
    if steps and any([step for step, _ in curve.points] != steps for curve in finished):
        step_range = f"the same {len(steps)} steps, from {steps[0]:,} to {steps[-1]:,}"
        notes.append(f"The runs log at different steps. All are scored at {step_range}")
    versions = defaultdict(set)
    for curve in finished:
        versions[curve.script].add(str(curve.flags["source"]))
    notes += [f"The runs come from {len(x)} versions of {script}" for script, x in versions.items() if len(x) > 1]
    if any(curve.flags.get(EXTENDED_FROM) for curve in finished):
        notes.append("extended-from gives the earlier --total-timesteps of runs that were resumed with another")
    if any(0 < len(comparison.get_finished_curves(label)) < MIN_SEEDS for label in comparison.variants):
        notes.append(f"An interval or a probability needs {MIN_SEEDS} seeds")
    for label, curves in comparison.variants.items():
        for status in sorted({curve.status for curve in curves} - {"finished"}):
            seeds = ", ".join(map(str, sorted(curve.seed for curve in curves if curve.status == status)))
            notes.append(f"Excluded as {status}: {label}, seed {seeds}")
    return notes


def build_table(
    title: str, comparisons: Sequence[Comparison], labels: Sequence[str], notes: Sequence[str] = ()
) -> Table:
    baseline = comparisons[0].baseline if len({x.baseline for x in comparisons}) == 1 else None
    no_baseline = "none that these environments have in common" if len(comparisons) > 1 else "none among these runs"
    rows = {}
    for label in labels:
        finished_count = sum(len(x.get_finished_curves(label)) for x in comparisons)
        planned_count = sum(len(x.variants[label]) for x in comparisons)
        rows[label] = [f"{finished_count} of {planned_count}"]
        for score in SCORES:
            rows[label].append(format_iqm(comparisons, label, score))
            rows[label].append(format_probability(comparisons, label, baseline, score))
    return Table(title, baseline or no_baseline, rows, notes)


def format_iqm(comparisons: Sequence[Comparison], label: str, score: str) -> str:
    """The interquartile mean and its interval. The scores of several comparisons are normalized first."""
    samples = [x.get_sample(label, score, normalize=len(comparisons) > 1) for x in comparisons]
    if not all(map(len, samples)):
        return "-"
    iqm = format_return(float(compute_iqm(*samples)))
    interval = compute_bootstrap_interval(samples)
    return f"{iqm} [{format_return(interval[0])}, {format_return(interval[1])}]" if interval else iqm


def format_probability(comparisons: Sequence[Comparison], label: str, baseline: str | None, score: str) -> str:
    """The probability of improvement over the baseline."""
    samples = [x.get_sample(label, score) for x in comparisons]
    if baseline is None or not all(map(len, samples)):
        return "-"
    if label == baseline:
        return "baseline"
    probability = compute_probability_of_improvement(samples, [x.get_sample(baseline, score) for x in comparisons])
    return "-" if probability is None else f"{probability:.2f}"
