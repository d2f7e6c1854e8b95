"""The snapshots of TD errors, td_errors/<step>.npz. arrays.py reads their contents."""

from pathlib import Path
from typing import Any

import numpy as np

from ggd_td.storage import FORMAT
from ggd_td.storage.atomic import open_atomic


def find_snapshots(run_dir: Path) -> dict[int, Path]:
    """The files by step, in order."""
    files = run_dir.glob("td_errors/*.npz")
    return dict(sorted((int(file.stem), file) for file in files if file.stem.isdecimal()))


def write_snapshot(run_dir: Path, step: int, samples: dict[str, Any]) -> None:
    with open_atomic(run_dir / f"td_errors/{step}.npz") as file:
        np.savez(file, format=FORMAT, **samples)


def delete_snapshots_after(run_dir: Path, step: int) -> None:
    for snapshot_step, file in find_snapshots(run_dir).items():
        if snapshot_step > step:
            file.unlink()
