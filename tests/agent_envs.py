"""Small environments for the tools that use a trained agent."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class NoisyBandit(gym.Env):
    """One step in one of three states. The reward is Gaussian, with mean `bonus` * action and the state's `stds`."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, stds=(0.1, 1, 10), bonus=0):
        self.stds, self.bonus = stds, bonus

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(3)
        return self.state, {}

    def step(self, action):
        return self.state, self.np_random.normal(self.bonus * action, self.stds[self.state]), True, False, {}


class ContinuousBandit(gym.Env):
    """One step. The reward is 100 times the action, from 2 to 6, plus Gaussian noise of standard deviation 50."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(2, 6, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.np_random.normal(100 * action[0], 50), True, False, {}


class BrightnessRamp(gym.Env):
    """Each step returns `reward`, and renders a brighter frame, from black to `white`."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Discrete(2)

    def __init__(
        self, render_mode=None, steps=3, reward=1, fps=None, white=255, dtype="uint8", shape=(16, 16, 3), obs_size=1
    ):
        self.metadata = self.metadata | {"render_fps": fps}
        self.observation_space = spaces.Box(0, 1, (obs_size,))
        self.render_mode, self.steps, self.reward = render_mode, steps, reward
        self.white, self.dtype, self.shape = white, dtype, shape
        self.episode = 0
        self.info = {}  # reused at every step, as in some third-party environments

    def get_observation(self):
        return np.full(self.observation_space.shape, self.time / self.steps, np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episode = 0, self.episode + 1
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        terminated = self.time == self.steps
        self.info.clear()
        self.info.update(is_success=terminated and self.episode == 1, time=self.time, note="text", pose=np.zeros(2))
        if self.episode == 2:
            self.info["rare"] = 7
        return self.get_observation(), self.reward, terminated, False, self.info

    def render(self):
        return np.full(self.shape, self.white * self.time / self.steps).astype(self.dtype)


class IntegerDict(gym.Env):
    """One step. The Dict's Box is declared as int32, but the observations are floats in (0, 1)."""

    observation_space = spaces.Dict(signal=spaces.Box(0, 1, (1,), np.int32))
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return {"signal": self.np_random.random(1)}, {}

    def step(self, action):
        return {"signal": self.np_random.random(1)}, 1.0, True, False, {}


gym.register("NoisyBandit-v0", NoisyBandit)
gym.register("ContinuousBandit-v0", ContinuousBandit)
gym.register("BrightnessRamp-v0", BrightnessRamp, disable_env_checker=True)
gym.register("IntegerDict-v0", IntegerDict, disable_env_checker=True)
