import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, posix_only, read_checkpoint, wait_until
from study_helpers import plan_runs, write_study

from ggd_td.errors import InputError
from ggd_td.sweep.command import Args, run_sweep


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """Slurm's commands, as scripts that record their arguments. squeue prints the file `queue`."""
    for name, output in {
        "sbatch": "echo Submitted batch job 7",
        "squeue": "cat queue",
        "srun": "",
        "scontrol": "",
    }.items():
        Path(name).write_text(f'#!/bin/sh\necho "$@" >> {name}.calls\n{output}\n')
        Path(name).chmod(0o755)
    Path("queue").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@posix_only
def test_job_array_has_study_settings(fake_slurm):
    settings = "[slurm]\npartition = 'long'\naccount = 'lab'\nmemory = '3G'\nminutes = 90\nsetup = ['module load gcc']"
    file = write_study(("[1]", "[1, 2, 3]"), ("[variants]", f"{settings}\n[variants]"))
    run_sweep(Args(file, slurm=True))
    [script] = Path("runs/study/slurm").glob("7*.sh")
    options = ("partition=long", "account=lab", "mem=3G", "time=90", "array=0-2%3", "requeue")
    assert {"module load gcc", *(f"#SBATCH --{x}" for x in options)} <= set(script.read_text().splitlines())
    Path("queue").write_text("7_0 running")
    with pytest.raises(InputError, match="still has jobs in the queue"):
        run_sweep(Args(file, slurm=True))


@posix_only
def test_job_saves_requeues_and_resumes_at_time_limit(fake_slurm):
    file = write_study(
        ("--total-timesteps 64", "--total-timesteps 1e9"), ("[variants]", "[slurm]\nminutes = 5\n[variants]")
    )
    run_sweep(Args(file, slurm=True))
    [run], step = plan_runs(file), 0
    environ = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    environ |= {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}
    for _ in range(2):
        command = [sys.executable, "-m", "submitit.core._submit", "runs/study/slurm"]
        job = subprocess.Popen(command, env=environ, process_group=0)
        try:
            wait_until(lambda s=step: any(int(x.stem) > s for x in run.directory.glob("td_errors/*.npz")), job)
        finally:
            os.killpg(job.pid, signal.SIGUSR2)
        job.wait()
        assert f"at step {step:,} of" in run.log_file.read_text()
        step, previous = read_checkpoint(run.directory)["step"], step
        assert step > previous
    assert Path("scontrol.calls").read_text() == "requeue 7\n" * 2
    assert run.read_status() == "unfinished"
