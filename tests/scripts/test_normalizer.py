"""The agent's running statistics, and the units of what a run reports."""

import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    DISCRETE,
    ONE_PER_ALGORITHM,
    SCRIPTS,
    get_script_name,
    make_agent,
    parametrize_scripts,
    read_checkpoint,
    read_scalars,
    read_weights,
    train,
)

from sac_ggd_biev import Normalizer


@pytest.mark.parametrize("shape", [(), (3,)])
def test_statistics_match_numpy_after_every_update(shape):
    normalizer, rng, samples = Normalizer(*shape, enabled=True), np.random.default_rng(0), np.zeros((0, *shape))
    for size in [0, 1, *rng.integers(0, 9, 100)]:
        batch = rng.normal(1e4, 0.01, (size, *shape)).astype(np.float32)  # far from zero, where a sum of squares fails
        normalizer.update(batch)
        samples = np.concatenate([samples, batch])
        if len(samples):
            np.testing.assert_allclose(normalizer.mean, samples.mean(0), rtol=1e-12)
            np.testing.assert_allclose(normalizer.var, samples.var(0), rtol=1e-6)


def test_clipped_statistics_and_output_match_numpy():
    normalizer, rng = Normalizer(3, enabled=True, clip_outliers=True), np.random.default_rng(0)
    location, scale = np.array([0, 1e4, 0]), np.array([1, 0.01, 1e-7])
    batch = location + scale * rng.standard_cauchy((101, 3))
    normalizer.update(batch)
    samples = batch.clip(*np.percentile(batch, [5, 95], axis=0))
    for size in rng.integers(1, 30, 50):
        batch = location + scale * rng.standard_cauchy((size, 3))
        mean, std = samples.mean(0), samples.std(0)
        expected = ((batch - mean) / (std + 1e-6 * abs(mean) + 1e-12)).clip(-10, 10)
        np.testing.assert_allclose(normalizer(torch.tensor(batch)), expected, atol=1e-6)
        normalizer.update(batch)
        samples = np.concatenate([samples, batch.clip(mean - 5 * std, mean + 5 * std)])
    np.testing.assert_allclose(normalizer.var, samples.var(0), rtol=1e-6)


@pytest.mark.parametrize("first_batch_size", [5, 16, 1000])
@pytest.mark.parametrize("outlier_index", [0, 1, 1500])
@pytest.mark.parametrize("outlier", [1e8, -1e8])
def test_single_outlier_does_not_inflate_statistics(outlier, outlier_index, first_batch_size):
    normalizer, samples = (
        Normalizer(1, enabled=True, clip_outliers=True),
        np.random.default_rng(0).normal(size=(3000, 1)),
    )
    samples[outlier_index] = outlier
    for batch in np.split(samples, range(first_batch_size, 3000, 10)):
        normalizer.update(batch)
    assert normalizer.mean.item() == pytest.approx(0, abs=0.1)
    assert normalizer.var.sqrt().item() == pytest.approx(1, abs=0.1)


def test_constant_feature_has_zero_variance_for_any_first_batch_size():
    """A variance above 0, however small, would make `update` clip the feature when it changes."""
    variances = {}
    for size in range(1, 200):
        normalizer = Normalizer(1, enabled=True, clip_outliers=True)
        normalizer.update(np.ones((size, 1)))
        variances[size] = normalizer.var.item()
    assert {size: x for size, x in variances.items() if x} == {}


def test_output_is_clipped_when_constant_feature_changes():
    normalizer = Normalizer(1, enabled=True, clip_outliers=True)
    normalizer.update(np.full((100_000, 1), 101_325.0))
    assert normalizer(torch.tensor([[101_325.0], [101_327], [0]])).flatten().tolist() == [0, 10, -10]


def test_feature_with_zero_variance_enters_statistics_unclipped():
    normalizer = Normalizer(1, enabled=True, clip_outliers=True)
    for value in (0.0, 8.0):
        normalizer.update(np.full((64, 1), value))
    assert (normalizer.mean.item(), normalizer.var.item()) == (4, 16)


def test_values_of_sparse_feature_stay_distinguishable():
    """The feature is 1 or 2 at every 30th step, and otherwise 0. Both values are within 10 standard deviations."""
    normalizer, samples = Normalizer(1, enabled=True, clip_outliers=True), np.zeros((20_000, 1))
    samples[::60], samples[30::60] = 1, 2
    for batch in np.split(samples, range(5000, 20_000, 10)):
        normalizer.update(batch)
    assert (normalizer(torch.tensor([[0.0], [1], [2]])).flatten().diff() > 1).all()


@parametrize_scripts(["sac_ggd_biev", "dqn_ggd_biev"])
def test_reward_scale_is_unclipped_mean_magnitude_of_nonzero_rewards(script):
    agent, obs = make_agent(script), np.zeros((4, 1))
    agent.update_normalizers([(obs, np.zeros(4))])
    assert agent.reward_scale == 1
    agent.update_normalizers([(obs, np.array([0, -30, 0, 10.0]))])
    assert agent.reward_scale == 20
    agent.update_normalizers([(obs, np.zeros(4)), (obs, np.array([0, 0, 0, 2960.0]))])
    assert agent.reward_scale == pytest.approx(1000)


@parametrize_scripts(["sac_continuous", "sac_ggd_biev", "dqn_ggd_biev"])
def test_off_policy_normalizers_include_every_step_before_each_update(script, monkeypatch):
    counts, update = [], script.Agent.update

    def record_counts(agent, *args, **kwargs):
        assert agent.obs_normalizer.count == agent.reward_normalizer.count
        counts.append(int(agent.obs_normalizer.count))
        return update(agent, *args, **kwargs)

    monkeypatch.setattr(script.Agent, "update", record_counts)
    train(script, "--eval-every 8")
    assert counts == list(range(16, 65, 8) if get_script_name(script) in DISCRETE else range(56, 65))


@parametrize_scripts(SCRIPTS)
def test_reward_unit_scales_reported_values_and_changes_no_weight(script, monkeypatch):
    runs = []
    for unit in (1.0, 1024.0):  # a power of two does not change the rounding
        monkeypatch.setattr(toy_envs, "on_step", lambda n, unit=unit: unit * (1 + n % 3))
        runs.append(train(script))
    assert torch.equal(*map(read_weights, runs))
    small, large = (np.load(run / "td_errors/64.npz") for run in runs)
    for name in set(small) - {"format"}:
        np.testing.assert_allclose(large[name], small[name] * (1 if name == "beta" else 1024), rtol=1e-6)
    for tag in {"losses/q_values", "losses/qf1_values", "eval/episodic_return"} & set(read_scalars(runs[0])):
        assert read_scalars(runs[1])[tag][-1][1] == pytest.approx(1024 * read_scalars(runs[0])[tag][-1][1])


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_state_dict_reproduces_actions_from_raw_observations(script):
    env = "CartPole-v1" if get_script_name(script) in DISCRETE else "Pendulum-v1"
    checkpoint, agent = read_checkpoint(train(script, "", env)), make_agent(script, "", env)
    agent.load_state_dict(checkpoint["agent"])
    torch.testing.assert_close(agent(checkpoint["probes"]), checkpoint["probe_actions"])
    assert agent.obs_normalizer(checkpoint["probes"]).std(0).min() > 0.5
