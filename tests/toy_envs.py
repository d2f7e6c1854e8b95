"""Tiny environments with known returns, and wrappers for --env-wrappers."""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

ACTIONS = []  # every action that a Clock or Spaces environment received
ACTION_SPACES = {
    "box": spaces.Box(-1, 1, (1,)),
    "lopsided": spaces.Box(np.float32([2, -30]), np.float32([6, -10])),
    "matrix": spaces.Box(0, 0.1, (2, 2), np.float64),
    "scalar": spaces.Box(-3, 5, ()),
    "integer": spaces.Box(3, 5, (2,), np.int64),
    "pinned": spaces.Box(np.float32([0, 4]), np.float32([1, 4])),
    "unbounded": spaces.Box(np.float32([-np.inf, 50]), np.float32([np.inf, np.inf])),
    "huge": spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (2,)),
    "discrete": spaces.Discrete(2),
    "offset": spaces.Discrete(3, start=-5),
    "multi": spaces.MultiDiscrete([2, 3], start=[10, -1]),
    "binary": spaces.MultiBinary(2),
    "vast": spaces.MultiBinary(80),
}
OBSERVATION_SPACES = {
    "image": spaces.Box(0, 255, (2, 2, 3), np.uint8),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "offset": spaces.Discrete(4, start=7),
    "dict": spaces.Dict(
        a=spaces.MultiBinary(2),
        b=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -4]), spaces.Box(0, 1, (2,))]),
    ),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
    "custom": spaces.Dict(order=spaces.Space()),
    "photo": spaces.Box(0, 255, (96, 96, 3), np.uint8),
}
COPY_LIMITS = {"one copy": 1, "three copies": 3}  # by Habit's `habit`


def on_step(count):
    """A hook that tests replace, called with a Clock's step count. It may return a reward."""


class Clock(gym.Env):
    """Observes the episode's step, with reward 1. Odd episodes terminate at step 2, and even ones are truncated."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, actions="box", nan_observation_at=None, terminates=True, nan_reward_at=None):
        self.action_space, self.nan_observation_at = ACTION_SPACES[actions], nan_observation_at
        self.episode, self.steps, self.terminates = -1, 0, terminates
        self.nan_reward_at = nan_reward_at
        self.obs = np.zeros(1)  # one array for every step, as in some users' environments

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        ACTIONS.append(action)
        self.steps += 1
        self.obs[0] = np.nan if self.steps == self.nan_observation_at else self.obs[0] + 1
        terminated = self.terminates and self.episode % 2 == 1 and self.obs[0] == 2
        reward = np.nan if self.steps == self.nan_reward_at else on_step(self.steps) or 1.0
        return self.obs, reward, bool(terminated), False, {}


class Spaces(gym.Env):
    def __init__(self, actions, observations="scalar"):
        self.action_space, self.observation_space = ACTION_SPACES[actions], OBSERVATION_SPACES[observations]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        ACTIONS.append(action)
        return self.observation_space.sample(), 0.0, False, False, {}


class Cue(gym.Env):
    """The reward for matching a cue is delayed by one step, so learning must bootstrap. The optimal return is 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, actions):
        self.discrete = actions == "discrete"
        self.action_space = spaces.Discrete(3, start=-1) if self.discrete else spaces.Box(2, 6, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.score = self.np_random.choice([-1, 1]), None
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        if self.score is not None:
            return np.float32([0, 0]), self.score, True, False, {}
        self.score = float(action == self.cue) if self.discrete else 1 - abs(float(action[0]) - 4 - self.cue)
        return np.float32([0, self.score]), 0.0, False, False, {}


class Gamble(gym.Env):
    """Four states in a row. Each reward is N(1, 1), whatever the action."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        return self.position, self.np_random.normal(1, 1), self.position == 4, False, {}


class Habit(gym.Env):
    """Reward 1 for `length` steps. `habit` selects one irregular behavior that users' environments have."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    open_count = 0

    def __init__(self, actions, habit="", length=5):
        if Habit.open_count >= COPY_LIMITS.get(habit, np.inf):
            raise RuntimeError("the simulator is already open")
        Habit.open_count += habit in COPY_LIMITS
        self.action_space, self.habit, self.length = ACTION_SPACES[actions], habit, length
        if habit == "missing file":
            Path("no-such-map.txt").read_text()
        if habit == "typo":
            len(length)
        if habit == "reseeds":
            self.reseed()
        self.bonus = self.draw_global_random() if habit == "draws" else 0

    def draw_global_random(self):
        return random.random() + np.random.rand() + torch.rand(()).item()

    def reseed(self):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(7)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        if self.habit == "own error":
            raise type("LocalError", (Exception,), {})("simulator fault")  # a class that cannot be pickled
        if self.habit == "reseeds" and seed is not None:
            self.reseed()
        return np.float32([0]), self.build_info()

    def build_info(self):
        scalars = {"is_success": np.True_, "time": self.time, "episodic_return": 0}
        infos = {
            "numbers": scalars | {"nan": np.nan, "overflow": 10**400, 3: 1},
            "episode key": {"episode": 7, "final_obs": 0},
            "changing info": {"winner": [1, None, "me", np.ones(3)][self.np_random.integers(4)]},
        }
        return infos.get(self.habit, {})

    def step(self, action):
        self.time += 1
        if self.habit == "hangs" and self.time == 3:
            Path("hanging").touch()
            time.sleep(600)
        if self.habit == "writes pid":
            Path(f"process-{os.getpid()}").touch()
        reward = {"array reward": np.ones(1), "two rewards": np.ones(2)}.get(self.habit, 1.0)
        if self.habit in ("draws", "reseeds"):
            reward = self.bonus + self.draw_global_random()
        return np.float32([self.time]), reward, False, self.time >= self.length, self.build_info()

    def close(self):
        Habit.open_count -= self.habit in COPY_LIMITS


class Corridor(gym.Env):
    """Reward 1 for 25 steps. It observes its position, so every value is known."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(1)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.float32([0]), {}

    def step(self, action):
        self.position += 1
        return np.float32([self.position / 25]), 1.0, self.position == 25, False, {}


class Echo(gym.Env):
    """Reward 1 for repeating a cue, which it draws from an action space that all of its copies share."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.action_space.sample()
        return self.cue, {}

    def step(self, action):
        reward, self.cue = float(action == self.cue), self.observation_space.sample()
        return self.cue, reward, False, False, {}


class DoubleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class IncrementReward(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class ShrinkObservation(gym.ObservationWrapper):
    def observation(self, obs):
        return obs / 1000


class RewardSpike(gym.RewardWrapper):
    """Adds 100 to the seventh reward."""

    step_count = 0

    def reward(self, reward):
        self.step_count += 1
        return reward + 100 * (self.step_count == 7)


class FaultyWrapper(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        int("not a number")


gym.register("Echo-v0", Echo, max_episode_steps=10)
gym.register("ScalesObs-v0", lambda **kwargs: gym.wrappers.NormalizeObservation(Habit(**kwargs)))
gym.register("ScalesRewards-v0", lambda **kwargs: gym.wrappers.NormalizeReward(Habit(**kwargs)))
gym.register("Habit-v0", Habit, disable_env_checker=True)
gym.register("Wrapped-v0", lambda **kwargs: gym.wrappers.RecordEpisodeStatistics(Habit(**kwargs)))
gym.register("Clock-v0", Clock, max_episode_steps=3, disable_env_checker=True)
gym.register("Endless-v0", Clock, kwargs={"terminates": False}, disable_env_checker=True)
gym.register("Spaces-v0", Spaces, max_episode_steps=5, disable_env_checker=True)
gym.register("Cue-v0", Cue)
gym.register("Gamble-v0", Gamble)
