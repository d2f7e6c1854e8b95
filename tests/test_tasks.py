import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import read_scalars, train
from scipy import stats
from study_helpers import parse_rows, read_curves, train_study, write_report, write_study

import ppo_discrete_noisy
import sac_ggd_biev
from ggd_td.errors import InputError

RETURN, TRUE_RETURN = "eval/episodic_return", "eval/true_return"
NOISY = "ggd_td.tasks:NoisyRewards-v0"
CLOCK = {"env_id": "toy_envs:Clock-v0", "terminates": False}  # every reward is 1


class PeriodicSuccess(gym.Env):
    """Succeeds in one episode of four, with reward 10 in all of them."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 10.0, True, False, {"is_success": self.episodes % 4 == 0}


gym.register("PeriodicSuccess-v0", PeriodicSuccess)


def sample_noise(step_count=5000, seed=0, **kwargs):
    env = gym.make(NOISY, **CLOCK, **kwargs)
    env.reset(seed=seed)
    return np.array([env.step(0)[1] - 1 for _ in range(step_count)])


@pytest.mark.parametrize(
    ("kwargs", "distribution"),
    [
        ({"reward_noise": "gaussian", "noise_scale": 3}, stats.norm(scale=3)),
        ({"reward_noise": "student-t", "noise_scale": 5, "degrees_of_freedom": 1.2}, stats.t(1.2, scale=5)),
        ({}, stats.t(2)),
    ],
)
def test_noise_has_requested_distribution(kwargs, distribution):
    assert stats.kstest(sample_noise(**kwargs), distribution.cdf).pvalue > 0.01


def test_corruption_is_rare_and_symmetric():
    values, counts = np.unique(
        sample_noise(reward_noise="corruption", noise_scale=50, corruption_rate=0.1), return_counts=True
    )
    assert list(values) == [-50, 0, 50]
    assert counts / 5000 == pytest.approx([0.05, 0.9, 0.05], abs=0.012)


def test_noise_is_seeded():
    assert list(sample_noise(9, seed=1)) == list(sample_noise(9, seed=1)) != list(sample_noise(9, seed=2))


@pytest.mark.parametrize("limit", [{}, {"max_episode_steps": 7}])
def test_wrapped_env_is_unchanged_and_reports_true_return(limit):
    plain, noisy = gym.make("Pendulum-v1", g=5, **limit), gym.make(NOISY, env_id="Pendulum-v1", g=5, **limit)
    for seed in (3, None):
        assert np.array_equal(plain.reset(seed=seed)[0], noisy.reset(seed=seed)[0])
        total, ended = 0, False
        while not ended:
            obs, reward, _, ended, _ = plain.step(np.ones(1))
            noisy_obs, noisy_reward, _, noisy_ended, info = noisy.step(np.ones(1))
            assert np.array_equal(obs, noisy_obs) and ended == noisy_ended and reward != noisy_reward
            total += reward
        assert info["true_return"] == pytest.approx(total)


@pytest.mark.parametrize(
    ("limit", "expected"), [({}, 200), ({"max_episode_steps": 50}, 50), ({"max_episode_steps": 400}, 400)]
)
def test_max_episode_steps_replaces_limit_of_wrapped_env(limit, expected):
    env = sac_ggd_biev.make_env(sac_ggd_biev.Args(env_id=NOISY, env_kwargs={"env_id": "Pendulum-v1"} | limit))
    env.reset(seed=0)
    truncations = [env.step(np.zeros(1))[3] for _ in range(expected)]
    assert truncations.index(True) + 1 == env.spec.max_episode_steps == expected


def test_time_feature_uses_limit_of_wrapped_env():
    env = sac_ggd_biev.make_env(
        sac_ggd_biev.Args(env_id=NOISY, env_kwargs={"env_id": "Pendulum-v1"}, time_feature=True)
    )
    env.reset(seed=0)
    assert env.step(np.zeros(1))[0][-1] == pytest.approx(1 / 200)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"env_id": None}, "name the environment to wrap"),
        ({"env_id": "Pendulm-v1"}, "Did you mean: `Pendulum`"),
        ({"reward_noise": "cauchy"}, "must be one of gaussian, student-t, corruption"),
        ({"noise_scale": -1}, "noise_scale must be from 0"),
        ({"noise_scale": "5"}, "noise_scale must be from 0"),
        ({"degrees_of_freedom": float("nan")}, "degrees_of_freedom must be from 1"),
        ({"reward_noise": "corruption", "corruption_rate": 5}, "corruption_rate must be from 0 to 1"),
        ({"corruption_rate": 0.5}, "corruption_rate is for corruption noise"),
        ({"reward_noise": "gaussian", "degrees_of_freedom": 3}, "is for student-t noise"),
        ({"scale": 5}, "unexpected keyword argument 'scale'"),
    ],
)
def test_invalid_noise_is_rejected(kwargs, message):
    with pytest.raises(InputError, match=message):
        train(sac_ggd_biev, env=NOISY, **{"env_id": "Pendulum-v1"} | kwargs)


def test_run_is_scored_by_true_return():
    run = train(sac_ggd_biev, env=NOISY, **CLOCK, max_episode_steps=2, noise_scale=100)
    [true], [noisy] = read_curves([run]), read_curves([run], RETURN)
    assert true.points[-1][1] == 2
    assert noisy.points == read_scalars(run)[RETURN] != true.points


def test_study_and_its_csv_are_scored_by_true_return():
    kwargs = json.dumps(CLOCK | {"max_episode_steps": 2, "noise_scale": 100})
    train_study(write_study(('"toy_envs:Clock-v0"', f'"{NOISY}"\nflags = """--env-kwargs \'{kwargs}\' """')))
    text = write_report("runs")
    assert parse_rows(text)["baseline"][1] == "2"
    assert f"true return, {TRUE_RETURN}" in text
    assert write_report("report/curves.csv", out=Path("again")) == text
    with pytest.raises(InputError, match=f"the values are {TRUE_RETURN}, not {RETURN}"):
        read_curves([Path("report/curves.csv")], RETURN)


@pytest.mark.parametrize("metric", ["eval/is_success", "charts/is_success"])
def test_report_takes_any_scalar_from_info(metric):
    run = train(
        ppo_discrete_noisy,
        "--eval-episodes 4 --eval-envs 1 --eval-every 32 --total-timesteps 160",
        "PeriodicSuccess-v0",
    )
    for source, out in ((run, "report"), ("report/curves.csv", "again")):
        rows = parse_rows(write_report(source, metric=metric, out=Path(out)))
        assert rows["ppo_discrete_noisy"][:2] == ["1 of 1", "0.25"]
