"""The cells of a CSV file, as a spreadsheet reads and saves them: headers, delimiters, numbers and formulas."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ggd_td.errors import InputError, require

Row = dict[str, str]

MAX_HEADER_LINE = 50
GROUPED_NUMBER = r"-?[1-9]\d{0,2}([.,]\d{3})+"  # such as 1,234, which may also be a decimal


def escape_cell(text: str) -> str:
    """A spreadsheet evaluates such a cell as a formula, possibly after trimming it, unless it starts with '."""
    first = unicodedata.normalize("NFKC", text)[:1]
    return f"'{text}" if first in set("=+-@' ") or not first.isprintable() else text


def unescape_cell(cell: str) -> str:
    return cell.removeprefix("'")


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unescape_cell(name.strip()).lower())


def read_rows(file: Path, required_columns: Sequence[str]) -> tuple[dict[int, Row], str]:
    """The non-empty rows by line number, and the delimiter."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            lines = stream.readlines()
    except UnicodeDecodeError as error:
        raise InputError('the file is not UTF-8. Save it as UTF-8, which Excel calls "CSV UTF-8"') from error
    header_index, delimiter = find_header(lines, required_columns)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    header = [normalize_column_name(name) for name in next(reader)]
    missing = [name for name in required_columns if name not in header]
    require(not missing, f"the header on line {header_index + 1} lacks {', '.join(missing)}")
    require(all(header.count(name) == 1 for name in required_columns), "the header names a column twice")
    rows = {}
    for cells in ([cell.strip() for cell in row] for row in reader):
        line_number = header_index + reader.line_num
        require(not any(cells[len(header) :]), f"line {line_number} has more cells than the header")
        if any(cells):
            rows[line_number] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    return rows, delimiter


def find_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str]:
    """The line index and the delimiter that match the most columns. A title or Excel's sep= line may come first."""
    declared = re.match(r'"?sep=(\S)', lines[0], re.IGNORECASE) if lines else None
    delimiters = [",", ";", "\t", *(declared[1].strip('"') if declared else "")]
    match_counts = {}
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in delimiters:
            names = {normalize_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
            match_counts[index, delimiter] = len(names.intersection(columns))
    require(any(match_counts.values()), f"there is no header with {', '.join(columns)}")
    return max(match_counts, key=lambda candidate: match_counts[candidate])


def check_decimal_separators(numbers: Sequence[str], delimiter: str) -> None:
    """A comma is read as a decimal separator, so reject a column in which either separator may group thousands."""
    with_comma, with_point = ([x for x in numbers if separator in x] for separator in ",.")
    hint = "Save the numbers with no thousands separator"
    if with_comma and with_point:
        raise InputError(f"both {with_comma[0]} and {with_point[0]} appear: the decimal separator is ambiguous. {hint}")
    unexpected = with_point if delimiter == ";" else with_comma
    if unexpected and all(re.fullmatch(GROUPED_NUMBER, x) for x in unexpected):
        raise InputError(f"{unexpected[0]} may be a decimal or a number of thousands. {hint}")


def parse_float(text: str) -> float:
    return float(text.replace(",", ".").replace("−", "-"))


def parse_integer(text: str) -> int:
    """pandas writes 100.0 in a column with missing values, and spreadsheets write 1E+06 or 1,00E+06."""
    is_ambiguous = re.fullmatch(GROUPED_NUMBER, text)
    require(not is_ambiguous, f"{text} is ambiguous: save the numbers with no thousands separator")
    number = parse_float(text)
    require(number.is_integer(), f"{text} is not an integer")
    return int(number)
