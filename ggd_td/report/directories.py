"""Reads curves from run directories, and from the plans of studies."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ggd_td.errors import InputError, require
from ggd_td.plans import PLAN_FILE, PlannedRun, read_plan
from ggd_td.report.curves import ADDED_FLAGS, DEFAULT_METRIC, RETURN, TRUE_RETURN, Curve
from ggd_td.storage.checkpoints import read_progress
from ggd_td.storage.run_directory import SavedRun, find_run_directories, is_run_directory
from ggd_td.variants import get_comparable_flags, get_provenance, get_variant


def read_directories(roots: Sequence[Path], metric: str) -> tuple[list[Curve], list[str]]:
    """The runs in or below `roots`, and an error for each unreadable one. A plan adds runs that never started."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resumed run
    curves: dict[Path, Curve] = {}
    errors: list[str] = []
    for root in roots:
        root_curves, root_errors = find_runs(root)
        require(root_curves or root_errors, f"{root} holds no runs")
        curves |= {directory: curve for directory, curve in root_curves.items() if directory not in curves}
        errors += root_errors
    tags = set()
    for directory in filter(Path.is_dir, curves):
        events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
        tags.update(events.Tags()["scalars"])
        curves[directory] = add_points(curves[directory], events, metric)
    is_known_metric = metric in (*tags, DEFAULT_METRIC, RETURN) or not tags
    require(is_known_metric, f"no run logs {metric}. Tags: {', '.join(sorted(tags))}")
    return [dataclasses.replace(curve, origin=path) for path, curve in curves.items()], list(dict.fromkeys(errors))


def add_points(curve: Curve, events: EventAccumulator, metric: str) -> Curve:
    tags, tag = events.Tags()["scalars"], metric
    if metric == DEFAULT_METRIC:
        tag = TRUE_RETURN if TRUE_RETURN in tags else RETURN
    if tag not in tags:
        return curve
    # TensorBoard reads a damaged file up to the damage, and raises no error.
    last_step = max((events.Scalars(name)[-1].step for name in tags if events.Scalars(name)), default=0)
    is_truncated = curve.status == "finished" and last_step < curve.flags["total_timesteps"]
    status = "damaged" if is_truncated else curve.status
    points = [(event.step, event.value) for event in events.Scalars(tag)]
    return dataclasses.replace(curve, status=status, points=points, tag=tag if points else "")


def find_runs(root: Path) -> tuple[dict[Path, Curve], list[str]]:
    """Curves without points, by run directory, and an error for each unreadable file."""
    curves, errors = {}, []
    for plan_file in sorted(root.rglob(PLAN_FILE)):
        try:
            for run in read_plan(plan_file.parent):
                curves[run.directory] = describe_planned_run(run)
        except InputError as error:
            errors.append(str(error))
    for directory in find_run_directories(root):
        try:
            if directory not in curves:
                curves[directory] = describe_unplanned_run(SavedRun.read(directory))
        except (InputError, OSError) as error:
            errors.append(str(error))
    return curves, errors


def describe_planned_run(run: PlannedRun) -> Curve:
    status, saved = run.read_status(), run.read_saved_run()
    flags = run.defaults | saved.flags if saved and status == "finished" else run.flags
    comparable = get_comparable_flags(flags)
    if saved:
        comparable |= get_provenance(saved)
    if run.added_flags:
        comparable[ADDED_FLAGS] = run.added_flags
    return Curve(run.script_name, flags["env_id"], run.variant, flags["seed"], comparable, status, [], run.task_name)


def describe_unplanned_run(run: SavedRun) -> Curve:
    try:
        # A standalone script saves nothing before its first evaluation.
        status = "finished" if is_run_directory(run.path) and read_progress(run).is_finished else "unfinished"
    except InputError:
        status = "damaged"
    variant, flags = get_variant(run)
    return Curve(run.script, run.flags["env_id"], variant, run.flags["seed"], flags, status)
