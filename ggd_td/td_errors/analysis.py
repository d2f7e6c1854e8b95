"""Fits distributions to TD errors, measures the calibration of the uncertainty head, and plots both.

python td_error_analysis.py runs/Hopper-v4__* --out analysis
python td_error_analysis.py errors.npy --out analysis
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tqdm import tqdm

from ggd_td.errors import InputError, exit_on_input_error, is_input_error, require
from ggd_td.storage.atomic import open_atomic
from ggd_td.storage.run_directory import SavedRun
from ggd_td.td_errors.figures import Results, plot_results
from ggd_td.td_errors.fits import FitError, compute_calibration, summarize_errors
from ggd_td.td_errors.inputs import find_runs, list_file_snapshots, list_run_snapshots
from ggd_td.td_errors.snapshots import Snapshot
from ggd_td.td_errors.table import format_table
from ggd_td.td_errors.terminations import format_terminations, has_replay_buffer, measure_terminations


@dataclass
class Args:
    inputs: tyro.conf.Positional[list[Path]]
    """run directories, directories that contain them, and .npy, .npz or .pt files of errors"""
    out: Path = Path("analysis")
    """output directory for the results and the figures"""
    key: str | None = None
    """the array of a file that holds the errors (default: td_error, or its only array)"""
    member_axis: str | None = None
    """the axes of a file's array that index ensemble members, which share their samples: 0, or 0,1, or none"""
    exact_nll: bool = False
    """a file's beta was trained with the exact GGD likelihood, not the paper's form (a run's own flag is used)"""
    script: Path | None = None
    """the runs' script, for the check at terminations (default: the file of its name here, or else the built-in one)"""


def check_terminations(runs: list[SavedRun], script_file: Path | None) -> list[dict[str, Any]]:
    """The fits need no script, environment or replay buffer, so a run that lacks one only gets a notice."""
    checks = []
    for run in filter(has_replay_buffer, runs):
        try:
            checks.append(measure_terminations(run, script_file=script_file))
            print(format_terminations(checks[-1]), flush=True)
        except Exception as error:
            if not is_input_error(error):
                raise
            print(f"Skipped the check at terminations: {error}", file=sys.stderr)
    return checks


def analyze_snapshots(snapshots: list[Snapshot]) -> Results:
    """Skips a run's snapshot that cannot be fitted, such as a small first one. Raises for a file that was named."""
    results = []
    for snapshot in tqdm(snapshots, unit="snapshot", disable=None):
        try:
            results.append((snapshot, analyze_snapshot(snapshot)))
        except InputError as error:
            message = f"{snapshot.file}: {error}" if isinstance(error, FitError) else str(error)
            require(snapshot.is_from_run, message)
            tqdm.write(f"Skipped: {message}", file=sys.stderr)
    return results


def analyze_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    """One object of fits.json."""
    errors, heads = snapshot.read(verbose=True)
    return {
        "source": str(snapshot.source),
        "step": snapshot.step,
        "variant": snapshot.variant,
        "normalized": snapshot.normalized,
        "members": errors.shape[0],
        "samples": errors.shape[1],
        **summarize_errors(errors),
        "heads": {name: summarize_head(name, head) for name, head in heads.items()},
        "calibration": compute_calibration(errors, heads, snapshot.exact_nll),
    }


def summarize_head(name: str, head: np.ndarray) -> dict[str, float]:
    if name == "loc":  # its mean may be zero, so it has no coefficient of variation
        return {"mean": head.mean(), "std": head.std()}
    return {"mean": head.mean(), "cv": head.std() / head.mean()}


def analyze_inputs(args: Args) -> list[dict[str, Any]]:
    """Writes fits.json, terminations.json and the figures. Returns the contents of fits.json."""
    require(args.inputs, "name at least one run directory or array file")
    paths = [path.expanduser() for path in args.inputs]
    output_directory = args.out.expanduser()
    runs = find_runs(paths)
    file_snapshots = list_file_snapshots(paths, args.key, args.member_axis, args.exact_nll)
    for snapshot in file_snapshots:
        snapshot.read()  # rejects an invalid file before the slow work
    snapshots = list_run_snapshots(runs) + file_snapshots
    for run in runs:
        if not any(snapshot.source == run.path for snapshot in snapshots):
            cause = "A run writes the first at its first update, and a script that runs without ggd_td writes none"
            message = f"{run.path} has no snapshots of TD errors. {cause}"
            require(snapshots, message)
            print(f"Skipped: {message}", file=sys.stderr)

    checks = check_terminations(runs, args.script)
    results = analyze_snapshots(snapshots)
    require(results, "no snapshot could be fitted")
    fits = [fit for _, fit in results]
    for name, contents in (("fits.json", fits), ("terminations.json", checks)):
        with open_atomic(output_directory / name) as file:
            file.write(json.dumps(contents, indent=2).encode())
    print(format_table(fits))
    plot_results(results, output_directory)
    print(f"Every snapshot's fits, and the figures, are in {output_directory}")
    return fits


def main() -> None:
    with exit_on_input_error():
        analyze_inputs(tyro.cli(Args, description=__doc__))
