"""Small environments with known answers. Each docstring gives the expected value."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class SignEnv(gym.Env):
    """20 steps, each with a new signal in [-1, 1]. The action `signal > 0` earns 1.

    The optimum is 20, and chance is 10.
    """

    observation_space: spaces.Space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space: spaces.Space = spaces.Discrete(2)

    def encode_signal(self) -> Any:
        return np.array([self.signal])

    def draw_observation(self) -> Any:
        self.signal = self.np_random.uniform(-1, 1)
        return self.encode_signal()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_observation(), {}

    def step(self, action: int) -> Step:
        reward = float(action == (self.signal > 0))
        self.step_count += 1
        return self.draw_observation(), reward, False, self.step_count == 20, {}


class RangeSentinel(SignEnv):
    """A range sensor reads 1 to 3, or `sentinel` for "no echo" in 1% of steps. Action 1 is correct above 2.

    Expected return: 20 (threshold 19). Control: --no-norm-obs.
    """

    def __init__(self, sentinel: float = 1e6) -> None:
        self.sentinel = sentinel

    def encode_signal(self) -> np.ndarray:
        return np.array([self.sentinel if self.signal > 0.98 else 2 + self.signal])


class SingleSpike(SignEnv):
    """Observation number `spike_index` of each copy is 1e8. Every other is the signal.

    Expected return: 20 (threshold 19).
    """

    def __init__(self, spike_index: int = 300) -> None:
        self.spike_index, self.observation_count = spike_index, 0

    def encode_signal(self) -> np.ndarray:
        self.observation_count += 1
        return np.array([1e8 if self.observation_count == self.spike_index else self.signal])


class Photocurrent(SignEnv):
    """The observation is a current in amperes, within +-`amplitude`.

    Expected return: 20 (threshold 19). Control: --env-kwargs '{"amplitude": 1}'.
    """

    def __init__(self, amplitude: float = 1e-7) -> None:
        self.amplitude = amplitude

    def encode_signal(self) -> np.ndarray:
        return np.array([self.amplitude * self.signal])


class IntegerBox(SignEnv):
    """The space declares `dtype`, but the observations are floats in (0, 1). A cast to int32 makes them all 0.

    Expected return: 20 (threshold 19). Control: --env-kwargs '{"dtype": "float32"}'.
    """

    def __init__(self, dtype: str = "int32") -> None:
        self.observation_space = spaces.Box(0, 1, (1,), np.dtype(dtype))

    def encode_signal(self) -> np.ndarray:
        return np.float32([(self.signal + 1) / 2])


class NegativeIndex(SignEnv):
    """The space is Discrete(2, start=0), but after the first two, observations are -1 or 1: the same one-hot index.

    Expected: an error that names the observation -1. Control: --env-kwargs '{"declare_start": true}' returns 20.
    """

    def __init__(self, declare_start: bool = False) -> None:
        self.observation_space = spaces.Discrete(3, start=-1) if declare_start else spaces.Discrete(2)

    def encode_signal(self) -> int:
        if self.step_count < 2:  # gymnasium's passive checker reads only the first reset and the first step
            self.signal = 1.0
        return 1 if self.signal > 0 else -1


class PoppedConfig(SignEnv):
    """The constructor pops `wage` (default 1) from its `config` dict. Each of the 20 steps pays `wage`.

    Expected return: 100 from both commands, and args.json still holds "wage": 5.
    """

    def __init__(self, config: dict[str, float] | None = None) -> None:
        self.wage = (config or {}).pop("wage", 1.0)

    def step(self, action: int) -> Step:
        obs, _, terminated, truncated, info = super().step(action)
        return obs, self.wage, terminated, truncated, info


class BasisPoints(SignEnv):
    """The correct action earns 0.001, so the optimum is 0.02 and chance is 0.01.

    Expected printed return: 0.02, from both commands.
    """

    def step(self, action: int) -> Step:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, 1e-3 * reward, terminated, truncated, info


class Alternate(gym.Env):
    """20 steps with a constant observation. An action that differs from the previous one earns 1.

    Any deterministic policy scores 0. The optimal policy is uniform, and scores 9.5.
    Expected: about 9.5 with evaluate.py --stochastic.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.previous_action, self.step_count = None, 0
        return np.float32([1]), {}

    def step(self, action: int) -> Step:
        reward = float(self.previous_action is not None and action != self.previous_action)
        self.previous_action, self.step_count = action, self.step_count + 1
        return np.float32([1]), reward, False, self.step_count == 20, {}


class TransientSuccess(SignEnv):
    """info["success"] is true at steps 5 to 9 of every episode. By Meta-World's definition, every episode succeeds.

    Expected: an any-step success rate of 1.
    """

    def step(self, action: int) -> Step:
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward, terminated, truncated, {"success": 5 <= self.step_count < 10}


class RawScore(SignEnv):
    """Each of 20 steps pays 50. Registered inside RecordEpisodeStatistics, and then ClipReward to [-1, 1].

    Expected: the unclipped score of 1000, from info["episode"]["r"], beside the clipped return of 20.
    """

    def step(self, action: int) -> Step:
        obs, _, terminated, truncated, info = super().step(action)
        return obs, 50.0, terminated, truncated, info


def make_raw_score() -> gym.Env:
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(RawScore()), -1, 1)


class Target(gym.Env):
    """One step, which pays scale * (1 - (action - target)^2). The observation is `offset`, plus or minus 1.

    The best action is `target` times the sign of that 1. Train with {"scale": 1e4}, then use --init-from with
    {"scale": 1, "target": -0.5}, or with {"offset": 1000}. Expected: the best action, as from scratch.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, scale: float = 1.0, target: float = 0.5, offset: float = 0.0) -> None:
        self.scale, self.target, self.offset = scale, target, offset

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.offset + self.sign]), {}

    def step(self, action: np.ndarray) -> Step:
        reward = self.scale * (1 - float(action[0] - self.sign * self.target) ** 2)
        return np.float32([self.offset]), reward, True, False, {}


class TwoRoutes(gym.Env):
    """The first action chooses a route. Three steps later, route 0 pays 1 and route 1 pays N(1.5, 3^2).

    Route 1's mean absolute deviation is 2.39. Expected: route 1 by default, and route 0 with --risk-aversion 0.5.
    """

    observation_space = spaces.Discrete(7)

    def __init__(self, continuous: bool = False) -> None:
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: Any) -> Step:
        if self.state in (3, 6):
            return self.state, 1.0 if self.state == 3 else self.np_random.normal(1.5, 3), True, False, {}
        self.state = self.state + 1 if self.state else 1 + 3 * int(np.sum(action) > 0)
        return self.state, 0.0, False, False, {}


class Corridor(gym.Env):
    """A first action below 0 pays 0.5 and terminates. Otherwise two more actions above 0 pay 1, and one below costs 3.

    Expected return with SAC: 1. Random actions make the corridor look bad, which biases an uncorrected n-step target.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: np.ndarray) -> Step:
        if action[0] < 0:
            return self.state, -3.0 if self.state else 0.5, True, False, {}
        self.state += 1
        return self.state % 3, float(self.state == 3), self.state == 3, False, {}


class FixedHorizon(gym.Env):
    """Each step pays 1, and step 25 terminates. The observation is the elapsed fraction, so every value is known."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action: int) -> Step:
        self.step_count += 1
        return np.float32([self.step_count / 25]), 1.0, self.step_count == 25, False, {}


class Bet(gym.Env):
    """One step. An action <= 0 declines, and pays `sure`. A bet pays `loss` with probability `chance`, else `win`.

    Every reward is multiplied by `unit`. With the defaults, a bet's mean is -4 and its median is 1. Expected: decline.
    """

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(
        self,
        continuous: bool = False,
        sure: float = 0.0,
        win: float = 1.0,
        loss: float = -1000.0,
        chance: float = 0.005,
        unit: float = 1.0,
    ) -> None:
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.sure, self.win, self.loss, self.chance, self.unit = sure, win, loss, chance, unit

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        return np.float32([1]), {}

    def step(self, action: Any) -> Step:
        bet_reward = self.loss if self.np_random.random() < self.chance else self.win
        is_bet = bool(np.sum(action) > 0)
        return np.float32([1]), self.unit * (bet_reward if is_bet else self.sure), True, False, {"bets": is_bet}


class DelayedReward(gym.Env):
    """An action <= 0 at either of the first two steps pays 3,000 and terminates. The third step pays 10,000.

    Expected return: 10,000.
    """

    observation_space = spaces.Discrete(3)

    def __init__(self, continuous: bool = False) -> None:
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: Any) -> Step:
        if self.state < 2 and np.sum(action) > 0:
            self.state += 1
            return self.state, 0.0, False, False, {}
        return self.state, 10_000.0 if self.state == 2 else 3_000.0, True, False, {}


class Barometer(gym.Env):
    """The observation is a cue and a constant `pressure`. Each of 10 steps pays -|action - cue|.

    Expected return: 0 (threshold -1). A policy that ignores the cue scores -5 or less.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous: bool = False, pressure: float = 101_325) -> None:
        self.continuous, self.pressure = continuous, pressure
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.cue = self.np_random.uniform(-1, 1) if self.continuous else self.np_random.integers(-1, 2)
        return np.float32([self.cue, self.pressure]), {}

    def step(self, action: Any) -> Step:
        return np.float32([self.cue, self.pressure]), -abs(float(np.sum(action)) - self.cue), False, False, {}


for env_class in (
    RangeSentinel,
    SingleSpike,
    Photocurrent,
    IntegerBox,
    NegativeIndex,
    PoppedConfig,
    BasisPoints,
    Alternate,
    TransientSuccess,
    Target,
    TwoRoutes,
    Corridor,
    FixedHorizon,
    Bet,
    DelayedReward,
):
    gym.register(f"{env_class.__name__}-v0", env_class)
gym.register("RawScore-v0", make_raw_score)
gym.register("Barometer-v0", Barometer, max_episode_steps=10)
