"""Plots learning curves, and compares variants with their baseline, from run directories or CSV files.

    python benchmarks/report.py runs/quick
    python benchmarks/report.py benchmarks/results/*.csv

It prints the tables, and writes them to --out as tables.md and tables.tex, with curves.png, curves.pdf and curves.csv.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from ggd_td.errors import exit_on_input_error, require
from ggd_td.plotting import save_figure
from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.csv_file import read_csv, write_csv
from ggd_td.report.curves import DEFAULT_METRIC, Curve, merge_missing_runs, validate_points
from ggd_td.report.directories import read_directories
from ggd_td.report.env_kwargs import anonymize_env_kwargs, describe_kwargs_numbers
from ggd_td.report.figure import DEFAULT_PLOT_OPTIONS, PlotOptions, plot_curves
from ggd_td.report.latex import format_latex
from ggd_td.report.markdown import format_markdown
from ggd_td.report.tables import build_tables


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run directories, directories of them, or CSV files"""
    metric: str = DEFAULT_METRIC
    """any logged tag. The default is eval/true_return if it is logged, and otherwise eval/episodic_return"""
    baseline: str | None = None
    """the variant to compare with (default: the one named baseline, or else the first with a plain squared error)"""
    variants: tuple[str, ...] = ()
    """report only the variants with these names (default: all)"""
    out: Path = Path("report")
    """the output directory"""
    plot_options: Annotated[PlotOptions, tyro.conf.arg(name="")] = DEFAULT_PLOT_OPTIONS


def write_report(args: Args) -> None:
    require(args.paths, "name at least one run directory or CSV file")
    args.plot_options.validate()
    output_directory = args.out.expanduser()
    csv_file = output_directory / "curves.csv"
    inputs = {path.expanduser().resolve() for path in args.paths}
    require(csv_file.resolve() not in inputs, f"{csv_file} would be overwritten: change --out")

    curves, read_errors = read_curves(args.paths, args.metric)
    curves = select_variants(curves, args.variants)
    comparisons = build_comparisons(curves, args.baseline, args.metric)
    tables = build_tables(comparisons)
    markdown = format_markdown(tables, read_errors)

    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "tables.md").write_text(markdown, encoding="utf-8")
    (output_directory / "tables.tex").write_text(format_latex(tables), encoding="utf-8")
    write_csv(csv_file, curves, args.metric)
    save_figure(plot_curves(comparisons, args.metric, args.plot_options), output_directory, "curves")
    print(f"{markdown}\nWritten to {output_directory}")
    for line in describe_kwargs_numbers(curves):
        print(line, file=sys.stderr)


def read_curves(paths: Sequence[Path], metric: str) -> tuple[list[Curve], list[str]]:
    """Every run in these CSV files and directories, and an error for each unreadable run in the directories."""
    paths = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
    curves, read_errors = read_directories([path for path in paths if path.is_dir()], metric)
    curves += [curve for path in paths if not path.is_dir() for curve in read_csv(path, metric)]
    require(curves, "; ".join(read_errors) or "the files hold no runs")
    return [validate_points(curve) for curve in merge_missing_runs(anonymize_env_kwargs(curves))], read_errors


def select_variants(curves: Sequence[Curve], variants: Sequence[str]) -> list[Curve]:
    """The curves of `variants`, or all curves if it is empty."""
    choices = list(dict.fromkeys(curve.variant for curve in curves))
    for name in variants:
        require(name in choices, f"--variants {name} is none of: {'; '.join(choices)}")
    return [curve for curve in curves if not variants or curve.variant in variants]


def main() -> None:
    with exit_on_input_error():
        write_report(tyro.cli(Args, description=__doc__))
