"""Any script's saved agent, with the environment's own observations and actions as its interface."""

from functools import cached_property
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ggd_td.agents.actions import ActionMap, build_action_map, find_action_transform
from ggd_td.agents.episodes import Trajectory
from ggd_td.agents.observations import flatten_observations, get_unflattened_space
from ggd_td.agents.uncertainty import Uncertainty, UncertaintyEstimator
from ggd_td.errors import require
from ggd_td.scripts import restore_agent
from ggd_td.storage.run_directory import SavedRun


class TrainedAgent:
    """The result of ggd_td.load. `module` is the script's Agent, which acts in `flat_env`. The caller closes that."""

    def __init__(self, script: ModuleType, run: SavedRun, best: bool = False) -> None:
        self.flat_env, self.module, state = restore_agent(script, run, best)
        self.step: int = state["step"]
        loss = getattr(run.build_args(script.Args), "loss", None)  # a baseline has none
        self.estimator = UncertaintyEstimator(self.module, loss, run, state)

    # These are lazy, so that a script whose make_env has other wrappers can still be evaluated.
    @cached_property
    def observation_space(self) -> gym.Space:
        return get_unflattened_space(self.flat_env)

    @cached_property
    def action_transform(self) -> Any:
        return find_action_transform(self.flat_env)

    @cached_property
    def action_space(self) -> gym.Space:
        return self.action_transform.env.action_space

    @cached_property
    def action_map(self) -> ActionMap:
        return build_action_map(self.action_transform)

    def act(self, obs: Any, stochastic: bool = False) -> Any:
        """The action for one observation, or actions (B, ...) for a batch. Sampling uses torch's global generator."""
        flat_obs, is_batch = flatten_observations(self.observation_space, obs)
        actions = [self.action_transform.action(action) for action in self.module.act(flat_obs, explore=stochastic)]
        return np.array(actions) if is_batch else actions[0]

    def uncertainty(self, obs: Any, action: Any = None) -> Uncertainty:
        """`obs` and `action` are each one item or a batch, and are broadcast. The default action is act(obs)."""
        flat_obs, is_batch = flatten_observations(self.observation_space, obs)
        if action is None:
            actions = torch.tensor(self.module.act(flat_obs))
        else:
            env_actions, is_action_batch = batch_actions(self.action_space, action, len(flat_obs))
            is_batch |= is_action_batch
            actions = self.action_map.invert(env_actions)
        result = self.estimator.estimate(torch.tensor(flat_obs).expand(len(actions), -1), actions)
        return result if is_batch else Uncertainty(*(None if x is None else x.item() for x in result))

    def estimate_trajectory(self, trajectory: Trajectory) -> Uncertainty:
        """Arrays (T,), for the actions that were taken."""
        return self.estimator.estimate(torch.tensor(trajectory.observations), torch.tensor(trajectory.actions))


def batch_actions(space: gym.Space, action: Any, obs_count: int) -> tuple[np.ndarray, bool]:
    """Returns (B, *shape), and whether `action` was a batch. B is `obs_count`, unless that is 1."""
    action, shape = np.asarray(action), space.shape or ()
    require(action.dtype.kind in "biuf", f"an action must be numeric, not {action.dtype}")
    if action.shape == shape:
        return np.broadcast_to(action, (obs_count, *shape)), False
    require(
        action.ndim > 0 and action.shape[1:] == shape,
        f"action has the shape {action.shape}, which is neither {shape} nor a batch of that shape",
    )
    require(len(action) > 0, "the batch of actions is empty")
    require(
        obs_count in (1, len(action)) or len(action) == 1,
        f"cannot broadcast {len(action)} actions to {obs_count} observations",
    )
    return np.broadcast_to(action, (max(obs_count, len(action)), *shape)), True
