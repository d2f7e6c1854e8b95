"""Converts between an agent's actions, which are indices or span [-1, 1], and the environment's actions.

A script converts in one direction, in NumPy. Export needs that in torch, and the critic needs its inverse.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ggd_td.errors import InputError, require

MAX_FINITE_BOUND = 1e10  # as in the scripts, an action with a larger bound is not rescaled


class DiscreteActionMap(nn.Module):
    table: Tensor  # (action count, *shape)

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.space = env.env.action_space
        actions = [env.action(index) for index in range(env.action_space.n)]
        self.register_buffer("table", torch.tensor(np.array(actions)))

    def forward(self, index: Tensor) -> Tensor:
        """(B,) -> (B, *shape)."""
        return self.table.index_select(0, index)

    def invert(self, env_actions: np.ndarray) -> Tensor:
        """(B, *shape) -> (B,)."""
        index_by_action = {tuple(action.flat): index for index, action in enumerate(self.table.numpy())}
        indices = [index_by_action.get(tuple(action.flat)) for action in env_actions]
        require(None not in indices, f"an action is not in {self.space}")
        return torch.tensor(indices)


class BoxActionMap(nn.Module):
    center: Tensor  # each has the action's shape, in float64
    half_range: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.space = env.env.action_space
        self.dtype = torch.tensor(self.space.low).dtype
        low, high = (torch.tensor(bound.astype(float)) for bound in (self.space.low, self.space.high))
        is_bounded = torch.maximum(-low, high) < MAX_FINITE_BOUND
        nearest_to_zero = torch.zeros_like(low).clamp(low, high)
        self.register_buffer("center", torch.where(is_bounded, (high + low) / 2, nearest_to_zero))
        self.register_buffer("half_range", torch.where(is_bounded, (high - low) / 2, 1.0))
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.check_matches_env(env)

    def check_matches_env(self, env: Any) -> None:
        """An edited script may convert actions differently."""
        samples = np.random.default_rng(0).uniform(-1.5, 1.5, (32, *env.action_space.shape)).astype(np.float32)
        expected = np.array([env.action(sample) for sample in samples])
        require(
            np.allclose(self(torch.tensor(samples)).numpy(), expected),
            "this requires a script whose make_env rescales actions linearly from [-1, 1] to their bounds",
        )

    def forward(self, action: Tensor) -> Tensor:
        """(B, A) -> (B, *shape)."""
        action = self.center + self.half_range * action.double().reshape(-1, *self.center.shape)
        action = action.maximum(self.low).minimum(self.high)
        return (action if self.dtype.is_floating_point else action.round()).to(self.dtype)

    def invert(self, env_actions: np.ndarray) -> Tensor:
        """(B, *shape) -> (B, A)."""
        # Rounded to the precision of the bounds, so that an action at a bound is accepted.
        rounded = env_actions.astype(self.space.dtype) if self.dtype.is_floating_point else env_actions
        is_in_bounds = (self.space.low <= rounded) & (rounded <= self.space.high)
        require(is_in_bounds.all(), f"an action is not in {self.space}")
        scaled = (torch.tensor(env_actions.astype(float)) - self.center) / self.half_range
        return scaled.where(self.half_range > 0, 0).reshape(len(env_actions), -1).float()


type ActionMap = DiscreteActionMap | BoxActionMap


def find_action_transform(env: gym.Env) -> Any:
    """The outermost TransformAction of a script's make_env, which converts the agent's actions."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TransformAction):
            return env
        env = env.env
    raise InputError("this requires a script whose make_env applies the TransformAction wrapper")


def build_action_map(env: gym.Env) -> ActionMap:
    """`env` is the result of find_action_transform."""
    return DiscreteActionMap(env) if isinstance(env.action_space, gym.spaces.Discrete) else BoxActionMap(env)
