"""Runs an agent's episodes as its run's evaluation did, and records trajectories."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ggd_td.episodes import Evaluation, evaluate_policy, run_episodes
from ggd_td.storage.run_directory import SavedRun


class Trajectory(NamedTuple):
    """One episode of T steps, in the form that the script's Agent uses."""

    observations: np.ndarray  # (T, O), before each action
    actions: np.ndarray  # (T,) or (T, A)
    episodic_return: float
    terminated: bool


class TrajectoryRecorder(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observations: list[np.ndarray] = []
        self.actions: list[np.ndarray] = []
        self.terminated = False

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self.observations.append(np.array(obs))
        return obs, info

    def step(self, action: Any) -> Any:
        self.actions.append(np.array(action))
        obs, reward, self.terminated, truncated, info = self.env.step(action)
        self.observations.append(np.array(obs))
        return obs, reward, self.terminated, truncated, info


def evaluate_on_envs(
    script: ModuleType, run: SavedRun, envs: list[gym.Env], policy: Callable, episode_count: int, seed: int
) -> Evaluation:
    """Several copies are stepped together. One goes through the script's `evaluate`, which a user may have edited."""
    cutoff = run.flags["eval_cutoff"]
    if len(envs) > 1:
        return evaluate_policy(envs, policy, episode_count, seed, cutoff)
    return run_episodes(script.evaluate, envs[0], policy, episode_count, seed, cutoff)


def record_trajectory(script: ModuleType, run: SavedRun, env: gym.Env, policy: Callable, seed: int) -> Trajectory:
    recorder = TrajectoryRecorder(env)
    [episodic_return] = evaluate_on_envs(script, run, [recorder], policy, 1, seed).returns
    observations = np.array(recorder.observations[: len(recorder.actions)])
    return Trajectory(observations, np.array(recorder.actions), episodic_return, bool(recorder.terminated))
