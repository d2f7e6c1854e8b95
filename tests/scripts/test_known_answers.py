"""Whole training runs on known_answer_envs.py. Flags that a test does not name have their defaults."""

import json

import numpy as np
import pytest
import torch
from helpers import DISCRETE, get_script_name, parametrize_scripts, read_checkpoint, read_scalars, read_weights

import dqn_ggd_biev
import ppo_discrete_noisy
import sac_ggd_biev
from ggd_td.scripts import restore_agent
from ggd_td.storage.run_directory import SavedRun

RARE_LOSSES = [{"loss": -1000, "chance": 0.005}, {"loss": -100, "chance": 0.02}]  # a bet's mean is -4 and -1
MEDIAN_SEEKING_FLAGS = [
    "--no-loc-head --reg-lambda 0.1 --reg-loss mae",
    "--critic-loss mae --regularizer none",
    "--reduction paper",
]
ACTOR_CRITIC = ("sac_ggd_biev", "ppo_ggd_biev", "ppo_discrete_noisy")
OFF_POLICY = ("sac_ggd_biev", "dqn_ggd_biev")


def train(script, env, total_timesteps, flags="", **env_kwargs):
    if env != "Corridor" and get_script_name(script) not in DISCRETE:  # Corridor's actions are always continuous
        env_kwargs["continuous"] = True
    argv = ["--env-id", f"known_answer_envs:{env}-v0", "--env-kwargs", json.dumps(env_kwargs)]
    argv += f"--total-timesteps {total_timesteps} --no-cuda --no-compile {flags}".split()
    return script.train(script.parse_args(argv))


def read_final_evaluation(run, name="episodic_return"):
    return read_scalars(run)[f"eval/{name}"][-1][1]


def predict_bet_value(run):
    _, agent, _ = restore_agent(dqn_ggd_biev, SavedRun.read(run))
    return (agent.reward_scale * agent.predict(torch.ones(1, 1), torch.ones(1, 1))[0].mean()).item()


@pytest.mark.parametrize("env_kwargs", RARE_LOSSES, ids=str)
def test_dqn_learns_mean_of_bet_and_declines(env_kwargs):
    run = train(dqn_ggd_biev, "Bet", 20_000, **env_kwargs)
    _, action, reward, *_ = read_checkpoint(run)["buffer"]["rows"].T
    # Q varies with each batch, so average its logged means over the second half. Declining is worth 0,
    # so Q's mean over the buffer, divided by the fraction of bets in it, is the value of a bet.
    logged = [(step - 500, q) for step, q in read_scalars(run)["losses/q_values"] if step > 10_000]
    value = np.mean([q / action[:step].mean() for step, q in logged])
    sample_mean = np.mean([reward[:step].sum() / action[:step].sum() for step, _ in logged])
    assert value == pytest.approx(sample_mean, rel=0.25)
    assert read_final_evaluation(run, "bets") == 0


@pytest.mark.parametrize("flags", MEDIAN_SEEKING_FLAGS)
def test_median_seeking_loss_ignores_rare_outcome_and_bets(flags):
    run = train(dqn_ggd_biev, "Bet", 20_000, flags, **RARE_LOSSES[0])
    assert predict_bet_value(run) == pytest.approx(1, abs=0.5)
    assert read_final_evaluation(run, "bets") == 1


@parametrize_scripts(ACTOR_CRITIC)
@pytest.mark.parametrize("env_kwargs", RARE_LOSSES, ids=str)
def test_policy_declines_bet_with_negative_mean(script, env_kwargs):
    run = train(script, "Bet", 10_000 if script is sac_ggd_biev else 20_000, **env_kwargs)
    assert read_final_evaluation(run, "bets") == 0
    assert np.mean([is_bet for _, is_bet in read_scalars(run)["charts/bets"][-1000:]]) < 0.45


@parametrize_scripts([*ACTOR_CRITIC, "dqn_ggd_biev"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_larger_reward_is_chosen_in_any_unit(script, unit):
    run = train(script, "Bet", 6_000, sure=1, win=2, chance=0, unit=unit)
    assert read_final_evaluation(run) == pytest.approx(2 * unit)
    if script is dqn_ggd_biev:
        assert predict_bet_value(run) == pytest.approx(2 * unit, rel=0.05)


@parametrize_scripts([*ACTOR_CRITIC, "dqn_ggd_biev"])
def test_larger_delayed_reward_is_chosen(script):
    run = train(script, "DelayedReward", 7_000 if script is sac_ggd_biev else 6_000)
    assert read_final_evaluation(run) == 10_000


@parametrize_scripts(OFF_POLICY)
def test_cue_is_learned_beside_large_constant_feature(script):
    assert read_final_evaluation(train(script, "Barometer", 9_000)) > -1


@parametrize_scripts(ACTOR_CRITIC[1:])
def test_ppo_is_invariant_to_value_of_constant_feature(script):
    assert torch.equal(*(read_weights(train(script, "Barometer", 2_048, pressure=x)) for x in (0, 101_325)))


@pytest.mark.parametrize("env", ["RangeSentinel", "Photocurrent"])
def test_dqn_learns_from_feature_with_outliers_or_small_magnitude(env):
    assert read_final_evaluation(train(dqn_ggd_biev, env, 6_000)) >= 19


@pytest.mark.parametrize("spike_index", [300, 700], ids=["first rollout", "second rollout"])
def test_ppo_learns_after_observation_spike(spike_index):
    assert read_final_evaluation(train(ppo_discrete_noisy, "SingleSpike", 10_240, spike_index=spike_index)) >= 19


def test_sac_solves_corridor():
    assert read_final_evaluation(train(sac_ggd_biev, "Corridor", 12_000)) == 1


@pytest.mark.parametrize(("flags", "expected_route"), [("", 1), ("--risk-aversion 0.5", 0)])
def test_sac_risk_aversion_selects_safe_route(flags, expected_route):
    env, policy = sac_ggd_biev.load_agent(train(sac_ggd_biev, "TwoRoutes", 15_000, f"--hidden-size 64 {flags}"))
    obs, _ = env.reset(seed=0)
    assert int(policy(obs).item() > 0) == expected_route


@pytest.mark.parametrize(("flags", "expected_route"), [("", 1), ("--risk-aversion 0.5", 0)])
def test_dqn_risk_aversion_selects_safe_route(flags, expected_route):
    """At a constant learning rate, route 1's noisy value sometimes crosses route 0's, so use many evaluations."""
    run = train(dqn_ggd_biev, "TwoRoutes", 15_000, f"--eval-every 250 --eval-episodes 1 {flags}")
    routes = [int(x != 1) for step, x in read_scalars(run)["eval/episodic_return"] if step > 7_500]  # route 0 pays 1
    assert np.mean(routes) == pytest.approx(expected_route, abs=0.25)


@parametrize_scripts(OFF_POLICY)
@pytest.mark.parametrize(("risk_aversion", "expected_bets"), [(0, 0), (-0.5, 1)])
def test_negative_risk_aversion_seeks_risk(script, risk_aversion, expected_bets):
    """Declining pays 1. A bet pays 4 or -3: its mean is 0.5, and its mean absolute deviation is 3.5."""
    flags = f"--hidden-size 32 --learning-starts 1000 --risk-aversion {risk_aversion}"
    run = train(script, "Bet", 4_000, flags, sure=1, win=4, loss=-3, chance=0.5)
    assert read_final_evaluation(run, "bets") == expected_bets
