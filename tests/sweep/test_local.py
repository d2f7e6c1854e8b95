import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, import_edited_copy, posix_only, read_checkpoint, read_contents, read_weights, wait_until
from study_helpers import plan_runs, read_curves, write_study

import ppo_ggd_biev
from ggd_td.errors import InputError
from ggd_td.report.curves import RETURN
from ggd_td.sweep.command import Args, run_sweep
from ggd_td.sweep.local import request_stop

SPECIAL_NAME = "=../λ 1; $(touch hacked) 50%"


def is_training(run):
    assert not run.failure_file.exists(), run.log_file.read_text()  # or the wait would never end
    return any(run.directory.glob("td_errors/*.npz"))


def test_failed_run_stops_no_other_and_second_sweep_skips_finished_runs(capsys):
    variants = f"""broken = "--env-kwargs '{{\\"nan_observation_at\\": 5}}'"\n"{SPECIAL_NAME}" = "--reg-lambda 0.5"\n"""
    file = write_study(('baseline = "--critic-loss mse --regularizer none"', variants))
    with pytest.raises(InputError, match="1 of 2 runs failed"):
        run_sweep(Args(file, workers=1))
    assert "failed: error: non-finite observation" in capsys.readouterr().err
    assert [(c.variant, c.status) for c in read_curves(["runs"], RETURN)] == [
        ("broken", "failed"),
        (SPECIAL_NAME, "finished"),
    ]
    good = plan_runs(file)[1]
    assert good.directory.resolve().parent == Path("runs/study").resolve()
    assert {path.name for path in Path().iterdir()} == {"runs", "study.toml"}
    manual_run = ppo_ggd_biev.train(ppo_ggd_biev.parse_args(good.argv))
    assert torch.equal(read_weights(good.directory), read_weights(manual_run))

    before = read_contents("runs/study/logs")
    run_sweep(
        Args(
            write_study(("baseline", f'"{SPECIAL_NAME}"'), ("--critic-loss mse --regularizer none", "--reg-lambda 0.5"))
        )
    )
    assert "0 to do" in capsys.readouterr().out
    assert read_contents("runs/study/logs") == before
    with pytest.raises(InputError, match="made with other flags"):
        run_sweep(Args(write_study(("baseline", f'"{SPECIAL_NAME}"'))))


@posix_only
def test_sigint_saves_runs_and_they_resume():
    long_run = ("--total-timesteps 64", "--total-timesteps 1e9")
    file = write_study(("[1]", "[1, 2, 3]"), long_run)
    runs = plan_runs(file)
    process = subprocess.Popen([sys.executable, ROOT / "benchmarks/sweep.py", file, "--workers", "2"], process_group=0)
    try:
        wait_until(lambda: all(map(is_training, runs[:2])), process)
    finally:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.wait() == 130
    assert [run.read_status() for run in runs] == ["unfinished", "unfinished", "missing"]
    steps = [read_checkpoint(run.directory)["step"] for run in runs[:2]]
    assert min(steps) > 0

    run_sweep(Args(write_study(("--total-timesteps 64", f"--total-timesteps {steps[0] + 16}"))))
    assert f"at step {steps[0]:,} of" in runs[0].log_file.read_text()
    assert read_checkpoint(runs[0].directory)["step"] == steps[0] + 16
    assert (
        plan_runs(write_study(("--total-timesteps 64", "--total-timesteps 8")))[0].read_status()
        == "made with other flags"
    )


@posix_only
def test_stopped_sweep_reports_failed_save():
    import_edited_copy("ppo_copy", source="ppo_ggd_biev")
    second_task = "[[tasks]]", '[[tasks]]\nscript = "ppo_copy.py"\nenv_id = "toy_envs:Clock-v0"\n[[tasks]]'
    file = write_study(("--total-timesteps 64", "--total-timesteps 1e9"), second_task)
    argv, runs = [sys.executable, ROOT / "benchmarks/sweep.py", file, "--workers", "2"], plan_runs(file)
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        wait_until(lambda: all(map(is_training, runs)), process)
        (runs[0].directory / "checkpoint.pt").unlink(missing_ok=True)
        (runs[0].directory / "checkpoint.pt").mkdir()  # so that the save fails
    finally:
        process.terminate()
    output = process.communicate()[0]
    assert f"{runs[0].directory.name}: failed: error: cannot write" in output
    assert f"{runs[1].directory.name}: saved at step {read_checkpoint(runs[1].directory)['step']:,}" in output


def test_request_stop_sends_ctrl_break_on_windows(monkeypatch):
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", 1, raising=False)
    request_stop(process := mock.Mock())
    assert process.mock_calls == [mock.call.send_signal(1)]
