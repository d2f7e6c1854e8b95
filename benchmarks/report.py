"""Draws learning curves, and compares variants with their baseline, from run folders or CSV files.

    python benchmarks/report.py runs/quick
    python benchmarks/report.py benchmarks/results/*.csv

It prints the tables, and writes them to --out with curves.png, curves.pdf and curves.csv.
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from ggd_td.command import require, short_errors
from ggd_td.comparisons import compare, curves_figure, tables
from ggd_td.curves import RETURN, read_curves, write_csv
from ggd_td.plotting import save


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run folders, folders of them, or CSV files"""
    metric: str = RETURN
    """any logged tag"""
    baseline: str | None = None
    """the variant to compare with (default: the one with a squared error and no regulariser)"""
    out: Path = Path("report")
    """the folder to write to"""


def report(args: Args) -> None:
    require(args.paths, "name at least one run folder or CSV file")
    out = args.out.expanduser()
    inputs = {path.expanduser().resolve() for path in args.paths}
    require((out / "curves.csv").resolve() not in inputs, f"{out / 'curves.csv'} would be overwritten: change --out")
    curves = read_curves(args.paths, args.metric)
    comparisons = compare(curves, args.baseline)
    text = tables(comparisons)
    out.mkdir(parents=True, exist_ok=True)
    (out / "tables.md").write_text(text, encoding="utf-8")
    write_csv(out / "curves.csv", curves, args.metric)
    save(curves_figure(comparisons, args.metric), out, "curves")
    print(f"{text}\nWritten to {out}")


if __name__ == "__main__":
    with short_errors():
        report(tyro.cli(Args, description=__doc__))
