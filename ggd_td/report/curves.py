"""A run's learning curve, with the flags and the status that decide whether it is scored."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ggd_td.storage.flags import Flags
from ggd_td.variants import EXTENDED_FROM, NON_VARIANT_FLAGS

DEFAULT_METRIC = "return"  # the true return if the environment reports one, and otherwise the sum of its rewards
TRUE_RETURN = "eval/true_return"
RETURN = "eval/episodic_return"
ADDED_FLAGS = "added_flags"  # stored among the flags of a run from `sweep.py --flags`
Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Curve:
    script: str
    env_id: str
    variant: str
    seed: int
    flags: Flags
    status: str
    points: Points = field(default_factory=list)  # (step, value), by step. Several episodes may end at one step
    task_name: str = ""  # the `name` in its study's [[tasks]]
    tag: str = ""  # under which the points were logged, if known
    origin: Path | None = field(default=None, compare=False)  # the run directory, or the CSV file

    @property
    def env_title(self) -> str:
        return self.task_name or self.env_id

    @property
    def last_step(self) -> int:
        return self.points[-1][0] if self.points else 0


def is_per_episode(metric: str) -> bool:
    """Training episodes end at any step. Every other metric is logged on a schedule, and at the end of the run."""
    return metric.startswith("charts/") and metric not in ("charts/SPS", "charts/epsilon", "charts/learning_rate")


def merge_missing_runs(curves: Sequence[Curve]) -> list[Curve]:
    """A study may be run in parts. A run is missing only if no part has it, and is then listed once."""
    ignored = (NON_VARIANT_FLAGS - {"total_timesteps"}) | {"source", EXTENDED_FROM}
    groups: dict[str, list[Curve]] = {}  # in order of first appearance, so that variants keep the study's order
    for curve in curves:
        flags = {name: x for name, x in curve.flags.items() if name not in ignored}
        key = [curve.script, curve.env_id, curve.task_name, curve.variant, curve.seed, flags]
        groups.setdefault(json.dumps(key, sort_keys=True), []).append(curve)
    merged = []
    for group in groups.values():
        merged += [curve for curve in group if curve.status != "missing"] or group[:1]
    return merged


def validate_points(curve: Curve) -> Curve:
    """Sorts the points, and changes the status of a finished run that has none, or a non-finite one."""
    status = curve.status
    if status == "finished" and not curve.points:
        status = "without this metric"
    if status == "finished" and not all(math.isfinite(value) for _, value in curve.points):
        status = "not finite"
    return dataclasses.replace(curve, status=status, points=sorted(curve.points))
