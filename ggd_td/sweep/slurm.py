"""Submits a study's runs as a Slurm job array whose jobs save and requeue themselves."""

import getpass
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import submitit

from ggd_td.errors import InputError, require
from ggd_td.plans import PlannedRun
from ggd_td.sweep.process import record_failure, start_process

WARNING_SECONDS = 90  # before the time limit. Slurm may send the warning up to a minute sooner


class Job:
    """What a node runs. submitit calls `checkpoint` when Slurm warns of the time limit, and then requeues the job."""

    def __init__(self, run: PlannedRun) -> None:
        self.run = run
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        # Slurm may signal every process of the job, and the warning would kill the script.
        process = start_process(self.run, preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        self.process = process
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # wait() would hold a lock that `checkpoint` needs
        exit_status = process.wait()
        while exit_status in (128 + signal.SIGTERM, -signal.SIGTERM):
            signal.pause()  # pre-empted or cancelled. An exit would mark the job as complete
        if exit_status:
            raise RuntimeError(record_failure(self.run, exit_status))

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        if self.process:
            self.process.terminate()
            self.process.wait()
        return submitit.helpers.DelayedSubmission(Job(self.run))


def submit_runs(runs: list[PlannedRun], output_directory: Path, settings: dict[str, Any]) -> str:
    """Returns the array's job id."""
    minutes = settings.get("minutes", 240)
    name = f"ggd-td-{zlib.crc32(bytes(output_directory.resolve())):08x}"
    require(minutes >= 5, "minutes in [slurm] must be 5 or more, or a job may be stopped before it has trained")
    try:
        executor = submitit.SlurmExecutor(output_directory / "slurm", max_num_timeout=sys.maxsize)
        query = ["squeue", "--noheader", f"--user={getpass.getuser()}", f"--name={name}"]
        queued = subprocess.run(query, stdout=subprocess.PIPE, check=True).stdout
        require(not queued.strip(), f"this study still has jobs in the queue. Wait, or scancel --name {name}")
        executor.update_parameters(
            job_name=name,
            partition=settings.get("partition"),
            account=settings.get("account"),
            mem=settings.get("memory", "4G"),
            time=minutes,
            cpus_per_task=1,
            gpus_per_node=settings.get("gpus") or None,
            setup=settings.get("setup"),
            signal_delay_s=WARNING_SECONDS,
            additional_parameters={"requeue": True},
        )
        return executor.submit_array([Job(run) for run in runs])[0].job_id.partition("_")[0]
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise InputError(f"cannot submit to Slurm: {error}") from error
