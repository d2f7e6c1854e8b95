import numpy as np
import pytest

from ggd_td.variance.experience import Experience


@pytest.mark.parametrize("gamma", [0, 0.9])
@pytest.mark.parametrize("n_step", [1, 3, 50])
def test_n_step_transitions_match_reference_loop(gamma, n_step):
    rows, reward = np.arange(12), np.random.default_rng(0).normal(size=12)
    terminated, done = np.isin(rows, [4]), np.isin(rows, [4, 9, 11])
    transitions = Experience(rows, reward, rows + 100, terminated, done).build_transitions(gamma, n_step)
    for first in rows:
        total, discount = 0, 1
        for t in range(first, first + n_step):
            total += discount * reward[t]
            discount *= 0 if terminated[t] else gamma
            if done[t]:
                break
        actual = transitions.reward[first], transitions.discount[first], transitions.next_obs[first]
        assert actual == pytest.approx((total, discount, t + 100))
