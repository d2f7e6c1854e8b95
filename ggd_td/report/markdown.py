"""Formats the report's tables as Markdown."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from ggd_td.report.statistics import SCORES
from ggd_td.report.tables import STATISTICS, Table


def format_markdown(tables: Sequence[Table], read_errors: Sequence[str] = ()) -> str:
    blocks = []
    for table in tables:
        blocks += [f"### {escape_markdown(table.title)}", f"Baseline: {escape_markdown(table.baseline)}"]
        blocks.append(format_rows(table))
        if table.notes:
            blocks.append(format_bullets(table.notes))
    if read_errors:
        blocks += ["### Excluded as unreadable", format_bullets(read_errors)]
    return "\n\n".join(blocks) + "\n"


def format_rows(table: Table) -> str:
    iqm, probability = STATISTICS
    header = ["Variant", "Runs", *(x for score in SCORES for x in (f"{score}: {iqm}", probability))]
    rows = [[escape_markdown(label), *cells] for label, cells in table.rows.items()]
    return tabulate(rows, header, "github", stralign=None, disable_numparse=True)  # a name such as 007 stays text


def format_bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|*`<\[$~&]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.split()))
