"""The two estimators' updates, and the exact solution for a small Markov chain.

Shapes: S states, T steps, F features. A leading axis of length 2 is (direct, indirect).
"""

from typing import Any

import numpy as np

ESTIMATORS = ("direct", "indirect")


def compute_meta_rewards(reward: Any, value: Any, discounted_next_value: Any, lam: float) -> np.ndarray:
    """The rewards (2, ...) of both second learners. `discounted_next_value` is 0 after the last step."""
    target = reward + discounted_next_value
    return np.stack([(target - value) ** 2, target**2 - (lam * discounted_next_value) ** 2])


def compute_variances(value: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Both estimates (2, ...), from the value and the second learners' (V, M). A negative one is not clipped."""
    return np.stack([predictions[0], predictions[1] - value**2])


def solve_bellman_equations(
    probability: np.ndarray, reward: np.ndarray, reward_variance: np.ndarray | float, gamma: float, lam: float
) -> tuple[np.ndarray, np.ndarray]:
    """The value (S,) and the lambda-return's variance (S,). Inputs are (S, S + 1), with the terminal state last."""
    identity = np.eye(len(probability))
    nonterminal = probability[:, :-1]
    value = np.linalg.solve(identity - gamma * nonterminal, (probability * reward).sum(1))
    squared_error = (reward + gamma * np.append(value, 0) - value[:, None]) ** 2 + reward_variance
    variance = np.linalg.solve(identity - (gamma * lam) ** 2 * nonterminal, (probability * squared_error).sum(1))
    return value, variance


def split_by_estimator(array: np.ndarray, suffix: str = "") -> dict[str, Any]:
    return {name + suffix: x for name, x in zip(ESTIMATORS, array, strict=True)}
