import numpy as np
import pytest
from variance_helpers import run_tool

from ggd_td.variance import chain


@pytest.mark.parametrize("lam", [0, 0.9, 1])
def test_indirect_is_proportional_to_direct_at_equal_step_sizes(lam):
    rewards = np.random.default_rng(0).normal(1, 1, (200, 4, 3))
    for direct, indirect in chain.learn_chain(rewards, np.array([[0.1, 0.1]]), lam):
        np.testing.assert_allclose(indirect, 0.9 * direct, atol=1e-12)


def test_vectorized_chain_matches_reference_loop():
    rewards, (j, v, m) = np.random.default_rng(0).normal(1, 1, (50, 4, 1)), np.zeros((3, 5))
    for (_, s, _), reward in np.ndenumerate(rewards):
        delta = reward + j[s + 1] - j[s]
        v[s] += 0.02 * (delta**2 + 0.81 * v[s + 1] - v[s])
        m[s] += 0.02 * ((reward + j[s + 1]) ** 2 - 0.81 * j[s + 1] ** 2 + 0.81 * m[s + 1] - m[s])
        j[s] += 0.2 * delta
    *_, last = chain.learn_chain(rewards, np.array([[0.2, 0.02]]), 0.9)
    np.testing.assert_allclose(last[..., 0, 0], [v[:4], (m - j**2)[:4]])
    assert last[1].min() < 0  # and it is not clipped


def test_chain_command(monkeypatch):
    equal, fast_value, fast_second = run_tool(monkeypatch, "chain --lam 0.9")
    assert equal["exact"] == pytest.approx([2.9975, 2.4661, 1.81, 1], abs=1e-4)
    assert equal["direct"] == pytest.approx(equal["exact"], abs=0.05)
    assert max(equal["direct_mse"], equal["indirect_mse"]) < 0.004
    assert fast_value["indirect_mse"] > 50 * fast_value["direct_mse"]
    assert fast_second["indirect_mse"] > 7 * fast_second["direct_mse"]
