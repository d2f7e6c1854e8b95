"""Flattens an environment's observations, one or a batch, into the vectors that an agent takes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from ggd_td.errors import InputError, require, reraise_as_input_error
from ggd_td.observations import build_flattener

FLATTENING_WRAPPERS = ("FlattenObservation", "FlatTask")  # the second is in users' copies of a 0.5.0 script


def get_unflattened_space(env: gym.Env) -> Space:
    """The observation space below the flattening wrapper of a script's make_env."""
    while isinstance(env, gym.Wrapper):
        if env.class_name() in FLATTENING_WRAPPERS:
            return env.env.observation_space
        env = env.env
    raise InputError("this requires a script whose make_env applies the FlattenObservation wrapper")


def flatten_observations(space: Space, obs: Any) -> tuple[np.ndarray, bool]:
    """Returns (B, O) in float32, and whether `obs` was a batch: a list, or a vector environment's observation."""
    flatten = build_flattener(space)
    prefix = "obs is neither an observation of the agent's environment nor a batch of them"
    with reraise_as_input_error(prefix, ValueError, TypeError, LookupError):
        batch = split_batch(space, obs)
        observations = [obs] if batch is None else batch
        require(observations, "the batch is empty")
        for observation in observations:
            check_shapes(space, observation)
        flat_obs = np.array([flatten(observation) for observation in observations])
        require(np.isfinite(flat_obs).all(), "it holds NaN or infinity")
    return flat_obs, batch is not None


def get_subspace_keys(space: Space) -> list[Any]:
    """Empty unless `space` is a Dict or a Tuple."""
    if isinstance(space, spaces.Dict):
        return list(space)
    return list(range(len(space))) if isinstance(space, spaces.Tuple) else []


def split_batch(space: Space, obs: Any) -> list[Any] | None:
    """None if `obs` is a single observation."""
    if get_subspace_keys(space) and isinstance(obs, list):
        return obs
    leaf_space: Any = space
    leaf = obs
    while keys := get_subspace_keys(leaf_space):
        leaf_space, leaf = leaf_space[keys[0]], leaf[keys[0]]
    if np.ndim(leaf) <= len(leaf_space.shape or ()):
        return None
    return list(iterate(batch_space(space, len(leaf)), obs) if get_subspace_keys(space) else np.asarray(obs))


def check_shapes(space: Any, obs: Any) -> None:
    """The flattener checks discrete values, but accepts any shape."""
    if keys := get_subspace_keys(space):
        for key in keys:
            check_shapes(space[key], obs[key])
    elif space.shape is not None and np.shape(obs) != space.shape:
        raise InputError(f"the shape {np.shape(obs)} is not {space.shape}")
