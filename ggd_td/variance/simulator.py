"""Runs a frozen policy in a batch of environments, from resets or from restored states.

Shapes: T steps, N environments, S states, R rollouts from each, O observation features.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import trange

from ggd_td.variance.experience import Experience, NStepTransitions

MIN_STEPS_PER_ENV = 5_000  # so that a small step count reaches the ends of episodes too
DEFAULT_EPISODE_STEPS = 1000  # for an environment with no time limit


def capture_state(env: Any) -> Callable[[Any], None] | None:
    """A function that sets any instance of `env` to its current state. None if its class does not support that."""
    simulator = env.unwrapped
    packages = {".".join(cls.__module__.split(".")[:3]) for cls in type(simulator).__mro__}
    if "gymnasium.envs.mujoco" in packages:
        position, velocity = simulator.data.qpos.copy(), simulator.data.qvel.copy()
        return lambda other: other.unwrapped.set_state(position, velocity)
    if "gymnasium.envs.classic_control" in packages:
        state = copy.deepcopy(simulator.state)
        return lambda other: setattr(other.unwrapped, "state", copy.deepcopy(state))
    return None


@dataclass(frozen=True)
class State:
    step: int  # within its episode
    obs: np.ndarray  # (O,)
    restore: Any  # from capture_state


@dataclass(frozen=True)
class Simulator:
    envs: list[Any]
    policy: Callable[[np.ndarray], Any]  # (N, O) -> (N, ...), since one batched call is far cheaper
    gamma: float
    has_time_feature: bool  # then the time limit is a termination, and the return stops there

    def collect_experience(self, step_count: int, state_fraction: float) -> tuple[Experience, list[State]]:
        """About `step_count` steps. Also captures every start state, and `state_fraction` of the other states."""
        envs = self.envs[: max(1, step_count // MIN_STEPS_PER_ENV)]
        shape = (len(envs), step_count // len(envs))  # (N, T)
        obs = np.array([env.reset()[0] for env in envs], np.float32)
        observations, next_obs = np.empty((2, *shape, obs.shape[1]), np.float32)
        reward = np.empty(shape)
        terminated, done = np.empty((2, *shape), bool)
        should_capture = np.random.random(shape) < state_fraction
        episode_steps = [0] * len(envs)
        states = []

        for t in trange(shape[1], desc="collecting", unit="step", unit_scale=len(envs), disable=None):
            observations[:, t] = obs
            for i, (env, action) in enumerate(zip(envs, self.policy(obs), strict=True)):
                if should_capture[i, t] or episode_steps[i] == 0:
                    states.append(State(episode_steps[i], obs[i].copy(), capture_state(env)))
                next_obs[i, t], reward[i, t], is_terminated, is_truncated, _ = env.step(action)
                terminated[i, t] = is_terminated or (is_truncated and self.has_time_feature)
                done[i, t] = is_terminated or is_truncated
                obs[i] = env.reset()[0] if done[i, t] else next_obs[i, t]
                episode_steps[i] = 0 if done[i, t] else episode_steps[i] + 1

        done[:, -1] = True
        columns = (observations, reward, next_obs, terminated, done)
        return Experience(*(x.reshape(-1, *x.shape[2:]) for x in columns)), states

    def run_episode(self) -> list[State]:
        env = self.envs[0]
        obs, _ = env.reset()
        states = []
        for step in range(env.spec.max_episode_steps or DEFAULT_EPISODE_STEPS):
            states.append(State(step, obs, capture_state(env)))
            obs, _, terminated, truncated, _ = env.step(self.policy(obs))
            if terminated or truncated:
                break
        return states

    def collect_rollouts(self, states: list[State], rollout_count: int, n_step: int, name: str) -> NStepTransitions:
        """Transitions (S, R) of `n_step` steps. They ignore the time limit, unless the policy observes it."""
        starts = [state for state in states for _ in range(rollout_count)]
        offsets = trange(0, len(starts), len(self.envs), desc=name, unit="batch", disable=None)
        batches = [self.run_batch(starts[offset : offset + len(self.envs)], n_step) for offset in offsets]
        reward, discount, next_obs = map(np.concatenate, zip(*batches, strict=True))
        obs = np.array([state.obs for state in starts], np.float32)
        shape = (len(states), rollout_count)
        return NStepTransitions(
            obs.reshape(*shape, -1), reward.reshape(shape), discount.reshape(shape), next_obs.reshape(*shape, -1)
        )

    def run_batch(self, starts: list[State], n_step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One rollout per environment. Returns discounted rewards (N,), bootstrap discounts (N,), last obs (N, O)."""
        for env, start in zip(self.envs, starts, strict=False):
            env.reset()
            start.restore(env)
            if self.has_time_feature:
                env.set_wrapper_attr("timesteps", start.step)
        time_limit = self.envs[0].get_wrapper_attr("max_timesteps") if self.has_time_feature else np.inf
        remaining_steps = time_limit - np.array([start.step for start in starts])

        obs = np.array([start.obs for start in starts], np.float32)
        returns = np.zeros(len(starts))
        is_running = np.ones(len(starts), bool)
        for step in range(n_step):
            for i, action in zip(np.flatnonzero(is_running), self.policy(obs[is_running]), strict=True):
                obs[i], reward, terminated, _, _ = self.envs[i].step(action)
                returns[i] += self.gamma**step * reward
                is_running[i] = not terminated
            is_running &= step + 1 < remaining_steps
            if not is_running.any():
                break
        return returns, self.gamma**n_step * is_running, obs
