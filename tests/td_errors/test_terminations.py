"""The check of a checkpoint critic at terminations, on critics with constant outputs."""

import shutil
import sys

import pytest
import torch
from helpers import parametrize_scripts, read_checkpoint, read_contents, train

import dqn_ggd_biev
import ppo_ggd_biev
import sac_continuous
from ggd_td.errors import InputError
from ggd_td.storage.run_directory import SavedRun
from ggd_td.td_errors import terminations


@parametrize_scripts(["sac_ggd_biev", "dqn_ggd_biev"])
@pytest.mark.parametrize(("reduction", "share_of_weight"), [("paper", 0.25 / 1e4), ("stable", 1)])
def test_statistics_of_constant_critic(script, reduction, share_of_weight):
    """Every reward is 1, and one step in five terminates. The members predict 10, 20, ... 50 everywhere.

    The paper's weights are 1 to 4, at 1e4 times the variance. Under the cap, a termination's variance is zero.
    """
    run = train(
        script, f"--gamma 0.99 --total-timesteps 100 --batch-size 256 --min-effective-batch 16 --reduction {reduction}"
    )
    checkpoint = read_checkpoint(run)
    del checkpoint["probes"]
    for critic in ("critic", "target_critic"):
        *_, last_weight, last_bias = (x for name, x in checkpoint["agent"].items() if name.startswith(critic))
        last_weight.zero_()
        for member, bias in enumerate(last_bias):
            bias.fill_((10 + 10 * (member % 5)) / 4)
    checkpoint["agent"]["reward_normalizer.mean"].fill_(4)  # the reward scale
    torch.save(checkpoint, run / "checkpoint.pt")
    contents_before = read_contents(run)
    assert terminations.measure_terminations(SavedRun.read(run), batch_count=40) == {
        "source": str(run),
        "step": 100,
        "share_of_samples": pytest.approx(0.2, abs=0.015),
        "share_of_weight": pytest.approx(share_of_weight, rel=0.2),
        "median_error": 29,
        "median_q": 30,
        "largest_error": 49,
    }
    assert read_contents(run) == contents_before


def test_inapplicable_statistics_are_none():
    statistics = terminations.measure_terminations(SavedRun.read(train(sac_continuous, terminates=False)), 2)
    assert [statistics[name] for name in ("share_of_samples", "median_error", "share_of_weight")] == [0, None, None]


def test_run_without_replay_buffer_is_rejected():
    with pytest.raises(InputError, match="has no replay buffer"):
        terminations.measure_terminations(SavedRun.read(train(ppo_ggd_biev)))


def run_command(monkeypatch, *argv):
    monkeypatch.setattr(sys, "argv", ["terminations", *map(str, argv)])
    terminations.main()


def test_agent_comes_from_checkpoint_and_its_step_is_printed(monkeypatch, capsys):
    run = train(dqn_ggd_biev)
    shutil.copy(train(dqn_ggd_biev, "--total-timesteps 80") / "checkpoint.pt", run / "agent.pt")
    run_command(monkeypatch, run, "--batches", 2)
    assert f"{run}, at step 64\n" in capsys.readouterr().out

    (run / "checkpoint.pt").unlink()
    with pytest.raises(SystemExit, match=r"has no checkpoint\.pt.*without ggd_td"):
        run_command(monkeypatch, run)


def test_values_are_printed_with_four_significant_digits():
    statistics = dict.fromkeys(terminations.LABELS) | {"source": "run", "step": 5000, "median_q": 0.0212345}
    assert terminations.format_terminations(statistics) == "run, at step 5,000\n  median Q: 0.02123"


@pytest.mark.parametrize(("count", "cause"), [("0", "from 1"), ("1e12", "from 1"), ("2.5", "an integer")])
def test_invalid_batch_count_is_rejected(count, cause, monkeypatch):
    with pytest.raises(SystemExit, match=f"--batches must be {cause}"):
        run_command(monkeypatch, "nowhere", "--batches", count)
