"""ggd_td.load, on every kind of space."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import ROOT, train
from trained_agents import SPACE_CASES, train_on_spaces

import dqn_ggd_biev
import ggd_td
import ppo_continuous
import ppo_discrete_noisy
import sac_ggd_biev
from ggd_td.errors import InputError


@pytest.mark.parametrize(("script", "actions", "observations"), SPACE_CASES)
def test_single_and_batched_observations_match_script_policy(script, actions, observations):
    run, agent, batch = train_on_spaces(script, actions, observations)
    space = toy_envs.OBSERVATION_SPACES[observations]
    env, policy = script.load_agent(run)
    env.reset()
    toy_envs.ACTIONS.clear()
    for obs in batch:
        env.step(policy(gym.spaces.flatten(space, obs)))
    assert all(agent.act(obs) in toy_envs.ACTION_SPACES[actions] for obs in batch)
    assert all(agent.act(obs, stochastic=True) in toy_envs.ACTION_SPACES[actions] for obs in batch)

    values = [agent.uncertainty(obs).value for obs in batch]
    assert all(type(value) is float for value in values)
    for batched_obs in (batch, concatenate(space, batch, create_empty_array(space, 7))):
        np.testing.assert_allclose(agent.act(batched_obs), toy_envs.ACTIONS, atol=1e-5)
        assert agent.uncertainty(batched_obs).value == pytest.approx(values, abs=1e-5)
    if actions not in ("integer", "pinned"):  # their action maps are not injective
        assert agent.uncertainty(batch, toy_envs.ACTIONS).value == pytest.approx(values, abs=1e-5)


@pytest.mark.parametrize(("script", "actions", "observations"), SPACE_CASES)
@pytest.mark.parametrize("action_count", [1, 3])
def test_uncertainty_takes_several_actions_for_one_observation(script, actions, observations, action_count):
    _, agent, [obs, *_] = train_on_spaces(script, actions, observations)
    action_batch = agent.act([obs] * action_count, stochastic=True)
    result = agent.uncertainty(obs, action_batch)
    assert result.value.shape == (action_count,)
    for index, action in enumerate(action_batch):
        expected = [x for x in agent.uncertainty(obs, action) if x is not None]
        assert [x[index] for x in result if x is not None] == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("observations", "obs", "action", "message"),
    [
        ("offset", 6, None, "6 is not in its space"),
        ("offset", [], None, "empty"),
        ("image", np.zeros((3, 2, 2)), None, r"shape \(3, 2, 2\) is not \(2, 2, 3\)"),
        ("scalar", np.nan, None, "NaN"),
        ("dict", {"a": [0, 1]}, None, "neither an observation.*'b'"),
        ("scalar", 0, [0, 0], "not in Box"),
        ("scalar", 0, [3, -20, 0], r"shape \(3,\)"),
        ("scalar", 0, np.zeros((0, 2)), "empty"),
        ("scalar", [0, 0, 0], [[3, -20]] * 2, "2 actions to 3 observations"),
        ("scalar", 0, "left", "must be numeric"),
    ],
)
def test_invalid_observation_or_action_is_rejected(observations, obs, action, message):
    _, agent, _ = train_on_spaces(ppo_continuous, "lopsided", observations)
    with pytest.raises(InputError, match=message):
        agent.uncertainty(obs, action)


def test_dqn_action_is_argmax_of_reported_values():
    _, agent, batch = train_on_spaces(dqn_ggd_biev, "offset", "image")
    values = np.array([agent.uncertainty(batch, action).value for action in (-5, -4, -3)])
    assert len(np.unique(values)) == values.size
    np.testing.assert_array_equal(agent.act(batch), values.argmax(0) - 5)
    assert agent.uncertainty(batch[0], range(-5, -2)).value == pytest.approx(values[:, 0], abs=1e-5)
    with pytest.raises(InputError, match="not in Discrete"):
        agent.uncertainty(batch, 0)


def test_stochastic_actions_reach_return_of_uniform_policy():
    agent = ggd_td.load(train(ppo_discrete_noisy, env="known_answer_envs:Alternate-v0"))
    obs = np.ones((2000, 1))
    assert len(set(agent.act(obs))) == 1
    returns = np.abs(np.diff(agent.act(obs, stochastic=True).reshape(100, 20))).sum(1)  # 1 for each change of action
    assert returns.mean() == pytest.approx(9.5, abs=0.75)  # the standard error is 0.22


@pytest.mark.parametrize("env_id", ["known_answer_envs:IntegerBox-v0", "agent_envs:IntegerDict-v0"])
def test_floats_in_integer_box_are_not_truncated(env_id):
    agent = ggd_td.load(train(dqn_ggd_biev, env=env_id))
    signals = np.float32([[0.1], [0.5], [0.9]])
    obs = {"signal": signals} if "Dict" in env_id else signals
    values, _ = agent.module.predict(torch.tensor(signals), torch.zeros(3, dtype=torch.long))
    expected = (agent.module.reward_scale * values.mean(0)).tolist()
    assert len(set(expected)) == 3
    assert agent.uncertainty(obs, 0).value == pytest.approx(expected, abs=1e-6)
    np.testing.assert_array_equal(agent.act(obs), agent.module.act(signals))


def test_epistemic_is_constant_beyond_observation_clipping():
    agent = ggd_td.load(train(sac_ggd_biev, env="Pendulum-v1"))
    in_range, far, farther = agent.uncertainty([[1, 0, 0], [1, 0, 1e3], [1, 0, 1e6]]).epistemic
    assert far != pytest.approx(in_range)
    assert far == pytest.approx(farther)


def test_importing_package_imports_no_dependency():
    program = "import sys, ggd_td; assert not {'numpy', 'torch', 'gymnasium'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
