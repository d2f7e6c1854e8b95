"""Shared by the tests of ggd_td.variance."""

import json
import sys
from pathlib import Path

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from ggd_td.variance import command
from ggd_td.variance.simulator import Simulator


def run_tool(monkeypatch, command_line):
    monkeypatch.setattr(sys, "argv", ["return_variance", *command_line.split(), "--out", "out"])
    command.main()
    return json.loads(Path("out/results.json").read_text())


class Rugged(CartPoleEnv):
    """Its value oscillates too fast in x for a network to fit. Its 120 rewards have noise that grows with x.

    It subclasses CartPoleEnv only so that capture_state supports it.
    """

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.random(), 0, 0, 0])
        return np.float32(self.state), {}

    def step(self, action):
        x, time = self.state[:2]
        self.state[1] += 1
        reward = 30 * np.sin(1e4 * x) * (time == 0) + self.np_random.normal(0, 0.1 * 3**x)
        return np.float32(self.state), reward, time == 119, False, {}


def compute_rugged_variance(obs, gamma):
    x, time = np.transpose(obs)[:2]
    return (0.1 * 3**x) ** 2 * (1 - gamma ** (2 * (120 - time))) / (1 - gamma**2)


def build_rugged_simulator(gamma):
    envs = [Rugged() for _ in range(7)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    np.random.seed(0)
    return Simulator(envs, lambda obs: np.zeros(len(obs), int), gamma, has_time_feature=False)
