import numpy as np
import pytest

from ggd_td.variance.experience import Experience, NStepTransitions
from ggd_td.variance.fitting import fit_networks, refine_direct


def test_out_of_distribution_state_has_bounded_variance():
    """Rewards are 0 or 1, so at gamma = 0 no TD error is much over 1."""
    obs = np.random.default_rng(0).normal(size=(2000, 1)).astype(np.float32)
    reward = (obs[:, 0] > 0) * (np.arange(2000) % 2.0)
    done = np.ones(2000, bool)
    networks = fit_networks(Experience(obs, reward, obs, done, done), gamma=0, n_step=1, round_count=2)
    assert networks.predict([1.0])["direct"] == pytest.approx(0.25, rel=0.2)
    assert networks.predict([[-1e9], [1e9]])["direct"].max() < 1.5


def test_rare_event_in_pairs_only_is_learned():
    obs, done = np.zeros((50, 1), np.float32), np.ones(50, bool)
    networks = fit_networks(Experience(obs, np.zeros(50), obs, done, done), gamma=0, n_step=1, round_count=1)
    starts, reward = np.zeros((50, 2, 1), np.float32), np.zeros((50, 2))
    reward[0, 0] = 100
    refine_direct(networks, NStepTransitions(starts, reward, 0 * reward, starts), round_count=2)
    assert networks.predict([0.0])["direct"] == pytest.approx(reward.var(), rel=0.2)
