import numpy as np
import pytest
from example_envs import GAMMA, OBSERVATIONS, OPTIMAL_VALUES

from examples.prioritized_replay import Args, train

SMALL_NETWORK = {"hidden_size": 16, "learning_rate": 5e-3}


@pytest.mark.parametrize("seed", [1, 2])
def test_dqn_learns_optimal_action_and_value(seed):
    flags = {"total_timesteps": 800, "learning_starts": 600, "gamma": GAMMA, "target_network_frequency": 20}
    agent, _ = train(Args("example_envs:DiscreteSignTracking-v0", seed, **SMALL_NETWORK, **flags))
    values = np.stack([agent.predict_values(obs) for obs in OBSERVATIONS])
    assert values.argmax(1).tolist() == [0, 1]
    assert values.max(1) == pytest.approx(OPTIMAL_VALUES, abs=0.15)


@pytest.mark.parametrize("importance_exponent", [0, 1])
def test_importance_weights_remove_sampling_bias(importance_exponent):
    """The rare reward of 5 has the largest TD error, so without the weights it is overrepresented."""
    flags = {"total_timesteps": 500, "learning_starts": 300, "batch_size": 512}
    args = Args("example_envs:SkewedBandit-v0", importance_exponent=importance_exponent, **SMALL_NETWORK, **flags)
    agent, buffer = train(args)
    values = agent.predict_values(np.ones(1)).tolist()
    if importance_exponent:
        assert values == pytest.approx([0.5, 1], abs=0.12)
    else:
        assert values[1] > 1.3
    is_rare = buffer.rows[:, 2] == 5
    assert buffer.priorities[is_rare].median().item() == pytest.approx(5 - values[1], abs=0.2)
