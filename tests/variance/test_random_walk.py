import numpy as np
import pytest
from variance_helpers import run_tool

from ggd_td.variance import random_walk


def test_exact_solution_matches_known_values():
    value, variance = random_walk.solve_walk()
    assert (value[0], variance[0], variance[-1]) == pytest.approx((-72.125, 359.297, 13.125), abs=1e-3)


def test_vectorized_traces_match_reference_loop():
    states, next_states = random_walk.sample_walks(np.zeros(2, int), 400, np.random.default_rng(0))
    learners = random_walk.WalkLearners(2, 0.01, 0.003, 0.9, 0.7)
    for block in np.array_split(np.arange(400), 7):
        learners.learn(states[block], next_states[block])
    phi = np.array([[1, p, p * p] for p in np.arange(1, 31) / 30] + [[0, 0, 0]])
    w, z, v, m, z_bar = np.zeros(2), np.zeros(2), np.zeros(3), np.zeros(3), np.zeros(3)
    for s, next_state in zip(states[:, 1], next_states[:, 1], strict=True):
        reward, j, next_j = (0 if next_state == 30 else -1), w @ phi[s, :2], w @ phi[next_state, :2]
        z, z_bar = 0.9 * z + phi[s, :2], 0.7 * z_bar + phi[s]
        w = w + 0.01 * (reward + next_j - j) * z
        v = v + 0.003 * ((reward + next_j - j) ** 2 + v @ phi[next_state] - v @ phi[s]) * z_bar
        m = m + 0.003 * ((reward + next_j) ** 2 - next_j**2 + m @ phi[next_state] - m @ phi[s]) * z_bar
        if next_state == 30:
            z, z_bar = 0 * z, 0 * z_bar
    assert (next_states[:, 1] == 30).sum() >= 2
    np.testing.assert_allclose(learners.get_estimates()[..., 1], [phi[:30] @ v, phi[:30] @ m - (phi[:30, :2] @ w) ** 2])


def test_episode_length_matches_exact_solution():
    _, next_states = random_walk.sample_walks(np.zeros(100, int), 10_000, np.random.default_rng(0))
    assert next_states.size / (next_states == 30).sum() == pytest.approx(1 - random_walk.solve_walk()[0][0], rel=0.015)


def test_random_walk_command(monkeypatch):
    early = run_tool(monkeypatch, "random-walk --steps 1e5 --runs 20")["rmse_early"]
    assert early["direct"] < 60
    assert early["indirect"] > 550
