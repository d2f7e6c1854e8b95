"""Creates one environment, with flat observations and guards against silently wrong results."""

import copy
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ggd_td.errors import InputError, is_user_env_error, require, reraise_as_input_error
from ggd_td.observations import build_flattener
from ggd_td.seeding import fork_rng

MAX_ACTION_COMBINATIONS = 4_096
FLOAT32_MAX = float(np.finfo(np.float32).max)
MIN_SECRET_LENGTH = 4  # a shorter value would match ordinary words


class NonFiniteEnvError(FloatingPointError):
    """The environment gave NaN or infinity, which has not reached the agent."""


def make_flat_env(args: Any, /, **kwargs: Any) -> gym.Env:
    """gym.make, --env-wrappers and --time-feature. Observations become flat, and discrete actions an index."""
    wrapper_names = getattr(args, "env_wrappers", ())
    if (":" in args.env_id or wrapper_names) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    warnings.filterwarnings("ignore", ".*is out of date")  # the paper's environments are the v4 ones
    with fork_rng(args.seed):
        wrappers = [import_wrapper(name) for name in wrapper_names]  # first, as their modules may register env_id
        make = partial(gym.make, args.env_id, **copy.deepcopy(kwargs))  # a constructor may change its arguments
        env = call_env_code(make, f"cannot use {args.env_id}", kwargs)
        if kwargs.get("max_episode_steps"):
            remove_inner_time_limits(env)
        for name, wrapper in zip(wrapper_names, wrappers, strict=True):
            env = call_env_code(partial(wrapper, env), f"--env-wrappers cannot apply {name}", kwargs)
            require(isinstance(env, gym.Env), f"--env-wrappers: {name} returned no environment")
    if args.time_feature:
        add_time_feature = partial(gym.wrappers.TimeAwareObservation, env, normalize_time=True)
        env = call_env_code(add_time_feature, f"cannot use --time-feature on {args.env_id}", kwargs)
    advice = "Select or convert them with --env-wrappers"
    with reraise_as_input_error(f"cannot flatten the observations {env.observation_space}. {advice}", Exception):
        env = FlattenObservation(env)
    is_discrete = isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return flatten_discrete_actions(env) if is_discrete else env


def call_env_code(function: Callable, prefix: str, kwargs: dict[str, Any]) -> Any:
    """A library's error becomes an InputError. One from the user's own code keeps its traceback."""
    try:
        return function()
    except Exception as error:
        cause: BaseException = error
    # Outside the handler, or the new exception would chain one whose message has the values of kwargs.
    while isinstance(cause, TypeError) and " with kwargs (" in str(cause) and cause.__cause__:
        cause = cause.__cause__  # each gym.make raises a constructor's TypeError again, and adds those values
    if isinstance(cause, gym.error.DependencyNotInstalled) and "box2d" in str(cause).lower():
        raise InputError(f"{prefix}: it needs Box2D. In the clone, run: uv sync --inexact --extra lunarlander")
    if is_user_env_error(cause):
        raise cause
    message = str(cause) or type(cause).__name__
    raise InputError(f"{prefix}: {message if isinstance(cause, InputError) else redact_values(message, kwargs)}")


def redact_values(message: str, value: Any, key: str = "") -> str:
    """Replaces each string or number in `value` by its key, since it may be a credential."""
    if type(value) in (str, int, float) and len(str(value)) >= MIN_SECRET_LENGTH:
        return message.replace(repr(value), f"<{key}>").replace(str(value), f"<{key}>")
    if isinstance(value, dict):
        for child_key, child in value.items():
            message = redact_values(message, child, child_key)
    if isinstance(value, list | tuple):
        for child in value:
            message = redact_values(message, child, key)
    return message


def remove_inner_time_limits(env: gym.Env) -> None:
    """An environment that wraps another gym.make has that one's limit too, which would override a longer one."""
    is_below_limit = False
    while isinstance(env, gym.Wrapper):
        is_below_limit = is_below_limit or isinstance(env, gym.wrappers.TimeLimit)
        while is_below_limit and isinstance(env.env, gym.wrappers.TimeLimit):
            env.env = env.env.env
        env = env.env


def import_wrapper(name: str) -> Callable:
    require(":" in name, f"--env-wrappers takes module:Class, not {name}")
    wrapper = call_env_code(partial(pkgutil.resolve_name, name), f"--env-wrappers cannot import {name}", {})
    require(callable(wrapper), f"--env-wrappers: {name} is not callable")
    return wrapper


class FlattenObservation(gym.Wrapper):
    """Gives finite float32 vectors as observations, and finite floats as rewards. Its seed reaches the spaces."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(env.observation_space),))
        self.flatten = build_flattener(env.observation_space)
        for name in ("observation_space", "action_space"):  # copies of an environment may share theirs
            vars(env.unwrapped)[name] = copy.deepcopy(getattr(env.unwrapped, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:  # offset, or the spaces would repeat the environment's own draws
            self.unwrapped.observation_space.seed(seed + 2**32)
            self.unwrapped.action_space.seed(seed + 2**33)
        obs, info = self.env.reset(seed=seed, options=options)
        return self.convert_observation(obs), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.convert_observation(obs), convert_reward(reward), terminated, truncated, info

    def convert_observation(self, obs: Any) -> np.ndarray:
        flat_obs = self.flatten(obs)
        if not is_finite(flat_obs):
            raise NonFiniteEnvError("non-finite observation")
        return flat_obs


def convert_reward(reward: Any) -> float:
    if not isinstance(reward, float):
        require(np.size(reward) == 1, "the environment's reward must be one number, not several")
        reward = np.asarray(reward, float).item()
    if not abs(reward) <= FLOAT32_MAX:
        raise NonFiniteEnvError("non-finite reward")
    return float(reward)


def is_finite(array: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(array)) == array.size  # faster than .all() on a few numbers


def flatten_discrete_actions(env: gym.Env) -> gym.Env:
    """Makes each combination of the discrete choices one index."""
    actions = list_actions(env.action_space)
    return gym.wrappers.TransformAction(env, lambda index: copy.copy(actions[index]), spaces.Discrete(len(actions)))


def list_actions(space: Any) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        return list(range(space.start, space.start + space.n))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), space.dtype)
    combination_count = space.nvec.prod(dtype=float)
    message = f"the action space has {combination_count:.4g} combinations, and the limit is {MAX_ACTION_COMBINATIONS:,}"
    require(combination_count <= MAX_ACTION_COMBINATIONS, message)
    return [(space.start + np.reshape(x, space.shape)).astype(space.dtype) for x in np.ndindex(*space.nvec.flat)]


def reject_normalization_wrappers(env: gym.Env) -> None:
    while isinstance(env, gym.Wrapper):
        cause = f"{env.class_name()} would have other statistics in evaluation"
        require(not vars(env).get("_update_running_mean"), f"{cause}. Use --norm-obs and --norm-reward")
        env = env.env
