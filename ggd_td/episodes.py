"""Runs evaluation episodes and extracts their statistics, for training and for the tools alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from ggd_td.seeding import fork_rng

SUCCESS_KEYS = ("success", "is_success")


def extract_scalars(info: Mapping[Any, Any]) -> dict[str, float]:
    """The finite numbers and booleans in `info`, and the return that RecordEpisodeStatistics put there."""
    values = dict(info)
    if isinstance(info.get("episode"), Mapping) and np.size(info["episode"].get("r")) == 1:
        values.setdefault("raw_return", np.asarray(info["episode"].get("r")).item())
    numbers: Any = {name: x for name, x in values.items() if isinstance(x, Real | np.bool_)}
    return {name: float(x) for name, x in numbers.items() if isinstance(name, str) and abs(x) < 1e38}


class InfoAccumulator:
    """One episode's scalars: those of its last info, and whether any step reported success."""

    def __init__(self) -> None:
        self.last_info: Mapping[Any, Any] = {}
        self.success_once: bool | None = None

    def add(self, info: Mapping[Any, Any]) -> None:
        self.last_info = info
        for key in SUCCESS_KEYS:
            if key in info and isinstance(info[key], Real | np.bool_):
                self.success_once = self.success_once or bool(info[key] > 0)

    def get_scalars(self) -> dict[str, float]:
        success = {} if self.success_once is None else {"success_once": float(self.success_once)}
        return success | extract_scalars(self.last_info)


class InfoRecorder(gym.Wrapper):
    """Keeps an InfoAccumulator for each episode, and counts the episodes that ended."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.accumulators: list[InfoAccumulator] = []
        self.ended_count = 0

    def reset(self, **kwargs: Any) -> Any:
        self.accumulators.append(InfoAccumulator())
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.accumulators[-1].add(dict(info))  # an environment may reuse its dict
        self.ended_count += bool(terminated or truncated)
        return obs, reward, terminated, truncated, info


class Evaluation(NamedTuple):
    returns: np.ndarray  # (episodes,)
    scalars: dict[str, list[float]]  # by name, from the episodes that reported it


def run_episodes(
    evaluate: Callable, env: gym.Env, policy: Callable, episodes: int, seed: int, cutoff: int
) -> Evaluation:
    """Calls a script's `evaluate`. `cutoff` applies only if the environment registers no time limit."""
    recorder = InfoRecorder(env)
    step_limit = (env.spec and env.spec.max_episode_steps) or cutoff
    with fork_rng(seed):
        returns = evaluate(recorder, policy, episodes, seed, step_limit)
    if recorder.ended_count < episodes:
        tqdm.write(f"An evaluation episode was cut off at {step_limit:,} steps (--eval-cutoff)")
    scalars = defaultdict(list)
    for accumulator in recorder.accumulators:
        for name, value in accumulator.get_scalars().items():
            scalars[name].append(value)
    return Evaluation(returns, dict(scalars))


def evaluate_policy(envs: Sequence[gym.Env], policy: Callable, episodes: int, seed: int, cutoff: int) -> Evaluation:
    """Steps the copies in `envs` together. With one copy, it gives the returns of a script's `evaluate`.

    `cutoff` limits an episode's steps only if the environment registers no time limit.
    """
    step_limit = (envs[0].spec and envs[0].spec.max_episode_steps) or cutoff
    seeds = [seed, *map(int, np.random.SeedSequence(seed).generate_state(len(envs) - 1))]
    returns, scalars = [], defaultdict(list)
    with fork_rng(seed):
        for first_episode in range(0, episodes, len(envs)):
            active_envs = envs[: episodes - first_episode]
            obs = [env.reset(seed=None if first_episode else x)[0] for env, x in zip(active_envs, seeds, strict=False)]
            for episode_return, accumulator in finish_episodes(active_envs, obs, policy, step_limit):
                returns.append(episode_return)
                for name, value in accumulator.get_scalars().items():
                    scalars[name].append(value)
    return Evaluation(np.array(returns), dict(scalars))


def finish_episodes(
    envs: Sequence[gym.Env], first_obs: list[np.ndarray], policy: Callable, step_limit: int
) -> Iterable[tuple[float, InfoAccumulator]]:
    """Each environment's return and infos, from its first observation (O,)."""
    returns, accumulators = [0.0] * len(envs), [InfoAccumulator() for _ in envs]
    running = dict(enumerate(first_obs))  # the latest observation, by the environment's index
    for _ in range(step_limit):
        actions = policy(np.array(list(running.values()))) if len(envs) > 1 else [policy(running[0])]
        for index, action in zip(list(running), actions, strict=True):
            running[index], reward, terminated, truncated, info = envs[index].step(action)
            returns[index] += float(reward)
            accumulators[index].add(info)
            if terminated or truncated:
                del running[index]
        if not running:
            break
    else:
        tqdm.write(f"An evaluation episode was cut off at {step_limit:,} steps (--eval-cutoff)")
    return zip(returns, accumulators, strict=True)
