import numpy as np
import pytest

from ggd_td.variance import estimators


@pytest.mark.parametrize("lam", [1, 0.6])
def test_exact_solution_matches_monte_carlo(lam):
    rng, gamma, episodes = np.random.default_rng(0), 0.9, 40_000
    probability, reward, noise = rng.dirichlet(np.ones(5), 4), rng.normal(size=(4, 5)), rng.random((4, 5))
    value, variance = estimators.solve_bellman_equations(probability, reward, noise, gamma, lam)
    state, weight = np.repeat(np.arange(4), episodes), 1.0
    returns, running = np.zeros(len(state)), np.arange(len(state))
    while len(running):
        next_state = (rng.random((len(state), 1)) > probability.cumsum(1)[state]).sum(1)
        sampled_reward = rng.normal(reward[state, next_state], np.sqrt(noise[state, next_state]))
        returns[running] += weight * (sampled_reward + gamma * (1 - lam) * np.append(value, 0)[next_state])
        running, state, weight = running[next_state < 4], next_state[next_state < 4], weight * gamma * lam
    np.testing.assert_allclose(returns.reshape(4, -1).mean(1), value, atol=0.04)
    np.testing.assert_allclose(returns.reshape(4, -1).var(1), variance, rtol=0.05)
