"""What a run has saved after an exception, a kill or a callback's request to stop."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import toy_envs
from helpers import (
    ONE_PER_ALGORITHM,
    ROOT,
    build_args,
    build_argv,
    build_command,
    call_at_step,
    parametrize_scripts,
    posix_only,
    read_agent_file,
    read_checkpoint,
    read_scalars,
    read_weights,
    train,
)

import dqn_ggd_biev as dqn
import ggd_td
from ggd_td.storage.checkpoints import read_progress
from ggd_td.storage.run_directory import SavedRun

RETURN_TAG = "eval/episodic_return"


def test_closed_pipe_saves_run_and_any_console_prints_its_name(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = build_command(dqn, "--run-dir λ --total-timesteps 1e7 --eval-every 50 --no-compile")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert any(line.startswith(rb"\u03bb: at step 0") for line in process.stdout)
        assert any(line.startswith(b"step 50") for line in process.stdout)
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert read_checkpoint("λ")["step"] == read_scalars("λ")[RETURN_TAG][-1][0] > 0


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, LookupError])
def test_exception_in_env_saves_run(error_type, monkeypatch):
    call_at_step(monkeypatch, 61, mock.Mock(side_effect=error_type))
    with pytest.raises(error_type):
        train(dqn, "--run-dir run")
    assert read_checkpoint("run")["step"] == read_agent_file("run")["step"] == 60
    assert read_checkpoint("run")["optimizers"]["critic"]["state"]


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_run_that_failed_in_last_evaluation_evaluates_on_resuming(script, monkeypatch):
    call_at_step(monkeypatch, 70, mock.Mock(side_effect=LookupError))  # only evaluation reaches that step
    with pytest.raises(LookupError):
        train(script, "--run-dir run --eval-episodes 30 --eval-envs 1")
    weights = read_weights("run")
    assert read_progress(SavedRun.read(Path("run"))) == (64, False)
    assert read_scalars(train(script, "--run-dir run"))[RETURN_TAG] == [(64, 3)]
    assert read_progress(SavedRun.read(Path("run"))) == (64, True)
    assert torch.equal(read_weights("run"), weights)


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_callback_stops_run_in_another_thread(script):
    evaluations, handler = [], signal.getsignal(signal.SIGINT)

    def on_evaluation(step, mean_return):
        evaluations.append((step, mean_return))
        return step >= 32

    with ThreadPoolExecutor() as pool:
        run = pool.submit(script.train, build_args(script, "--eval-every 16"), on_evaluation).result()
    assert evaluations == read_scalars(run)[RETURN_TAG] == [(16, 3), (32, 2)]
    assert read_checkpoint(run)["step"] == 32
    assert signal.getsignal(signal.SIGINT) == handler


@posix_only
def test_killed_run_keeps_agent_of_last_evaluation():
    flags = "--eval-every 16 --start-e 1 --end-e 1"  # a constant epsilon, so that the total changes nothing
    program = """
import signal, dqn_ggd_biev, toy_envs
toy_envs.on_step = lambda step: step == 60 and signal.raise_signal(signal.SIGKILL)
dqn_ggd_biev.main()"""
    command = [sys.executable, "-c", program, *build_argv(dqn, f"{flags} --run-dir run")]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    agent, expected = ggd_td.load("run"), ggd_td.load(train(dqn, f"{flags} --total-timesteps 48"))
    assert (read_checkpoint("run")["step"], agent.step) == (0, 48)
    torch.testing.assert_close(agent.module.state_dict(), expected.module.state_dict())
    assert agent.uncertainty([1.0]).aleatoric == pytest.approx(expected.uncertainty([1.0]).aleatoric)


@posix_only
def test_kill_during_save_keeps_previous_checkpoint():
    flags = "--run-dir run --total-timesteps 96 --eval-every 16 --checkpoint-minutes 0"
    program = """
import signal, torch, dqn_ggd_biev
save = torch.save
def kill_during_save(state, file):
    if state["step"] == 64 and "optimizers" in state:
        file.write(b"half a checkpoint")
        file.flush()
        signal.raise_signal(signal.SIGKILL)
    save(state, file)
torch.save = kill_during_save
dqn_ggd_biev.main()"""
    Path("toy_envs.py").write_bytes(Path(toy_envs.__file__).read_bytes())  # a user's module, in the working directory
    command = [sys.executable, "-P", "-c", program, *build_argv(dqn, flags)]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == -signal.SIGKILL
    assert read_checkpoint("run")["step"] == 63
    assert Path("run/td_errors/64.npz").exists()

    run = train(dqn, f"{flags} --eval-every 1000 --checkpoint-minutes 10")
    assert [step for step, _ in read_scalars(run)[RETURN_TAG]] == [16, 32, 48, 96]
    assert sorted(file.name for file in run.glob("td_errors/*")) == ["16.npz", "32.npz", "48.npz", "96.npz"]


@posix_only
def test_failed_write_keeps_previous_checkpoint(monkeypatch):
    import resource

    flags, limits = "--run-dir run --hidden-size 128 --total-timesteps", resource.getrlimit(resource.RLIMIT_FSIZE)
    weights = read_weights(train(dqn, f"{flags} 64"))
    call_at_step(monkeypatch, 5, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])))
    try:
        with pytest.raises(OSError, match=r"cannot write .*checkpoint.pt.*File too large"):
            train(dqn, f"{flags} 80")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(read_weights("run"), weights)
    assert not list(Path("run").glob("*.tmp"))
    call_at_step(monkeypatch, None, None)
    assert read_checkpoint(train(dqn, f"{flags} 80"))["step"] == 80


@parametrize_scripts(ONE_PER_ALGORITHM)
@pytest.mark.parametrize("name", ["reward", "observation"])
def test_non_finite_env_output_saves_and_stops(script, name):
    with pytest.raises(FloatingPointError, match=f"non-finite {name} from the environment by step 61"):
        train(script, "--run-dir run --num-envs 1", **{f"nan_{name}_at": 61})
    checkpoint = read_checkpoint("run")
    assert checkpoint["step"] == 60
    assert all(optimizer["state"] for optimizer in checkpoint["optimizers"].values())
    assert all(tensor.isfinite().all() for tensor in checkpoint["agent"].values())
    assert read_checkpoint(train(script, "--run-dir run --num-envs 1", **{f"nan_{name}_at": 61}))["step"] == 64


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_non_finite_loss_stops_without_saving(script, monkeypatch):
    monkeypatch.setattr(toy_envs, "on_step", lambda step: step > 24 and 3e38)
    with pytest.raises(FloatingPointError, match=r"non-finite loss.* by step \d+\. The last checkpoint is unchanged"):
        train(script, "--run-dir run --checkpoint-minutes 0 --no-norm-reward")
    assert 0 < read_checkpoint("run")["step"] < 64
    assert read_weights("run").isfinite().all()
