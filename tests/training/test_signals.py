"""A termination signal saves the run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import (
    ONE_PER_ALGORITHM,
    build_argv,
    build_command,
    call_at_step,
    parametrize_scripts,
    posix_only,
    read_checkpoint,
    run_main,
    train,
    wait_until,
)

import dqn_ggd_biev as dqn
from ggd_td.training import signals

pytestmark = posix_only


def run_until_signal(script, flags, number, step, monkeypatch):
    signal.signal(number, signal.SIG_DFL)
    with monkeypatch.context() as patch:
        call_at_step(patch, step, lambda: signal.raise_signal(number))
        return run_main(script, flags)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_saves_and_sets_exit_status(name, monkeypatch):
    number = getattr(signal, name)
    assert run_until_signal(dqn, "--run-dir run", number, 40, monkeypatch) == 128 + number
    assert read_checkpoint("run")["step"] == 40
    assert Path("run/td_errors/40.npz").exists()


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_resumed_run_makes_same_number_of_updates(script, monkeypatch):
    flags = "--run-dir run --total-timesteps 160 --num-envs 1"
    run_until_signal(script, flags, signal.SIGTERM, 80, monkeypatch)
    assert read_checkpoint("run")["step"] == 80
    resumed, uninterrupted = (read_checkpoint(train(script, f"{flags} --run-dir {x}")) for x in ("run", "other"))
    assert resumed["step"] == 160
    for name, optimizer in uninterrupted["optimizers"].items():
        assert resumed["optimizers"][name]["state"][0]["step"] == optimizer["state"][0]["step"]


def test_printed_flag_resumes_run(monkeypatch, capsys):
    run_until_signal(dqn, "--exp-name mine", signal.SIGTERM, 10, monkeypatch)
    flag = capsys.readouterr().out.split("To resume, repeat the command with ")[1].strip()
    train(dqn, f"--exp-name mine {flag}")
    assert [read_checkpoint(run)["step"] for run in Path("runs").iterdir()] == [64]


def test_sighup_is_ignored_under_nohup(monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    call_at_step(monkeypatch, 10, lambda: signal.raise_signal(signal.SIGHUP))
    assert (run_main(dqn, "--run-dir run"), read_checkpoint("run")["step"]) == (0, 64)


def test_duplicate_sigint_counts_as_one():
    """The second arrives after the first has been handled, as when `uv run` forwards it."""
    program = """
import signal, dqn_ggd_biev, toy_envs
def send_twice(step):
    for _ in range(2 if step == 40 else 0):
        signal.raise_signal(signal.SIGINT)
toy_envs.on_step = send_twice
dqn_ggd_biev.main()"""
    result = subprocess.run([sys.executable, "-c", program, *build_argv(dqn, "--run-dir run")], timeout=300)
    assert (result.returncode, read_checkpoint("run")["step"]) == (128 + signal.SIGINT, 40)


def test_sigint_after_debounce_kills_hanging_run():
    with subprocess.Popen(build_command(dqn, "--run-dir run", "Habit", habit="hangs")) as process:
        try:
            wait_until(Path("hanging").exists, process)
            process.send_signal(signal.SIGINT)
            time.sleep(signals.DEBOUNCE_SECONDS)
            assert process.poll() is None
            for _ in range(60):  # a loaded machine may start the timer late
                process.send_signal(signal.SIGINT)
                time.sleep(0.5 if process.poll() is None else 0)
            assert process.poll() == -signal.SIGINT
        finally:
            process.kill()
    assert read_checkpoint("run")["step"] == 0


@pytest.mark.parametrize(
    ("start_method", "name"),
    [("fork", "SIGINT"), ("spawn", "SIGTERM"), ("forkserver", "SIGTERM"), ("forkserver", "SIGHUP")],
)
def test_signal_to_process_group_saves_async_run_without_traceback(start_method, name):
    program = f"import multiprocessing as m, dqn_ggd_biev; m.set_start_method({start_method!r}); dqn_ggd_biev.main()"
    argv = build_argv(dqn, "--run-dir run --async-envs --num-envs 2 --total-timesteps 1e7 --no-compile")
    number = getattr(signal, name)
    signal.signal(number, signal.SIG_DFL)  # the child would inherit SIG_IGN from nohup
    process = subprocess.Popen(
        [sys.executable, "-c", program, *argv], process_group=0, stderr=subprocess.PIPE, text=True
    )
    try:
        wait_until(lambda: any(Path().glob("run/td_errors/*.npz")), process)
    finally:
        os.killpg(process.pid, number)  # as a terminal or a scheduler does
    assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number
    assert read_checkpoint("run")["step"] >= 16
