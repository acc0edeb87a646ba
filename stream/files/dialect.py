"""Works out a delimited file's separator and header from its first lines."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from model.errors import ConfigError, Failure
from stream.files.names import plain
from stream.files.opening import UNDECODED, WRONG_ENCODING

_SEPARATORS = "\t;,|"  # on a tie the earlier wins: it is the less likely to stand inside a value
_SAMPLE_LINES = 100
_LABELS = ("0", "1", "-1", "0.0", "1.0", "true", "false", "yes")  # "No" may head a column of row numbers


@dataclass(frozen=True)
class Dialect:
    separator: str
    columns: tuple[str, ...]  # one for each cell of a row; "" where the header has no name
    lines_above: int  # of the first row: any title, and the header


class _Row(NamedTuple):
    last_line: int
    cells: list[str]


def find_dialect(text: str, file: str, names: Sequence[str], declared: Sequence[str]) -> Dialect:
    """The header is the line with most of `names`. With none to look for, it is the first full line of words."""
    lines = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if "\0" in lines[0] or lines[0].startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise Failure(
            f"{file} is not CSV, TSV, JSON Lines or Parquet. Export it as one of those; "
            'or, if it is "Unicode text" from a spreadsheet, set [files] encoding = "utf-16"'
        )
    wanted = set(map(plain, names))

    def named(row: _Row) -> int:
        return len(wanted.intersection(map(plain, row.cells)))

    tables = {separator: _split(lines, separator) for separator in _SEPARATORS}
    if not all(tables.values()):
        raise Failure(f"{file} is empty")

    def fit(separator: str) -> tuple[int, bool, int]:
        rows = tables[separator]
        width, count = _usual_width(rows)
        return max(map(named, rows)), width == len(declared), count * (width > 1)

    separator = max(tables, key=fit)
    rows = tables[separator]
    width, _ = _usual_width(rows)
    header = max(rows, key=named) if wanted else _first_full_row(rows, width)
    if declared and not (wanted and named(header) == len(wanted)):
        if width != len(declared):
            raise ConfigError(f"[files] columns names {len(declared)} columns, and the rows of {file} have {width}")
        return Dialect(separator, tuple(declared), 0)
    if not wanted and _is_data(header):
        return Dialect(separator, ("",) * width, 0)
    if UNDECODED.search("".join(header.cells)):
        raise Failure(f"the header of {file} {WRONG_ENCODING}")
    # A separator at the end of each row, or of the header alone, adds a column that holds nothing.
    shared = min(width, len(header.cells))
    if any(header.cells[shared:]) or any(any(row.cells[shared:]) for row in rows if len(row.cells) == width):
        width = len(header.cells)
    return Dialect(separator, (*header.cells, *[""] * width)[:width], header.last_line)


def _split(lines: list[str], separator: str) -> list[_Row]:
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, the greater on a tie, and how many rows have it."""
    return max(Counter(len(row.cells) for row in rows).items(), key=lambda item: item[::-1])


def _first_full_row(rows: list[_Row], width: int) -> _Row:
    """A title, a note or a row of group names fills fewer cells than the header or data below it."""
    filled = [1 + sum(map(bool, row.cells[1:])) for row in rows]  # pandas and R leave the first name empty
    usual = sorted(filled)[len(rows) // 2]
    return next(
        row
        for row, count in zip(rows, filled, strict=True)
        if count >= usual or (len(row.cells) == width and _is_data(row))
    )


def _is_data(row: _Row) -> bool:
    """Every row of a log has a label, and no header has a column named like one."""
    return any(cell.lower() in _LABELS or cell == "no" for cell in row.cells)
