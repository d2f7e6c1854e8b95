"""Reads and validates one file of TD errors: a run's snapshot, or an array from another codebase."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggd_td.errors import require
from ggd_td.storage.arrays import read_arrays

MIN_SAMPLES = 50
MAX_VALUES = 1_000_000  # more would only slow the fits
HEAD_NAMES = ("beta", "alpha", "variance", "loc")


@dataclass(frozen=True)
class Snapshot:
    file: Path
    source: Path  # the run directory, or the file itself
    variant: str  # sources of one variant are pooled in the figures
    key: str | None = None
    member_axis: str | None = None
    exact_nll: bool = False  # whether a beta head was trained with the exact GGD likelihood
    normalized: bool = False  # whether it is in units of normalized rewards, and not the environment's

    @property
    def step(self) -> int | None:
        return int(self.file.stem) if self.file.stem.isdecimal() else None

    @property
    def is_from_run(self) -> bool:
        """False if the user named the file itself."""
        return self.source != self.file

    def read(self, verbose: bool = False) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The errors (K members, N samples) in float64, and the heads' outputs by name, in the same shape."""
        arrays = read_arrays(self.file)
        key = self.select_key(list(arrays))
        errors = arrays[key]
        self.check_finite(errors, "errors")
        axes = self.find_member_axes(errors.shape, key)
        member_count = math.prod(errors.shape[axis] for axis in axes)
        sample_count = errors.size // max(member_count, 1)
        message = f"{self.file} has too few values: {sample_count} samples, and a fit needs {MIN_SAMPLES}"
        require(sample_count >= MIN_SAMPLES, message)
        require(errors.min() < errors.max(), f"{self.file} is constant: every error is {errors.flat[0]:g}")

        heads = {name: arrays[name] for name in HEAD_NAMES if name in arrays and name != key}
        for name, head in heads.items():
            self.check_finite(head, name)
            require(head.shape == errors.shape, f"{self.file}: {name} has shape {head.shape}, not {errors.shape}")
            require(name == "loc" or head.min() > 0, f"{self.file}: {name} must be positive")

        indices: slice | np.ndarray = slice(None)
        max_samples = max(MAX_VALUES // member_count, MIN_SAMPLES)
        if sample_count > max_samples:
            indices = np.sort(np.random.default_rng(0).choice(sample_count, max_samples, replace=False))
            if verbose:
                print(f"{self.file}: fitting a random {max_samples:,} of its {sample_count:,} samples", file=sys.stderr)

        def select_samples(array: np.ndarray) -> np.ndarray:
            matrix = np.moveaxis(array, axes, range(len(axes))).reshape(member_count, sample_count)
            return matrix[:, indices].astype(np.float64)

        return select_samples(errors), {name: select_samples(head) for name, head in heads.items()}

    def select_key(self, names: list[str]) -> str:
        """The name of the array that holds the errors. An unnamed array ignores --key."""
        if len(names) == 1 and not (self.key and names[0]):
            return names[0]
        key = self.key or "td_error"
        require(key in names, f"{self.file} has no array called {key}: choose one of {names} with --key")
        return key

    def find_member_axes(self, shape: tuple[int, ...], key: str) -> list[int]:
        """The axes along which errors share their sample. Counting those as samples would overstate the evidence."""
        if self.is_from_run:  # its samples are the last axis
            return list(range(len(shape) - 1))
        if self.member_axis is not None:
            tokens = [] if self.member_axis.lower() == "none" else [x.strip() for x in self.member_axis.split(",")]
            valid_axes = {str(axis): axis % len(shape) for axis in range(-len(shape), len(shape))}
            for token in tokens:
                require(token in valid_axes, f"{self.file} has no axis {token} for members: its shape is {shape}")
            axes = sorted({valid_axes[token] for token in tokens})
            has_twin_axis = len(shape) == 3 and shape[0] == 2 and axes == [1]  # SAC's (2, K, B)
            return [0, 1] if has_twin_axis else axes
        if sum(length > 1 for length in shape) <= 1:
            return []
        short_axes = [axis for axis in range(len(shape)) if axis != np.argmax(shape)]
        member_count = math.prod(shape[axis] for axis in short_axes)
        require(
            key == "td_error" and member_count <= min(100, max(shape) / 4),
            f"{self.file} has the shape {shape}, so the axes that index ensemble members are ambiguous. "
            "Pass --member-axis, as 0 or 0,1, or none if every value is a separate sample",
        )
        return short_axes

    def check_finite(self, array: np.ndarray, name: str) -> None:
        require(array.dtype.kind in "fiu", f"{self.file} holds {array.dtype} values in its {name}, not real numbers")
        invalid_count = np.count_nonzero(~np.isfinite(array))
        require(not invalid_count, f"{self.file} has {invalid_count} non-finite values (NaN or infinity) in its {name}")
