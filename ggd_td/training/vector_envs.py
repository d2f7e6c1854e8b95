"""Opens a run's environments: a vector environment for training, and separate copies for evaluation."""

import json
import os
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from tqdm import tqdm

from ggd_td.episodes import InfoAccumulator
from ggd_td.errors import reraise_as_input_error
from ggd_td.scripts import call_make_env
from ggd_td.seeding import seed_everything
from ggd_td.training import signals
from ggd_td.training.environments import is_finite, reject_normalization_wrappers

CLOSE_TIMEOUT_SECONDS = 5
RECENT_REWARD_COUNT = 1_000
# gymnasium logs a worker's exception as warnings, and then raises it. Ours need no traceback.
WORKER_ERROR_PATTERN = r"(?s).*ERROR: (Received the following error|Raising the last|Traceback.*\nggd_td\.\S+Error: )"


class EpisodeStatistics(gym.Wrapper):
    """Replaces info, which a vector environment may fail to batch, by each episode's scalars."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            seed_everything(seed)  # a subprocess has global generators of its own
        self.episodic_return, self.episodic_length, self.accumulator = 0.0, 0, InfoAccumulator()
        return self.env.reset(seed=seed, options=options)[0], {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.episodic_return += float(reward)
        self.episodic_length += 1
        self.accumulator.add(info)
        if not (terminated or truncated):
            return obs, reward, terminated, truncated, {}
        totals = {"episodic_return": self.episodic_return, "episodic_length": self.episodic_length}
        scalars = self.accumulator.get_scalars() | totals
        return obs, reward, terminated, truncated, {"scalars": list(scalars.items())}  # a list is not batched


class PicklableErrors(gym.Wrapper):
    """If a worker cannot send an exception's class to the parent, the parent waits forever."""

    def reset(self, **kwargs: Any) -> Any:
        return self.call_method(self.env.reset, **kwargs)

    def step(self, action: Any) -> Any:
        return self.call_method(self.env.step, action)

    def call_method(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if type(error).__module__.partition(".")[0] in ("builtins", "ggd_td"):
                raise
            raise ChildProcessError(str(error)) from error


class FlatSyncVectorEnv(gym.vector.SyncVectorEnv):
    """Specializes step to flat spaces and same-step autoreset: the general one costs as much as CartPole's step."""

    def step(self, actions: Any) -> Any:
        results: list[Any] = []
        infos: dict[str, Any] = {}
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(actions[index])
            if terminated or truncated:
                infos = self._add_info(infos, {"final_obs": obs, "final_info": info}, index)
                obs, _ = env.reset()
            results.append((obs, reward, bool(terminated), bool(truncated)))
        all_obs, rewards, terminations, truncations = zip(*results, strict=True)
        all_obs_array = np.array(all_obs, self.single_observation_space.dtype)
        return all_obs_array, np.array(rewards, float), np.array(terminations), np.array(truncations), infos


class TrainingEnvs(gym.vector.VectorWrapper):
    """Rejects non-finite actions, and keeps the latest rewards, by which --init-from detects a change of units."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__(envs)
        self.recent_rewards: deque[float] = deque(maxlen=RECENT_REWARD_COUNT)

    def step(self, actions: np.ndarray) -> Any:
        if not is_finite(actions):
            raise FloatingPointError("non-finite loss, and so action")
        result = self.env.step(actions)
        self.recent_rewards.extend(result[1].tolist())
        return result


def open_training_envs(args: Any, make_env: Callable, stack: ExitStack) -> TrainingEnvs:
    parent_pid, has_signal_handlers = os.getpid(), signals.has_handlers()
    specs = find_env_specs(args) if args.async_envs else []

    def make_training_env(seed: int) -> gym.Env:
        is_worker = os.getpid() != parent_pid
        if is_worker and has_signal_handlers:
            signals.install_handlers()  # so that it lives until the parent has saved
        for spec in specs:
            gym.registry.setdefault(spec.id, spec)
        env = EpisodeStatistics(call_make_env(make_env, replace(args, seed=seed)))
        reject_normalization_wrappers(env)
        return PicklableErrors(env) if is_worker else env

    env_fns: list[Any] = [partial(make_training_env, args.seed + i) for i in range(args.num_envs)]
    vector_class = gym.vector.AsyncVectorEnv if args.async_envs else FlatSyncVectorEnv
    with signals.block_hangup():
        envs = vector_class(env_fns, autoreset_mode="SameStep")  # the default mode adds spurious transitions
    stack.callback(envs.close, timeout=CLOSE_TIMEOUT_SECONDS)
    warnings.filterwarnings("ignore", WORKER_ERROR_PATTERN)
    return TrainingEnvs(envs)


def find_env_specs(args: Any) -> list[EnvSpec]:
    """Those that `args` names. A worker does not inherit what a main guard or a notebook registered."""
    names = json.dumps([args.env_id, args.env_kwargs], default=str, ensure_ascii=False)
    specs = [x for x in gym.registry.values() if x.name in names and f":{x.name}" not in names]
    return [replace(spec, entry_point=resolve_main_entry_point(spec.entry_point)) for spec in specs]


def resolve_main_entry_point(entry_point: Any) -> Any:
    """A worker cannot import a notebook's __main__, but cloudpickle can send it the class."""
    is_in_main = isinstance(entry_point, str) and entry_point.startswith("__main__:")
    return load_env_creator(entry_point) if is_in_main else entry_point


def open_eval_envs(args: Any, make_env: Callable, stack: ExitStack) -> list[gym.Env]:
    """Up to --eval-envs copies. Only one with --async-envs, whose simulator may allow no more in a process."""
    if not args.eval_episodes:
        return []
    with reraise_as_input_error("evaluation needs a second copy, unless --eval-episodes is 0", Exception):
        envs = [stack.enter_context(make_env(args))]
    env_count = 1 if args.async_envs else min(getattr(args, "eval_envs", 1), args.eval_episodes)
    try:
        while len(envs) < env_count:
            envs.append(stack.enter_context(make_env(args)))
    except Exception:  # a simulator may limit its copies in any way
        tqdm.write(f"Evaluating on {len(envs)} of {env_count} copies, since {args.env_id} allows no more")
    return envs
