"""Starts the process of a planned run, and records its failure."""

import os
import subprocess
import sys
from typing import Any

from ggd_td.plans import PlannedRun

SINGLE_THREAD = {f"{name}_THREADS": "1" for name in ("OMP_NUM", "MKL_NUM", "OPENBLAS_NUM", "TORCHINDUCTOR_COMPILE")}


def build_command(run: PlannedRun) -> list[str]:
    return [sys.executable, run.script, *run.argv, f"--run-dir={run.directory}"]


def start_process(run: PlannedRun, **popen_options: Any) -> subprocess.Popen[bytes]:
    run.log_file.parent.mkdir(exist_ok=True)
    run.failure_file.unlink(missing_ok=True)
    if sys.platform == "win32":
        popen_options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP  # so that it can be sent Ctrl-Break
    environ = os.environ | SINGLE_THREAD | {"PYTHONUTF8": "1"}
    with run.log_file.open("ab") as log:
        popen_options |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return subprocess.Popen(build_command(run), env=environ, **popen_options)


def record_failure(run: PlannedRun, exit_status: int) -> str:
    """Writes the reason to run.failure_file, and returns it."""
    last_line = run.log_file.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
    reason = f"killed by signal {-exit_status}" if exit_status < 0 else last_line
    run.failure_file.write_text(reason, encoding="utf-8")
    return reason
