"""Formats the report's tables as LaTeX, with booktabs."""

import re
import unicodedata
from collections.abc import Sequence

from ggd_td.report.statistics import SCORES
from ggd_td.report.tables import STATISTICS, Table

GREEK = """
αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta \u03b9iota κkappa λlambda μmu \u03bdnu ξxi πpi \u03c1rho σsigma
τtau \u03c5upsilon φphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi ΩOmega
"""
SYMBOLS = "µmu ×times ±pm ≤leq ≥geq ≈approx ≠neq ∞infty →rightarrow ·cdot"
# Every one of these is in LaTeX's default fonts, so the file needs no package for them.
COMMANDS = {
    **{character: f"\\{character}" for character in "#%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # bare, these are options to the \\ before them
    **{entry[0]: rf"\ensuremath{{\{entry[1:]}}}" for entry in f"{GREEK} {SYMBOLS}".split()},
    **{character: character for character in "ßæÆœŒøØłŁ\N{EN DASH}\N{EM DASH}"},
    "\\": r"\textbackslash{}",
    "$": r"\ensuremath{\$}",  # the text font's may be a bitmap, which publishers reject
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "−": r"\ensuremath{-}",
}
# By combining character: grave, acute, circumflex, tilde, macron, breve, dot, umlaut, ring, caron and cedilla.
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True))


def format_latex(tables: Sequence[Table]) -> str:
    usage = r"% Put \usepackage{booktabs,graphicx} in your preamble, and \input this file."
    return "\n\n".join([usage, *map(format_table, tables)]) + "\n"


def format_table(table: Table) -> str:
    caption = ". ".join([table.title, f"Baseline: {table.baseline}", *table.notes])
    score_width = len(STATISTICS)
    first_columns = [3 + score_width * i for i in range(len(SCORES))]
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\caption{{{escape_latex(caption)}.}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrinks a table that is too wide
        rf"\begin{{tabular}}{{lr{'r' * score_width * len(SCORES)}}}",
        r"\toprule",
        format_row(["", "", *(rf"\multicolumn{{{score_width}}}{{c}}{{{score}}}" for score in SCORES)]),
        " ".join(rf"\cmidrule(lr){{{first}-{first + score_width - 1}}}" for first in first_columns),
        format_row(["Variant", "Runs", *map(escape_latex, STATISTICS * len(SCORES))]),
        r"\midrule",
        *(format_row([escape_latex(label), *map(format_numeric_cell, cells)]) for label, cells in table.rows.items()),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def format_numeric_cell(cell: str) -> str:
    return "--" if cell == "-" else cell.replace("-", "$-$")


def escape_latex(text: str) -> str:
    """Escapes any text, so that it is typeset literally and runs no command."""
    normalized = unicodedata.normalize("NFC", " ".join(text.split()))
    escaped = "".join(map(escape_character, normalized))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # prevents the ligatures for dashes and quotation marks


def escape_character(character: str) -> str:
    if character in COMMANDS:
        return COMMANDS[character]
    if character.isascii() and character.isprintable():
        return character
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in ACCENTS:
        return rf"\{ACCENTS[accent]}{{{letter}}}"
    code_point = f"{{[U+{ord(character):04X}]}}"
    # pdfLaTeX stops at a character that it lacks. XeLaTeX and LuaLaTeX, which define \Uchar, take any.
    return rf"\ifdefined\Uchar {character}\else{code_point}\fi{{}}" if character.isprintable() else code_point
