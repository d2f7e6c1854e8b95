"""Environments with known optimal actions and values, for the tests of examples/."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GAMMA = 0.5
OBSERVATIONS = np.float32([[-1], [1]])
OPTIMAL_VALUES = [5 / 3, 1]  # of SignTracking at GAMMA, with bootstrapping at its time limit


class SignTracking(gym.Env):
    """The observation is a random sign. The optimal action is 0.5 * sign, or `sign > 0` if discrete, and earns 1.

    A step from the sign +1 terminates. So V(+1) = 1, and V(-1) = 1 + gamma * (V(-1) + V(+1)) / 2.
    """

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, discrete=False):
        self.discrete = discrete
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def draw_observation(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_observation(), {}

    def step(self, action):
        terminated = bool(self.sign > 0)
        reward = float(action == terminated) if self.discrete else 1 - 2 * float(action[0] - 0.5 * self.sign) ** 2
        return self.draw_observation(), reward, terminated, False, {}


class SkewedBandit(gym.Env):
    """Action 0 earns 0.5. Action 1 earns 5 at every fifth use and otherwise 0, so its mean is 1 and its median 0."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.use_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1]), {}

    def step(self, action):
        self.use_count += int(action)
        reward = 5.0 * (self.use_count % 5 == 0) if action else 0.5
        return np.float32([1]), reward, True, False, {}


gym.register("SignTracking-v0", SignTracking, max_episode_steps=2)
gym.register("DiscreteSignTracking-v0", SignTracking, max_episode_steps=2, kwargs={"discrete": True})
gym.register("SkewedBandit-v0", SkewedBandit)
