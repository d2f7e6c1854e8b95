"""Expands the command's input paths into snapshots, and labels each with its variant."""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ggd_td.errors import InputError, require
from ggd_td.storage.migrations import has_normalized_errors
from ggd_td.storage.run_directory import SavedRun, find_run_directories, is_run_directory
from ggd_td.storage.snapshots import find_snapshots
from ggd_td.td_errors.snapshots import Snapshot
from ggd_td.variants import build_labels, get_variant


def find_runs(paths: Sequence[Path]) -> list[SavedRun]:
    """The runs in or below the directories in `paths`. A damaged run that was not named itself is skipped."""
    runs = {}
    for path in paths:
        require(path.exists(), f"{path} does not exist")
        if not path.is_dir():
            continue
        directories = find_run_directories(path)
        require(directories, f"{path} holds no run")
        for directory in directories:
            try:
                runs[directory.resolve()] = SavedRun.read(directory)
            except InputError as error:
                require(directory != path, str(error))
                print(f"Skipped: {error}", file=sys.stderr)
    return list(runs.values())


def list_run_snapshots(runs: Sequence[SavedRun]) -> list[Snapshot]:
    """Each run's snapshots, sorted by step."""
    variants = []
    for run in runs:
        name, flags = get_variant(run)
        variants.append((f"{name} on {run.flags['env_id']}", flags | {"script": run.script}))
    snapshots = []
    for run, variant in zip(runs, variants, strict=True):
        same_name_variants = [other for other in variants if other[0] == variant[0]]
        label = build_labels(same_name_variants)[same_name_variants.index(variant)]
        for file in find_snapshots(run.path).values():
            snapshots.append(apply_run_flags(run, Snapshot(file, run.path, label)))
    return snapshots


def list_file_snapshots(
    paths: Sequence[Path], key: str | None = None, member_axis: str | None = None, exact_nll: bool = False
) -> list[Snapshot]:
    """The files in `paths`. Names that differ only in their numbers form one series, sorted by those numbers."""
    series = defaultdict(list)
    for path in {path.resolve(): path for path in paths}.values():
        if not path.is_dir():
            series[path.with_name(re.sub(r"\d+", "*", path.name))].append(path)
    snapshots = []
    for pattern, files in series.items():
        files.sort(key=lambda file: [int(number) for number in re.findall(r"\d+", file.name)])
        label = str(pattern if len(files) > 1 else files[0])
        for file in files:
            snapshot = Snapshot(file, file, label, key, member_axis, exact_nll)
            directory = file.resolve().parent
            if directory.name == "td_errors" and is_run_directory(directory.parent):
                snapshot = apply_run_flags(SavedRun.read(directory.parent), snapshot)
            snapshots.append(snapshot)
    return snapshots


def apply_run_flags(run: SavedRun, snapshot: Snapshot) -> Snapshot:
    """Normalized errors form a separate variant: their reward scale was not saved, so they cannot be converted."""
    snapshot = replace(snapshot, exact_nll=bool(run.flags.get("exact_nll")))
    with suppress(InputError):  # Snapshot.read reports a damaged file
        if has_normalized_errors(run.flags, snapshot.file):
            return replace(snapshot, normalized=True, variant=f"{snapshot.variant} (normalized rewards)")
    return snapshot
