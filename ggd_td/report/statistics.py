"""Scores of a learning curve, and their statistics over seeds (Agarwal et al., arXiv 2108.13264).

`samples` holds one array of scores (seeds,) per environment.
"""

from collections.abc import Sequence

import numpy as np
from scipy import integrate, stats

from ggd_td.report.curves import Points

RESAMPLE_COUNT = 10_000
MIN_SEEDS = 3  # for an interval or a probability


def compute_final_value(points: Points) -> float:
    """The mean over the last tenth of the steps."""
    last_step = points[-1][0]
    return float(np.mean([value for step, value in points if step > 0.9 * last_step or step == last_step]))


def compute_area_under_curve(points: Points) -> float:
    """By the trapezoid rule, and divided by the range of steps, so that it is in the metric's units."""
    steps, values = average_by_step(points)
    return float(integrate.trapezoid(values, steps) / np.ptp(steps) if len(steps) > 1 else values[0])


SCORES = {"Final": compute_final_value, "Area": compute_area_under_curve}


def average_by_step(points: Points) -> tuple[np.ndarray, np.ndarray]:
    """The distinct steps (S,), and the mean value at each (S,)."""
    steps, indices, counts = np.unique([step for step, _ in points], return_inverse=True, return_counts=True)
    return steps, np.bincount(indices, [value for _, value in points]) / counts


def interpolate_points(points: Points, steps: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.interp(steps, *average_by_step(points))


def find_common_steps(curves: Sequence[Points]) -> list[int]:
    """The steps at which all curves have a point. If there are few, the sparsest curve's, within the range of all."""
    step_sets = [{step for step, _ in points} for points in curves]
    common, sparsest = set.intersection(*step_sets), min(step_sets, key=len)
    if len(common) >= max(2, len(sparsest) / 3):
        return sorted(common)
    last = min(map(max, step_sets))
    first = min(last, max(map(min, step_sets)))
    return sorted({first, last} | {step for step in sparsest if first < step < last})


def compute_iqm(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    """The interquartile mean."""
    return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)


def compute_bootstrap_interval(samples: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """The 95% percentile interval of the IQM, resampling seeds within each environment. None under MIN_SEEDS."""
    if min(map(len, samples)) < MIN_SEEDS:
        return None
    sorted_samples = [np.sort(sample) for sample in samples]  # so that the order of the runs has no effect
    result = stats.bootstrap(sorted_samples, compute_iqm, n_resamples=RESAMPLE_COUNT, method="percentile", rng=0)
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def compute_probability_of_improvement(samples: Sequence[np.ndarray], baselines: Sequence[np.ndarray]) -> float | None:
    """P(run > baseline run), with a tie as half, averaged over environments. None under MIN_SEEDS."""
    if min(map(len, [*samples, *baselines])) < MIN_SEEDS:
        return None
    probabilities = [
        stats.mannwhitneyu(sample, baseline, method="asymptotic").statistic / (len(sample) * len(baseline))
        for sample, baseline in zip(samples, baselines, strict=True)
    ]
    return float(np.mean(probabilities))
