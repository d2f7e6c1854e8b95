"""Writes curves to a CSV file that is safe to share, and reads them back."""

import csv
import json
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ggd_td.errors import InputError, require
from ggd_td.plans import fill_missing_flags
from ggd_td.report.curves import DEFAULT_METRIC, RETURN, Curve
from ggd_td.report.spreadsheet import (
    Row,
    check_decimal_separators,
    escape_cell,
    normalize_column_name,
    parse_float,
    parse_integer,
    read_rows,
    unescape_cell,
)
from ggd_td.variants import get_comparable_flags

KEY_COLUMNS = ("script", "env_id", "variant", "seed", "step")
METADATA_COLUMNS = ("finished", "status", "run", "flags", "task_name", "tag")


def get_value_column(metric: str) -> str:
    return DEFAULT_METRIC if metric == RETURN else metric


def write_csv(file: Path, curves: Sequence[Curve], metric: str) -> None:
    """A row per point. A run with no points gets one row with no step, so that it is still listed."""
    with file.open("w", encoding="utf-8", newline="") as stream:
        header = [*KEY_COLUMNS, escape_cell(get_value_column(metric)), *METADATA_COLUMNS]
        csv.writer(stream, lineterminator="\n").writerow(header)
        # Quotes keep a name in one cell, even if it holds tabs, semicolons or newlines.
        writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        for run_index, curve in enumerate(curves):  # the index distinguishes two runs of one seed
            names = [escape_cell(name) for name in (curve.script, curve.env_id, curve.variant)]
            flags = json.dumps(curve.flags, separators=(",", ":"))
            metadata = [curve.status == "finished", escape_cell(curve.status), run_index, flags]
            metadata += [escape_cell(curve.task_name), escape_cell(curve.tag)]
            points: Sequence[tuple[Any, Any]] = curve.points
            for point in points or [("", "")]:
                writer.writerow([*names, curve.seed, *point, *metadata])


def read_csv(file: Path, metric: str) -> list[Curve]:
    curves: dict[tuple[Any, ...], Curve] = {}
    seen_steps = set()
    value_column, location = normalize_column_name(get_value_column(metric)), str(file)
    try:
        rows, delimiter = read_rows(file, [*KEY_COLUMNS, value_column, "finished"])
        check_decimal_separators([row[value_column] for row in rows.values()], delimiter)
        unify_spellings(rows.values())
        for line_number, row in rows.items():
            location = f"{file}, line {line_number}"
            curve = parse_run(row, file)
            require(metric == DEFAULT_METRIC or curve.tag in ("", metric), f"the values are {curve.tag}, not {metric}")
            names = curve.script, curve.env_id, curve.task_name, curve.variant
            key = *names, curve.seed, json.dumps(curve.flags, sort_keys=True), curve.status, row.get("run")
            points = curves.setdefault(key, curve).points
            if row["step"]:
                step = parse_integer(row["step"])
                is_duplicate = value_column == DEFAULT_METRIC and (key, step) in seen_steps
                require(not is_duplicate, f"seed {curve.seed} of {curve.variant} has step {step} twice")
                seen_steps.add((key, step))
                points.append((step, parse_float(row[value_column])))
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"{location}: {error}") from error
    return list(curves.values())


def unify_spellings(rows: Iterable[Row]) -> None:
    """A spreadsheet may capitalize one cell, which must not split a run in two. The first spelling is kept."""
    spellings: dict[tuple[str, str | None, str], str] = {}
    for row in rows:
        for column in row.keys() & {"script", "env_id", "variant", "task_name"}:
            normalized = unicodedata.normalize("NFKC", row[column]).casefold()
            row[column] = spellings.setdefault((column, row.get("run"), normalized), row[column])


def parse_run(row: Row, file: Path) -> Curve:
    """The curve that a row belongs to, without points."""
    script, env_id, variant = (unescape_cell(row[column]) for column in KEY_COLUMNS[:3])
    task_name, tag = (unescape_cell(row.get(column, "")) for column in ("task_name", "tag"))
    flags = json.loads(row.get("flags") or "{}")
    require(isinstance(flags, dict), "flags must be a JSON object")
    if "env_kwargs" in flags:  # then a report wrote them, possibly in an earlier release
        flags = fill_missing_flags(flags)
    seed, status = parse_integer(row["seed"]), parse_status(row)
    return Curve(script, env_id, variant, seed, get_comparable_flags(flags), status, [], task_name, tag, file)


def parse_status(row: Row) -> str:
    finished, status = row["finished"].lower(), unescape_cell(row.get("status", "")).lower()
    require(finished in ("true", "false"), f"finished must be True or False, not {row['finished']!r}")
    if finished == "true":
        return "finished"
    return "unfinished" if status in ("", "finished") else status
