"""Flattens observations into float32 vectors, in gymnasium's layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from ggd_td.errors import InputError

Flattener = Callable[[Any], np.ndarray]


def build_flattener(space: spaces.Space) -> Flattener:
    """Unlike spaces.flatten, it never casts to the declared dtype, and it checks discrete values."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return lambda obs: np.array(obs, np.float32).reshape(-1)
    if isinstance(space, spaces.Discrete):
        return build_one_hot_encoder(space, np.array([space.start]), np.array([space.n]))
    if isinstance(space, spaces.MultiDiscrete):
        return build_one_hot_encoder(space, space.start.ravel(), space.nvec.ravel())
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        flatteners = {key: build_flattener(subspace) for key, subspace in subspaces}
        return lambda obs: np.concatenate([flatten(obs[key]) for key, flatten in flatteners.items()])
    return lambda obs: np.array(spaces.flatten(space, obs), np.float32)


def build_one_hot_encoder(space: spaces.Space, starts: np.ndarray, sizes: np.ndarray) -> Flattener:
    starts, sizes = starts.astype(int), sizes.astype(int)
    offsets, total_size = sizes.cumsum() - sizes, sizes.sum()

    def encode(obs: Any) -> np.ndarray:
        indices = np.ravel(obs) - starts
        if np.size(obs) != sizes.size or not ((indices >= 0) & (indices < sizes) & (indices % 1 == 0)).all():
            raise InputError(f"the observation {obs} is not in its space, {space}")
        one_hot = np.zeros(total_size, np.float32)
        one_hot[offsets + indices.astype(int)] = 1
        return one_hot

    return encode
