"""Evaluation during training, its copies of the environment, and best.pt."""

import re

import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    build_args,
    read_agent_file,
    read_checkpoint,
    read_metadata,
    read_scalars,
    read_weights,
    run_main,
    train,
)

import dqn_ggd_biev as dqn
from ggd_td.agents import evaluation
from ggd_td.episodes import evaluate_policy

RETURN_TAG = "eval/episodic_return"


def evaluate_saved_run(run):
    return evaluation.evaluate_run(evaluation.Args(run))


def test_endless_episode_is_cut_off_with_notice(capsys):
    assert read_scalars(train(dqn, "--eval-cutoff 70", "Endless"))[RETURN_TAG] == [(64, 70)]
    assert "cut off at 70 steps" in capsys.readouterr().out


def test_long_episode_is_not_cut_off(capsys):
    assert read_scalars(train(dqn, "", "Habit", length=12_000))[RETURN_TAG] == [(64, 12_000)]
    assert "cut off" not in capsys.readouterr().out


def test_cutoff_does_not_shorten_registered_time_limit():
    assert read_scalars(train(dqn, "--eval-cutoff 1"))[RETURN_TAG] == [(64, 3)]


@pytest.mark.parametrize(
    ("env", "env_kwargs"), [("Habit", {"habit": "draws"}), ("Habit", {"habit": "reseeds"}), ("toy_envs:Echo-v0", {})]
)
def test_evaluation_is_isolated_from_shared_generators(env, env_kwargs):
    unevaluated, evaluated, reseeded, batched = (
        train(dqn, flags, env, **env_kwargs)
        for flags in ("--eval-episodes 0", "--eval-every 10", "--seed 2", "--eval-every 10 --eval-episodes 3")
    )
    assert torch.equal(read_weights(evaluated), read_weights(unevaluated))
    assert torch.equal(read_weights(batched), read_weights(unevaluated))
    assert not torch.equal(read_weights(reseeded), read_weights(unevaluated))
    assert RETURN_TAG not in read_scalars(unevaluated)
    assert evaluate_saved_run(evaluated).mean() == pytest.approx(read_scalars(evaluated)[RETURN_TAG][-1][1])


def test_one_copy_matches_script_evaluate():
    run = train(dqn, "--eval-episodes 4 --eval-envs 1", "CartPole-v1")
    env, policy = dqn.load_agent(run)
    expected = dqn.evaluate(env, policy, episodes=4, seed=1)
    assert evaluate_policy([env], policy, 4, 1, 500).returns.tolist() == expected.tolist()
    assert read_scalars(run)[RETURN_TAG] == [(64, expected.mean())]


def test_copies_are_stepped_together_and_run_distinct_episodes():
    envs, batches = [dqn.make_env(build_args(dqn, "", "toy_envs:Gamble-v0")) for _ in range(3)], []

    def policy(obs):
        batches.append(obs)
        return np.zeros(len(obs), int)

    returns = evaluate_policy(envs, policy, episodes=5, seed=1, cutoff=100).returns
    assert [len(batch) for batch in batches] == [3] * 4 + [2] * 4  # an episode has four steps
    assert len(set(returns)) == 5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--eval-episodes 12", 10),
        ("--eval-episodes 3", 3),
        ("--eval-episodes 3 --eval-envs 2", 2),
        ("--eval-episodes 0", 1),
    ],
)
def test_eval_env_count_is_recorded(flags, expected):
    assert read_metadata(train(dqn, flags))["eval_env_count"] == expected


def test_simulator_that_limits_its_copies_evaluates_on_fewer(capsys):
    run = train(dqn, "--eval-episodes 5", "Habit", habit="three copies")
    assert "Evaluating on 2 of 5 copies" in capsys.readouterr().out
    assert (read_metadata(run)["eval_env_count"], read_scalars(run)[RETURN_TAG]) == (2, [(64, 5)])
    assert toy_envs.Habit.open_count == 0


def test_simulator_that_allows_one_copy_trains_without_evaluation():
    assert "unless --eval-episodes is 0" in run_main(dqn, "", "Habit", habit="one copy")
    assert evaluate_saved_run(train(dqn, "--eval-episodes 0", "Habit", habit="one copy")).tolist() == [5] * 10


def test_simulator_that_allows_one_copy_per_process_evaluates_with_async_envs():
    run = train(dqn, "--async-envs --num-envs 2 --eval-episodes 3", "Habit", habit="one copy")
    assert (read_metadata(run)["eval_env_count"], read_scalars(run)[RETURN_TAG]) == (1, [(64, 5)])


def test_small_return_is_printed_with_significant_digits(capsys):
    run = train(dqn, "--eval-episodes 3", "known_answer_envs:BasisPoints-v0")
    printed = float(re.search(r"evaluation return (\S+)", capsys.readouterr().out)[1])
    assert 0 < printed <= 0.02
    assert printed == pytest.approx(read_scalars(run)[RETURN_TAG][-1][1], rel=5e-4)


def test_best_agent_survives_worse_evaluations_and_resuming(monkeypatch):
    flags = "--run-dir run --eval-every 16 --start-e 1 --end-e 1 --total-timesteps"
    monkeypatch.setattr(toy_envs, "on_step", lambda step: 100.0 if step == 4 else 1.0)  # in the second evaluation
    train(dqn, f"{flags} 64", terminates=False)
    expected = read_checkpoint(train(dqn, f"{flags} 32 --run-dir short", terminates=False))["agent"]
    monkeypatch.setattr(toy_envs, "on_step", lambda step: 1.0)
    train(dqn, f"{flags} 96", terminates=False)
    best = read_agent_file("run", "best.pt")
    assert [value for _, value in read_scalars("run")[RETURN_TAG]] == [3, 102, 3, 3, 3, 3]
    assert (best["step"], best["mean_return"]) == (32, 102)
    torch.testing.assert_close(best["agent"], expected)
    assert "buffer" not in best


def test_latest_of_equal_evaluations_is_best():
    assert read_agent_file(train(dqn, "--eval-every 16", "Habit"), "best.pt")["step"] == 64


def test_best_agent_is_chosen_by_true_return(monkeypatch):
    """The third evaluation gets the highest noisy return, and the second the highest true one."""
    flags = "--run-dir run --eval-every 16 --env-wrappers toy_envs:RewardSpike --total-timesteps"
    env_kwargs = {"env_id": "toy_envs:Clock-v0", "actions": "discrete", "terminates": False, "noise_scale": 0}
    monkeypatch.setattr(toy_envs, "on_step", lambda step: 5.0 if step == 4 else 1.0)
    train(dqn, f"{flags} 64", "ggd_td.tasks:NoisyRewards-v0", **env_kwargs)
    monkeypatch.setattr(toy_envs, "on_step", lambda step: 1.0)
    train(dqn, f"{flags} 112", "ggd_td.tasks:NoisyRewards-v0", **env_kwargs)
    best = read_agent_file("run", "best.pt")
    assert [value for _, value in read_scalars("run")[RETURN_TAG]] == [3, 7, 103, 3, 3, 3, 103]
    assert (best["step"], best["true_return"], best["mean_return"]) == (32, 7, 7)
