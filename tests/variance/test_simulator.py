import gymnasium as gym
import numpy as np
import pytest
from variance_helpers import build_rugged_simulator, compute_rugged_variance

from ggd_td.variance import scoring
from ggd_td.variance.simulator import capture_state


def test_monte_carlo_matches_known_variance():
    simulator, rollouts = build_rugged_simulator(0.9), 800
    states = simulator.collect_experience(400, state_fraction=1)[1][
        110::125
    ]  # of three episodes, and they share batches
    monte_carlo = scoring.compute_moments(
        simulator.collect_rollouts(states, rollouts, scoring.compute_horizon(0.9), "").reward
    )
    expected = compute_rugged_variance([state.obs for state in states], 0.9)
    assert [state.step for state in states] == [110, 115, 0]
    np.testing.assert_allclose(monte_carlo["variance"], expected, rtol=0.15)
    np.testing.assert_allclose(monte_carlo["standard_error"], expected * np.sqrt(2 / rollouts), rtol=0.25)


def test_steps_of_each_env_stay_in_order():
    experience, states = build_rugged_simulator(0.9).collect_experience(10_000, state_fraction=0)
    assert np.array_equal(experience.obs[:, 1], 2 * [step % 120 for step in range(5000)])
    assert np.array_equal(experience.terminated, experience.next_obs[:, 1] == 120)
    assert np.flatnonzero(experience.done & ~experience.terminated).tolist() == [4999, 9999]
    assert sorted(state.obs[0] for state in states) == sorted(set(experience.obs[:, 0]))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "Hopper-v4"])
@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_restored_state_reproduces_trajectory(env_id):
    env = gym.make(env_id)
    env.reset(seed=0)
    action = env.action_space.sample()
    env.step(action)
    restore = capture_state(env)
    first = [env.step(action)[0] for _ in range(4)]
    for other in (env, gym.make(env_id)):
        other.reset()
        restore(other)
        np.testing.assert_allclose([other.step(action)[0] for _ in range(4)], first, atol=1e-6)
