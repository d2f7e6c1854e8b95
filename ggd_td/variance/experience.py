"""A policy's experience, and its conversion to n-step transitions.

Shapes: T steps, O observation features.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_banded


@dataclass(frozen=True)
class NStepTransitions:
    obs: np.ndarray  # (..., O), before the first step
    reward: np.ndarray  # (...), the discounted sum over the steps
    discount: np.ndarray  # (...), of the bootstrap value: 0 after a termination
    next_obs: np.ndarray  # (..., O), after the last step


@dataclass(frozen=True)
class Experience:
    obs: np.ndarray  # (T, O)
    reward: np.ndarray  # (T,)
    next_obs: np.ndarray  # (T, O)
    terminated: np.ndarray  # (T,), no bootstrapping after this step
    done: np.ndarray  # (T,), the next row belongs to another episode

    def build_transitions(self, gamma: float, n_step: int) -> NStepTransitions:
        """One transition (T,) from each step. It has fewer than `n_step` steps if its episode ends first."""
        first = np.arange(len(self.reward))
        episode_ends = np.flatnonzero(self.done)
        last = np.minimum(first + n_step - 1, episode_ends[np.searchsorted(episode_ends, first)])
        discount = gamma ** (last - first + 1) * ~self.terminated[last]

        # G = R + gamma G' within an episode is a bidiagonal system. An n-step reward is a difference of two G.
        diagonals = np.stack([np.roll(-gamma * ~self.done, 1), np.ones(len(first))])
        returns = solve_banded((0, 1), diagonals, self.reward)
        next_returns = np.roll(returns, -1) * ~self.done
        return NStepTransitions(self.obs, returns - discount * next_returns[last], discount, self.next_obs[last])
