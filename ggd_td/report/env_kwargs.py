"""Distinguishes environments by their --env-kwargs without revealing the values, which may be credentials or paths."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ggd_td.report.curves import Curve
from ggd_td.variants import assign_numbers


def anonymize_env_kwargs(curves: Sequence[Curve]) -> list[Curve]:
    """Replaces the distinct env_kwargs of each environment by #1, #2 and so on."""
    anonymized = list(curves)
    indices_by_env = defaultdict(list)
    for index, curve in enumerate(curves):
        if curve.flags.get("env_kwargs"):
            indices_by_env[curve.env_title].append(index)
    for indices in indices_by_env.values():
        numbers = assign_kwargs_numbers([curves[index] for index in indices])
        for index, number in zip(indices, numbers, strict=True):
            anonymized[index] = dataclasses.replace(curves[index], flags=curves[index].flags | {"env_kwargs": number})
    return anonymized


def assign_kwargs_numbers(curves: Sequence[Curve]) -> list[str]:
    keys = [get_kwargs_key(curve) for curve in curves]
    # Only a task_name can match environments across files, and only if it has one env_kwargs in each file.
    files = {file for file, _ in keys}
    if all(curve.task_name for curve in curves) and len(set(keys)) == len(files):
        return ["#1"] * len(curves)
    return assign_numbers(keys)


def get_kwargs_key(curve: Curve) -> tuple[Path | None, str]:
    """A number is valid only within its CSV file. A digest is valid everywhere."""
    kwargs = str(curve.flags["env_kwargs"])
    return curve.origin if kwargs.startswith("#") else None, kwargs


def describe_kwargs_numbers(curves: Sequence[Curve]) -> list[str]:
    """An example run for each number that appears in a title. The lines hold paths, so they are only printed."""
    examples: dict[str, dict[str, Path | None]] = defaultdict(dict)
    for curve in curves:
        examples[curve.env_title].setdefault(curve.flags.get("env_kwargs") or "none", curve.origin)
    return [
        f"{env_title} env-kwargs={number} is the environment of {origin}"
        for env_title, origins in examples.items()
        for number, origin in origins.items()
        if len(origins) > 1 and number != "none"
    ]
