import dataclasses
from pathlib import Path

import pytest
from study_helpers import (
    make_curve,
    make_seeds,
    write_report,
)

from ggd_td.report.csv_file import write_csv
from ggd_td.report.curves import DEFAULT_METRIC
from ggd_td.report.latex import escape_latex


def test_tables_use_booktabs():
    curves = [make_curve("baseline", 1, 2, -20), make_curve("baseline", 2, 2, 0), make_curve("baseline", 3, 2, -10)]
    curves += make_seeds("a_b", 0, 10)
    curves.append(make_curve("50%", 1, status="failed"))
    write_csv(Path("in.csv"), [dataclasses.replace(run, task_name="R&D") for run in curves], DEFAULT_METRIC)
    write_report("in.csv")
    lines = Path("report/tables.tex").read_text(encoding="utf-8").splitlines()
    assert r"\caption{PPO on R\&D, 200 steps. Baseline: baseline. Excluded as failed: 50\%, seed 1.}" in lines
    assert lines[lines.index(r"\midrule") + 1 : lines.index(r"\bottomrule")] == [
        r"baseline & 3 of 3 & $-$10 [$-$20, 0] & baseline & $-$4 [$-$9, 1] & baseline \\",
        r"a\_b & 3 of 3 & 10 [10, 10] & 1.00 & 5 [5, 5] & 1.00 \\",
        r"50\% & 0 of 1 & -- & -- & -- & -- \\",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("$1 & #2 ~ ^", r"\ensuremath{\$}1 \& \#2 \textasciitilde{} \textasciicircum{}"),
        ("[1] *", "{[}1{]} {*}"),
        ("<a|b>", r"\textless{}a\textbar{}b\textgreater{}"),
        ("---x ''", "-{}-{}-x '{}'"),
        ("a\n\n\tb", "a b"),
        ("λ=1, Ω", r"\ensuremath{\lambda}=1, \ensuremath{\Omega}"),
        ("é e\u0301 ç", r"\'{e} \'{e} \c{c}"),
        ("字\x07", r"\ifdefined\Uchar 字\else{[U+5B57]}\fi{}{[U+0007]}"),
    ],
)
def test_special_characters_are_escaped(name, expected):
    assert escape_latex(name) == expected
