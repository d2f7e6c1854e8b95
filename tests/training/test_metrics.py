"""TensorBoard's scalars, the snapshots of TD errors, and the notices at the start."""

import time

import numpy as np
import pytest
from helpers import ONE_PER_ALGORITHM, SCRIPTS, parametrize_scripts, read_scalars, train
from scipy import stats

import dqn_ggd_biev as dqn
import ppo_ggd_biev as ppo
import sac_ggd_biev as sac
from ggd_td.episodes import InfoAccumulator


def read_distinct_values(run, name):
    """Those of training, and those of evaluation."""
    scalars = read_scalars(run)
    return [{value for _, value in scalars[f"{group}/{name}"]} for group in ("charts", "eval")]


@parametrize_scripts(SCRIPTS)
def test_logged_returns_are_not_normalized(script):
    scalars = read_scalars(train(script, "--eval-episodes 2 --eval-envs 1"))
    assert {value for _, value in scalars["charts/episodic_return"]} == {2, 3}
    assert scalars["charts/episodic_length"] == scalars["charts/episodic_return"]
    assert scalars["eval/episodic_return"] == [(64, 2.5)]


def test_scalars_of_last_info_are_logged():
    run = train(dqn, "--num-envs 2 --eval-episodes 2", "Habit", habit="numbers")
    expected = {"is_success": 1, "success_once": 1, "time": 5, "episodic_return": 5}
    assert {tag for tag in read_scalars(run) if tag.startswith("eval/")} == {f"eval/{name}" for name in expected}
    for name, value in expected.items():
        assert read_distinct_values(run, name) == [{value}, {value}]


def test_transient_success_is_logged_as_success_once():
    run = train(dqn, "--eval-episodes 2", "known_answer_envs:TransientSuccess-v0")
    assert read_distinct_values(run, "success") == [{0}, {0}]
    assert read_distinct_values(run, "success_once") == [{1}, {1}]


@pytest.mark.parametrize("key", ["success", "is_success"])
@pytest.mark.parametrize("succeeded", [False, True])
def test_success_once_reads_both_keys(key, succeeded):
    accumulator = InfoAccumulator()
    for value in (False, succeeded, False):
        accumulator.add({key: value})
    assert accumulator.get_scalars() == {key: 0, "success_once": succeeded}


def test_unclipped_score_is_logged_as_raw_return(capsys):
    run = train(dqn, "", "known_answer_envs:RawScore-v0")
    assert read_distinct_values(run, "episodic_return") == [{20}, {20}]
    assert read_distinct_values(run, "raw_return") == [{1000}, {1000}]
    assert "evaluation return 20 +- 0, raw_return 1000" in capsys.readouterr().out


@parametrize_scripts(ONE_PER_ALGORITHM)
@pytest.mark.parametrize(
    ("flags", "heads"),
    [
        ("", {"alpha", "beta", "loc"}),
        ("--reduction paper", {"alpha", "beta"}),
        ("--alpha-head --no-loc-head", {"alpha", "beta"}),
        ("--critic-loss gaussian", {"variance"}),
        ("--critic-loss mae", set()),
    ],
)
def test_snapshot_matches_logged_diagnostics(script, flags, heads):
    run = train(script, flags)
    snapshot = dict(np.load(run / "td_errors/64.npz"))
    logged = {tag.removeprefix("uncertainty/"): points[-1][1] for tag, points in read_scalars(run).items()}
    assert set(snapshot) == {"format", "td_error", *heads}
    assert logged["td_error_kurtosis"] == pytest.approx(stats.kurtosis(snapshot["td_error"], None), abs=1e-4)
    assert 1 <= logged["effective_batch"] <= 16.001
    for head in heads:
        assert snapshot[head].shape == snapshot["td_error"].shape
        assert logged[f"{head}_cv"] == pytest.approx(abs(stats.variation(snapshot[head], None)), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("script", "expected"), [(sac, [56, 64]), (ppo, [16, 32, 64]), (dqn, [16, 32, 64])])
def test_snapshot_is_written_at_first_update_and_each_evaluation(script, expected):
    assert sorted(int(file.stem) for file in train(script, "--eval-every 32").glob("td_errors/*")) == expected


def test_snapshot_size_is_capped():
    assert np.load(train(sac, "--batch-size 1000") / "td_errors/64.npz")["td_error"].shape == (5, 8192)


def test_logs_stay_ordered_when_run_resumes_within_one_second():
    run = train(dqn, "--run-dir run --total-timesteps 32")
    time.sleep(1 - time.time() % 1)
    next(run.glob("events.*")).rename(run / f"events.out.tfevents.{int(time.time())}.~a-host-that-sorts-last")
    train(dqn, "--run-dir run")
    assert [step for step, _ in read_scalars(run)["eval/episodic_return"]] == [32, 64]


@pytest.mark.parametrize(
    ("script", "flags", "ratio"),
    [(sac, "--num-envs 8", 0.125), (ppo, "--update-epochs 4", 0.5), (dqn, "--num-envs 2", 0.125)],
)
def test_first_line_gives_updates_per_step(script, flags, ratio, capsys):
    train(script, flags)
    assert f", {ratio} updates per environment step" in capsys.readouterr().out


@pytest.mark.parametrize(("env", "expected"), [("Clock", True), ("CartPole-v1", False)])
def test_env_without_noise_gets_notice(env, expected, capsys):
    train(dqn, "", env)
    assert ("runs unchanged" in capsys.readouterr().out) == expected
