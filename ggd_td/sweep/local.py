"""Executes a study's runs in a pool of local processes, and prints the outcome of each."""

import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

from ggd_td.errors import require
from ggd_td.plans import PlannedRun
from ggd_td.storage.checkpoints import read_progress
from ggd_td.storage.run_directory import SavedRun
from ggd_td.sweep.process import record_failure, start_process

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
POLL_SECONDS = 0.05


def run_locally(runs: list[PlannedRun], worker_count: int) -> None:
    """Raises InputError if a run failed. After a signal, exits with 128 plus its number once every run has exited."""
    pending = deque(runs)
    processes: list[tuple[PlannedRun, subprocess.Popen[bytes]]] = []
    outcomes: dict[Path, str] = {}
    with record_signals() as received_signals, tqdm(total=len(runs), unit="run", disable=None) as progress_bar:
        try:
            while not received_signals:
                exit_statuses = [process.poll() for _, process in processes]
                for (run, _), exit_status in zip(processes, exit_statuses, strict=True):
                    if exit_status is not None and run.directory not in outcomes:
                        outcomes[run.directory] = record_outcome(run, exit_status)  # now, for a concurrent report
                progress_bar.set_postfix(failed=sum(map(bool, exit_statuses)), refresh=False)
                progress_bar.update(len(outcomes) - progress_bar.n)
                if not pending and None not in exit_statuses:
                    break
                if pending and exit_statuses.count(None) < worker_count:
                    run = pending.popleft()
                    processes.append((run, start_process(run)))
                time.sleep(POLL_SECONDS)
        finally:
            for _, process in processes:
                request_stop(process)
            for run, process in processes:
                if run.directory not in outcomes:
                    outcomes[run.directory] = record_outcome(run, process.wait())

    failed = {directory for directory, outcome in outcomes.items() if outcome.startswith("failed")}
    for directory, outcome in outcomes.items():
        if directory in failed or received_signals:
            print(f"{directory.name}: {outcome}", file=sys.stderr if directory in failed else sys.stdout)
    if received_signals:
        print(f"Stopped. {len(failed)} runs failed, and {len(pending)} had not started. Repeat the command to resume")
        sys.exit(128 + received_signals[0])
    require(not failed, f"{len(failed)} of {len(runs)} runs failed")
    stopped = [f"{directory.name}: {outcome}" for directory, outcome in outcomes.items() if outcome != "finished"]
    require(not stopped, "\n".join(["some runs were stopped by a signal. Repeat the command to resume", *stopped]))


@contextmanager
def record_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            if not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                previous_handler = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, previous_handler)
        yield received


def request_stop(process: subprocess.Popen[bytes]) -> None:
    """A script saves on either signal. On Windows, terminate() would kill it without a save."""
    process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))


def record_outcome(run: PlannedRun, exit_status: int) -> str:
    if exit_status == 0:
        return "finished"
    if exit_status - 128 in STOP_SIGNALS and (run.directory / "checkpoint.pt").exists():
        return f"saved at step {read_progress(SavedRun.read(run.directory)).step:,}"
    if exit_status - 128 in STOP_SIGNALS or -exit_status in STOP_SIGNALS:  # during startup, or by a second Ctrl-C
        return "stopped without saving. Any earlier checkpoint is intact"
    return f"failed: {record_failure(run, exit_status)}\n    see {run.log_file}"
