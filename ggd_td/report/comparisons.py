"""Groups curves into comparisons, each of one algorithm, one environment and one total_timesteps."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ggd_td.errors import require
from ggd_td.report.completeness import mark_incomplete_curves
from ggd_td.report.curves import ADDED_FLAGS, DEFAULT_METRIC, Curve, Points, is_per_episode
from ggd_td.report.statistics import SCORES, find_common_steps, interpolate_points
from ggd_td.variants import (
    ENV_FLAGS,
    EXTENDED_FROM,
    NON_VARIANT_FLAGS,
    build_labels,
    find_differing_flags,
    format_list,
    format_settings,
)

ALGORITHM_BY_FLAG = {"q_lr": "SAC", "gae_lambda": "PPO", "start_e": "DQN"}


@dataclass
class Comparison:
    algorithm: str
    environment: str
    total_timesteps: int  # 0 if unknown
    variants: dict[str, list[Curve]]  # by label
    baseline: str | None = None  # a label
    steps: list[int] | None = None  # at which every run is scored. None scores all points of each run

    @property
    def title(self) -> str:
        length = f", {self.total_timesteps:,} steps" if self.total_timesteps else ""
        return f"{self.algorithm} on {self.environment}{length}"

    @property
    def curves(self) -> list[Curve]:
        return [curve for curves in self.variants.values() for curve in curves]

    @property
    def finished_curves(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.status == "finished"]

    def get_finished_curves(self, label: str) -> list[Curve]:
        return [curve for curve in self.variants.get(label, []) if curve.status == "finished"]

    def get_scored_points(self, curve: Curve) -> Points:
        if self.steps is None:
            return curve.points
        return list(zip(self.steps, interpolate_points(curve.points, self.steps), strict=True))

    @cached_property
    def samples(self) -> dict[str, dict[str, np.ndarray]]:
        """By score and label, the values (finished runs,)."""
        points = {label: list(map(self.get_scored_points, self.get_finished_curves(label))) for label in self.variants}
        return {
            score: {label: np.array(list(map(compute_score, runs))) for label, runs in points.items()}
            for score, compute_score in SCORES.items()
        }

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """By score, the minimum and the maximum over all runs."""
        values = {score: np.concatenate(list(samples.values())) for score, samples in self.samples.items()}
        return {score: (x.min(), x.max()) for score, x in values.items()}

    def get_sample(self, label: str, score: str, normalize: bool = False) -> np.ndarray:
        sample = self.samples[score].get(label, np.empty(0))
        if not normalize:
            return sample
        minimum, maximum = self.ranges[score]
        return (sample - minimum) / (maximum - minimum or 1)


def build_comparisons(
    curves: Sequence[Curve], baseline: str | None = None, metric: str = DEFAULT_METRIC
) -> list[Comparison]:
    groups = defaultdict(list)
    for curve, environment in zip(curves, build_env_labels(curves), strict=True):
        groups[get_algorithm(curve), environment].append(curve)
    comparisons = []
    for (algorithm, environment), group in groups.items():
        for total_timesteps, runs in group_by_total_timesteps(group).items():
            variants = group_by_variant(mark_incomplete_curves(runs, total_timesteps, metric))
            comparison = Comparison(algorithm, environment, total_timesteps, variants)
            comparison.baseline = find_baseline(variants, baseline)
            # Each training episode is a sample, so none is dropped for lack of a common step.
            if not is_per_episode(metric) and comparison.finished_curves:
                comparison.steps = find_common_steps([curve.points for curve in comparison.finished_curves])
            comparisons.append(comparison)
    labels = "; ".join(dict.fromkeys(label for comparison in comparisons for label in comparison.variants))
    require(baseline is None or any(x.baseline for x in comparisons), f"--baseline {baseline} is none of: {labels}")
    return comparisons


def get_algorithm(curve: Curve) -> str:
    """Identified by its flags if possible, since a copy of a script may have any name.

    The flags that a sweep added are part of it, so that those runs get their own tables and their own baseline.
    """
    from_flags = [name for flag, name in ALGORITHM_BY_FLAG.items() if flag in curve.flags]
    name = [*from_flags, *re.findall("SAC|PPO|DQN", curve.script.upper()), curve.script][0]
    return f"{name} with {curve.flags[ADDED_FLAGS]}" if curve.flags.get(ADDED_FLAGS) else name


def build_env_labels(curves: Sequence[Curve]) -> list[str]:
    """Each run's env_title, and the flags that distinguish its environment from others with that title."""
    flags_by_title = defaultdict(list)
    for curve in curves:
        flags_by_title[curve.env_title].append(get_env_flags(curve))
    shown = {title: find_differing_flags(group) for title, group in flags_by_title.items()}
    return [" ".join([x.env_title, *format_settings(get_env_flags(x), shown[x.env_title])]) for x in curves]


def get_env_flags(curve: Curve) -> dict[str, str]:
    flags = {name: json.dumps(curve.flags[name]).strip('"') for name in ENV_FLAGS if name in curve.flags}
    return flags | {
        "env_id": curve.env_id,
        "env_kwargs": curve.flags.get("env_kwargs") or "none",
        "env_wrappers": format_list(curve.flags.get("env_wrappers")),
    }


def group_by_total_timesteps(curves: Sequence[Curve]) -> dict[int, list[Curve]]:
    """A run without total_timesteps joins a group whose total is within 10% of its last step."""
    totals = {curve.flags["total_timesteps"] for curve in curves if "total_timesteps" in curve.flags}
    last_steps = [x.last_step for x in curves if x.status == "finished" and "total_timesteps" not in x.flags]
    for last_step in sorted(last_steps, reverse=True):
        if not any(0.9 * total <= last_step <= 1.1 * total for total in totals):
            totals.add(last_step)

    def find_nearest_total(last_step: int) -> int:
        candidates = [total for total in totals if last_step <= 1.1 * total] or totals
        return min(candidates, key=lambda total: abs(total - last_step), default=0)

    groups = defaultdict(list)
    for curve in curves:
        groups[curve.flags.get("total_timesteps") or find_nearest_total(curve.last_step)].append(curve)
    return groups


def group_by_variant(curves: Sequence[Curve]) -> dict[str, list[Curve]]:
    curves = infer_missing_sources(curves)
    labels = build_labels([(curve.variant, curve.flags | {"script": curve.script}) for curve in curves])
    variants: dict[str, list[Curve]] = defaultdict(list)
    seen_seeds = set()
    for label, curve in zip(labels, curves, strict=True):
        if curve.status == "finished":
            if (label, curve.seed) in seen_seeds:  # not an independent sample
                curve = dataclasses.replace(curve, status="repeated")
            seen_seeds.add((label, curve.seed))
        variants[label].append(curve)
    return dict(variants)


def infer_missing_sources(curves: Sequence[Curve]) -> list[Curve]:
    """A run that has not started has no source digest, and a run from a CSV may have none.

    It gets the digest of the version of its script that has the same flag names, if there is exactly one.
    """

    def get_signature(curve: Curve) -> tuple[str, frozenset[str]]:
        return curve.script, frozenset(curve.flags) - NON_VARIANT_FLAGS - {"source", EXTENDED_FROM}

    digests = defaultdict(set)
    for curve in curves:
        if "source" in curve.flags:
            digests[get_signature(curve)].add(str(curve.flags["source"]))
    inferred = {signature: min(sources) for signature, sources in digests.items() if len(sources) == 1}
    return [
        dataclasses.replace(curve, flags={"source": inferred.get(get_signature(curve), "unknown")} | curve.flags)
        for curve in curves
    ]


def find_baseline(variants: dict[str, list[Curve]], requested: str | None) -> str | None:
    """The requested variant, with no fallback. By default the one named baseline, or else a plain squared error."""
    first_runs = {label: runs[0] for label, runs in variants.items()}
    labels = sorted(variants, key=lambda label: bool(first_runs[label].flags.get(EXTENDED_FROM)))  # extended last
    if requested is not None:
        candidates = [label for label in labels if label == requested]
        candidates += [label for label in labels if first_runs[label].variant == requested]
    else:
        candidates = [label for label in labels if first_runs[label].variant.lower() == "baseline"]
        candidates += [label for label in labels if has_squared_error_loss(first_runs[label])]
    return next(iter(candidates), None)


def has_squared_error_loss(curve: Curve) -> bool:
    loss = curve.flags.get("critic_loss"), curve.flags.get("regularizer")
    return loss == ("mse", "none") or curve.script in ("sac_continuous", "ppo_continuous")
