"""--track, against a mock of wandb, so that no test can reach the service."""

import signal
import sys
from pathlib import Path
from unittest import mock

import filelock
import pytest
from helpers import call_at_step, run_main, train

import dqn_ggd_biev as dqn


@pytest.fixture(autouse=True)
def wandb(monkeypatch):
    module = mock.Mock(Error=type("Error", (Exception,), {}))
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def get_exit_codes(wandb):
    return [call.kwargs["exit_code"] for call in wandb.init.return_value.finish.call_args_list]


def test_resumed_run_keeps_its_id(wandb):
    for flags in ("--run-dir a", "--run-dir a --total-timesteps 80", "--run-dir b"):
        train(dqn, f"--track {flags}")
    first_id, resumed_id, other_id = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first_id == resumed_id != other_id
    assert get_exit_codes(wandb) == [0, 0, 0]


def test_only_error_marks_run_as_failed(wandb, monkeypatch):
    call_at_step(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGTERM))
    assert run_main(dqn, "--track") == 128 + signal.SIGTERM
    for error_type in (KeyboardInterrupt, ZeroDivisionError):
        call_at_step(monkeypatch, 20, mock.Mock(side_effect=error_type))
        with pytest.raises(error_type):
            train(dqn, "--track")
    assert get_exit_codes(wandb) == [0, 0, 1]


def test_locked_run_is_not_tracked(wandb):
    train(dqn, "--run-dir run")
    with filelock.FileLock("run/run.lock"):
        assert "another process" in run_main(dqn, "--run-dir run --total-timesteps 128 --track")
    wandb.init.assert_not_called()


def test_tracking_failure_leaves_no_directory(wandb):
    wandb.init.side_effect = wandb.Error("No API key configured")
    assert "No API key" in run_main(dqn, "--track")
    assert not Path("runs").exists()
