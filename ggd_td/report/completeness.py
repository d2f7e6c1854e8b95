"""Finds finished runs whose curves lack points. Scoring them would reduce the steps at which all runs are scored."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ggd_td.report.curves import TRUE_RETURN, Curve, is_per_episode

SCHEDULE_FLAGS = ("eval_every", "num_envs", "num_steps")  # these determine the steps at which a run logs


def mark_incomplete_curves(curves: Sequence[Curve], total_timesteps: int, metric: str) -> list[Curve]:
    """For the runs of one table: changes the status of each finished run that cannot be scored with the others."""
    finished = [curve for curve in curves if curve.status == "finished"]
    needs_true_return = any(curve.tag == TRUE_RETURN for curve in finished)
    expected_gaps: dict[str, float] = {}
    for curve in finished:
        schedule = get_schedule(curve)
        expected_gaps[schedule] = min(expected_gaps.get(schedule, math.inf), compute_max_gap(curve))

    def get_status(curve: Curve) -> str:
        if curve.status != "finished":
            return curve.status
        if needs_true_return and curve.tag != TRUE_RETURN:
            return "without the true return"
        is_scheduled = "eval_every" in curve.flags and not is_per_episode(metric)
        has_gap = is_scheduled and compute_max_gap(curve) > 2 * expected_gaps[get_schedule(curve)]
        return "incomplete" if has_gap or is_truncated(curve, total_timesteps, metric) else "finished"

    return [dataclasses.replace(curve, status=get_status(curve)) for curve in curves]


def is_truncated(curve: Curve, total_timesteps: int, metric: str) -> bool:
    missing_steps, max_gap = total_timesteps - curve.last_step, compute_max_gap(curve)
    if is_per_episode(metric):  # the last episode is unfinished when the run ends
        return missing_steps > max(2 * max_gap, 0.1 * total_timesteps)
    if "total_timesteps" in curve.flags and missing_steps > 0.01 * total_timesteps:
        return True
    return missing_steps >= max_gap > 0  # another point was scheduled


def compute_max_gap(curve: Curve) -> int:
    """In steps, between two points or before the first."""
    steps = [0, *(step for step, _ in curve.points)]
    return max((later - earlier for earlier, later in itertools.pairwise(steps)), default=0)


def get_schedule(curve: Curve) -> str:
    return str([curve.flags.get(name) for name in SCHEDULE_FLAGS])
