"""One environment: its spaces, its guards, noise, wrappers and the time feature."""

import re
import sys
import traceback
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import build_args, parametrize_scripts, read_checkpoint, read_metadata, read_scalars, run_main, train
from known_answer_envs import IntegerBox, NegativeIndex

import dqn_ggd_biev as dqn
import ppo_ggd_biev as ppo
from ggd_td.agents import evaluation
from ggd_td.errors import InputError
from ggd_td.observations import build_flattener
from ggd_td.training.environments import FlattenObservation

RETURN_TAG = "eval/episodic_return"
WRAPPERS = "--env-wrappers toy_envs:DoubleReward toy_envs:IncrementReward"  # a reward of 1 becomes 3


def read_returns(run):
    """The distinct returns of training and evaluation."""
    scalars = read_scalars(run)
    return {value for _, value in scalars["charts/episodic_return"] + scalars[RETURN_TAG]}


def collect_observations(env, seed):
    env.reset(seed=seed)
    return np.array([env.step(0)[0] for _ in range(6)])


@pytest.mark.parametrize("observations", ["image", "scalar", "offset", "dict"])
def test_observation_space_is_flattened_in_gymnasium_layout(observations):
    space = toy_envs.OBSERVATION_SPACES[observations]
    for obs in (space.sample() for _ in range(20)):
        np.testing.assert_array_equal(build_flattener(space)(obs), np.float32(spaces.flatten(space, obs)))
    assert read_checkpoint(train(dqn, "--time-feature", "Spaces", observations=observations))["step"] == 64


@pytest.mark.parametrize("is_in_dict", [False, True])
def test_floats_in_integer_box_are_not_cast(is_in_dict):
    env = IntegerBox()
    if is_in_dict:
        env = gym.wrappers.TransformObservation(env, lambda x: {"x": x}, spaces.Dict(x=env.observation_space))
    obs, _ = FlattenObservation(env).reset(seed=0)
    assert obs.tolist() == pytest.approx([(env.unwrapped.signal + 1) / 2])


def test_integer_box_is_solved():
    flags = (
        "--total-timesteps 1500 --train-frequency 2 --batch-size 64 --learning-rate 3e-3 --gamma 0 --eval-episodes 10"
    )
    assert read_scalars(train(dqn, flags, "known_answer_envs:IntegerBox-v0"))[RETURN_TAG][-1][1] >= 19


def test_discrete_observation_outside_its_space_is_named():
    env_id = "known_answer_envs:NegativeIndex-v0"
    assert run_main(dqn, "", env_id) == "error: the observation -1 is not in its space, Discrete(2)"
    assert run_main(dqn, "", env_id, declare_start=True) == 0


def test_multi_discrete_observation_outside_its_space_is_named():
    env = gym.wrappers.TransformObservation(NegativeIndex(), lambda x: np.array([0, x]), spaces.MultiDiscrete([2, 2]))
    with pytest.raises(InputError, match=r"the observation \[ 0 -1\] is not in its space"):
        collect_observations(FlattenObservation(env), seed=0)


@pytest.mark.parametrize("obs", [2, 0.5, np.nan, [0, 1]])
def test_other_invalid_discrete_observation_is_rejected(obs):
    with pytest.raises(InputError, match="is not in its space"):
        build_flattener(spaces.Discrete(2))(obs)


def test_constructor_cannot_change_env_kwargs():
    run = train(dqn, "--num-envs 3 --eval-episodes 3", "known_answer_envs:PoppedConfig-v0", config={"wage": 5})
    assert read_returns(run) == {100}
    assert read_metadata(run)["args"]["env_kwargs"] == {"config": {"wage": 5}}
    assert evaluation.evaluate_run(evaluation.Args(run)).tolist() == [100] * 3


@parametrize_scripts(["sac_ggd_biev", "ppo_ggd_biev"])
@pytest.mark.parametrize("actions", ["lopsided", "matrix", "scalar", "integer", "pinned"])
def test_actions_span_their_bounds(script, actions):
    space, args = toy_envs.ACTION_SPACES[actions], build_args(script, env="Spaces", actions=actions)
    env = script.make_env(args)
    env.reset()
    for action, expected in ((-1, space.low), (0, (space.low + space.high) / 2), (1, space.high), (7, space.high)):
        env.step(np.full(env.action_space.shape, action, np.float32))
        np.testing.assert_allclose(toy_envs.ACTIONS[-1], expected)
    script.train(args)  # the environment asserts that each action is in its space


@pytest.mark.parametrize(("actions", "expected"), [("unbounded", [-7, 53]), ("huge", [-7, 3])])
def test_ppo_does_not_rescale_unbounded_actions(actions, expected):
    env = ppo.make_env(build_args(ppo, env="Spaces", actions=actions))
    env.reset()
    env.step(np.float32([-7, 3]))
    assert toy_envs.ACTIONS[-1].tolist() == expected


@pytest.mark.parametrize(("actions", "action_count"), [("offset", 3), ("multi", 6), ("binary", 4)])
def test_every_discrete_action_is_taken(actions, action_count):
    train(dqn, "--total-timesteps 200", "Spaces", actions=actions)
    assert len({str(action) for action in toy_envs.ACTIONS}) == action_count


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCar-v0", "LunarLander-v3"])
def test_noise_changes_dynamics_and_is_seeded(env_id):
    noisy, noiseless = (dqn.make_env(build_args(dqn, flags, env_id)) for flags in ("", "--no-noise"))
    expected = collect_observations(gym.make(env_id), 3)
    np.testing.assert_array_equal(collect_observations(noiseless, 3), expected)
    np.testing.assert_array_equal(collect_observations(noisy, 3), collect_observations(noisy, 3))
    assert not np.allclose(collect_observations(noisy, 3), expected, rtol=1e-4)


def test_force_factor_is_uniform_over_force_range():
    env, factors = dqn.make_env(build_args(dqn, "--force-range 2 3", "MountainCar-v0")), []
    env.reset(seed=0)
    for _ in range(500):
        env.unwrapped.state = np.array([-np.pi / 6, 0])  # at rest, where the slope is zero
        factors.append(env.step(2)[0][1] / 0.001)
    np.testing.assert_allclose(np.quantile(factors, [0, 0.5, 1]), [2, 2.5, 3], atol=0.07)


def test_lunar_lander_trains():
    assert np.isfinite(read_scalars(train(dqn, "", "LunarLander-v3"))[RETURN_TAG][-1][1])


def test_lunar_lander_without_box2d_gives_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert re.fullmatch(r"error: .*uv sync --inexact --extra lunarlander", run_main(dqn, "", "LunarLander-v3"))
    assert not Path("runs").exists()


def test_time_feature_is_elapsed_fraction():
    env = dqn.make_env(build_args(dqn, "--time-feature"))
    assert env.reset()[0].tolist() == [0, 0]
    assert env.step(0)[0].tolist() == pytest.approx([1, 1 / 3])


@pytest.mark.parametrize(
    ("env", "habit"), [("Habit", "episode key"), ("Habit", "changing info"), ("Habit", "array reward"), ("Wrapped", "")]
)
def test_irregular_info_or_reward_type_does_not_change_returns(env, habit):
    assert read_returns(train(dqn, "--num-envs 4", env, habit=habit)) == {5}


def test_vector_reward_is_rejected():
    assert "reward must be one number" in run_main(dqn, "", "Habit", habit="two rewards")


@pytest.mark.parametrize("flags", ["", "--async-envs"])
def test_wrappers_apply_in_order_wherever_env_is_made(flags):
    run = train(dqn, f"--num-envs 2 --eval-episodes 2 {WRAPPERS} {flags}", "Habit")
    assert read_metadata(run)["args"]["env_wrappers"] == WRAPPERS.split()[1:]
    assert read_returns(run) == {15}
    assert dqn.evaluate(*dqn.load_agent(run), episodes=1, seed=0).tolist() == [15]
    assert evaluation.evaluate_run(evaluation.Args(run)).tolist() == [15, 15]


def test_resumed_run_keeps_its_wrappers():
    train(dqn, f"--run-dir run {WRAPPERS}", "Habit")
    run = dqn.train(dqn.parse_args(["--run-dir", "run", "--total-timesteps", "80"]))
    assert read_scalars(run)[RETURN_TAG] == [(64, 15), (80, 15)]
    assert "--env-wrappers was" in run_main(dqn, "--run-dir run --env-wrappers toy_envs:DoubleReward", "Habit")


def test_wrapper_module_in_working_directory_may_register_the_env(monkeypatch):
    monkeypatch.setattr(gym.envs.registration, "registry", gym.registry.copy())
    source = "import gymnasium\nfrom toy_envs import *\ngymnasium.register('Local-v0', Corridor)\n"
    Path("local_wrappers.py").write_text(source)
    assert read_returns(train(dqn, "--env-wrappers local_wrappers:DoubleReward", "Local-v0")) == {50}


def test_minigrid_trains_with_flat_obs_wrapper():
    env_id = "minigrid:MiniGrid-Empty-5x5-v0"
    assert re.fullmatch(r"error: cannot flatten .*--env-wrappers.*", run_main(dqn, "", env_id))
    run = train(dqn, "--env-wrappers minigrid.wrappers:FlatObsWrapper", env_id)
    env, policy = dqn.load_agent(run)
    assert env.observation_space.shape == (2835,)
    assert dqn.evaluate(env, policy, episodes=1, seed=1).tolist() == pytest.approx(
        [read_scalars(run)[RETURN_TAG][0][1]]
    )


@pytest.mark.parametrize(
    ("flags", "habit", "error_type"),
    [
        ("", "typo", TypeError),
        ("", "missing file", FileNotFoundError),
        ("--env-wrappers toy_envs:FaultyWrapper", "", ValueError),
    ],
)
def test_bug_in_user_constructor_keeps_its_traceback(flags, habit, error_type):
    with pytest.raises(error_type) as caught:
        run_main(dqn, flags, "Habit", habit=habit)
    assert re.search(r'toy_envs.py", line \d+, in __init__', "".join(traceback.format_exception(caught.value)))
    assert not Path("runs").exists()
