import shutil

import agent_envs
import numpy as np
import pytest
import torch
from helpers import METHOD, OLD_RUNS, ROOT, parametrize_scripts, train
from scipy import stats

import dqn_ggd_biev
import ggd_td
import ppo_discrete_noisy
import sac_ggd_biev
from ggd_td.heads import compute_expected_error

NOISY_BANDIT = "agent_envs:NoisyBandit-v0"
CONTINUOUS_BANDIT = "agent_envs:ContinuousBandit-v0"
GAUSSIAN_MAGNITUDE = np.sqrt(2 / np.pi)  # the mean |x| of a standard normal
DQN_FLAGS = (
    "--total-timesteps 2000 --train-frequency 2 --batch-size 128 --hidden-size 32 --learning-rate 2e-3 --no-compile"
)


def assert_matches_bandit_noise(agent):
    smallest, *others = agent.uncertainty([0, 1, 2]).aleatoric
    assert smallest < 0.3
    assert others == pytest.approx([GAUSSIAN_MAGNITUDE, 10 * GAUSSIAN_MAGNITUDE], rel=0.25)


@pytest.mark.parametrize(
    "flags", ["", "--alpha-head", "--alpha-head --exact-nll", "--critic-loss gaussian", "--reduction paper"]
)
def test_each_head_learns_known_noise_magnitude(flags):
    assert_matches_bandit_noise(ggd_td.load(train(dqn_ggd_biev, f"{DQN_FLAGS} {flags}", NOISY_BANDIT)))


def test_aleatoric_is_calibrated_after_interruption_between_evaluations(monkeypatch):
    original_step, rewards = agent_envs.NoisyBandit.step, []

    def step_until_failure(self, action):
        obs, reward, *rest = original_step(self, action)
        rewards.append(reward)
        return obs, np.nan if len(rewards) == 2000 else reward, *rest

    monkeypatch.setattr(agent_envs.NoisyBandit, "step", step_until_failure)
    with pytest.raises(FloatingPointError):  # the run saves, and then stops
        train(dqn_ggd_biev, f"{DQN_FLAGS} --total-timesteps 2100 --eval-every 1e6 --run-dir run", NOISY_BANDIT)
    shutil.rmtree("run/td_errors", ignore_errors=True)
    agent = ggd_td.load("run")
    assert 1990 < agent.step < 2100
    assert_matches_bandit_noise(agent)


def test_ppo_learns_known_value_and_noise():
    flags = (
        "--total-timesteps 6144 --num-steps 128 --update-epochs 4 --learning-rate 0.01 --hidden-size 32 --no-compile"
    )
    agent = ggd_td.load(train(ppo_discrete_noisy, flags, NOISY_BANDIT, stds=[50, 100, 200], bonus=1000))
    result = agent.uncertainty([0, 1, 2])
    assert result.value == pytest.approx([1000] * 3, rel=0.1)
    assert result.aleatoric[2] == pytest.approx(200 * GAUSSIAN_MAGNITUDE, rel=0.25)


def test_sac_learns_known_value_and_noise_of_each_action():
    flags = "--total-timesteps 2400 --learning-starts 2000 --gradient-steps 4 --batch-size 128 --q-lr 0.01 --no-compile"
    agent = ggd_td.load(train(sac_ggd_biev, flags, CONTINUOUS_BANDIT))
    result = agent.uncertainty([1.0], [[2.5], [4], [5]])
    assert result.value == pytest.approx([250, 400, 500], rel=0.1)
    assert result.aleatoric == pytest.approx([50 * GAUSSIAN_MAGNITUDE] * 3, rel=0.25)


@pytest.mark.parametrize("magnitude", [0.05, 1, 20])
def test_closed_form_inverts_loss_minimizer(magnitude):
    betas = torch.logspace(-1, 0.5, 20_000, dtype=torch.float64)
    best_beta = betas[dqn_ggd_biev.ggd_nll(torch.tensor(3 * magnitude), betas, 3.0).argmin()].numpy()
    assert compute_expected_error({"beta": best_beta, "alpha": np.array(3.0)}, False) == pytest.approx(
        3 * magnitude, rel=0.01
    )


def test_expected_magnitude_matches_scipy_and_is_positive():
    exact = compute_expected_error({"beta": np.array(0.7), "alpha": np.array(3.0)}, True)
    assert exact == pytest.approx(stats.gennorm(0.7, scale=3).expect(abs))
    assert compute_expected_error({"variance": np.array(9.0)}, False) == pytest.approx(stats.norm(scale=3).expect(abs))
    assert 0 < compute_expected_error({"beta": np.array(5.0)}, False) < 0.01


def test_value_and_epistemic_are_mean_and_std_over_both_twins(monkeypatch):
    agent = ggd_td.load(train(sac_ggd_biev, env=CONTINUOUS_BANDIT))
    reward_scale = float(agent.module.reward_scale)
    values = torch.arange(10.0).reshape(2, 5, 1) / reward_scale
    raw_heads = torch.zeros(2, 5, len(agent.estimator.loss.head_names), 1)
    monkeypatch.setattr(agent.module, "predict", lambda obs, action: (values, raw_heads))
    result = agent.uncertainty([1.0])
    assert reward_scale > 100
    assert (result.value, result.epistemic) == pytest.approx((4.5, np.sqrt(55 / 6)))


@pytest.mark.parametrize("run", OLD_RUNS.values(), ids=map(str, OLD_RUNS))
def test_old_format_has_uncertainty(run):
    agent = ggd_td.load(run)
    result = agent.uncertainty(agent.observation_space.sample())
    assert result.epistemic > 0
    assert result.aleatoric > 0


def test_format_1_normalized_snapshot_gives_same_aleatoric_as_format_2(tmp_path):
    run = shutil.copytree(ROOT / "tests/format_2/0.5.0/ppo_discrete_noisy", tmp_path / "run")
    agent, file = ggd_td.load(run), run / "td_errors/64.npz"
    obs, reward_scale = agent.observation_space.sample(), float(agent.module.reward_scale)
    expected = agent.uncertainty(obs).aleatoric
    assert reward_scale != pytest.approx(1)
    np.savez(file, td_error=np.load(file)["td_error"] / reward_scale)
    assert ggd_td.load(run).uncertainty(obs).aleatoric == pytest.approx(expected)


def test_old_format_depends_on_snapshots(tmp_path):
    run = shutil.copytree(ROOT / "tests/format_2/0.5.0/dqn_ggd_biev", tmp_path / "run")
    agent = ggd_td.load(run)
    obs = agent.observation_space.sample()
    expected = agent.uncertainty(obs)
    (run / "td_errors/64.npz").rename(run / "td_errors/60.npz")
    with pytest.warns(UserWarning, match="nearest snapshot is from step 60"):
        assert ggd_td.load(run).uncertainty(obs) == expected
    shutil.rmtree(run / "td_errors")
    assert ggd_td.load(run).uncertainty(obs) == expected._replace(aleatoric=None)


@parametrize_scripts(METHOD)
@pytest.mark.parametrize("best", [False, True])
def test_aleatoric_needs_no_snapshot(script, best):
    run = train(script)
    expected = ggd_td.load(run, best).uncertainty([1.0])
    shutil.rmtree(run / "td_errors")
    assert expected.aleatoric > 0
    assert ggd_td.load(run, best).uncertainty([1.0]) == expected


def test_aleatoric_is_none_before_first_update():
    run = train(dqn_ggd_biev, "--run-dir run")
    state = torch.load(run / "agent.pt")
    state["agent"]["error_scale"].zero_()
    torch.save(state, run / "agent.pt")
    assert ggd_td.load(run).uncertainty([1.0]).aleatoric is None


def test_single_critic_without_head_has_no_uncertainty():
    run = train(dqn_ggd_biev, "--critic-loss mae --regularizer none --num-critics 1", NOISY_BANDIT)
    assert ggd_td.load(run).uncertainty([0, 1])[1:] == (None, None)
