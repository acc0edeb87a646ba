"""Works out a delimited file's separator and header from its first lines."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.files.names import LABELS, plain
from onnstream.stream.files.opening import UNDECODED, WRONG_ENCODING, EmptyFile
from onnstream.stream.files.quoting import Quoting
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings

_SEPARATORS = "\t;,|"  # on a tie the earlier wins: it is the less likely to stand inside a value
_SAMPLE_LINES = 100


@dataclass(frozen=True)
class Dialect:
    separator: str
    columns: tuple[str, ...]  # one for each cell of a row; "" where the header has no name
    lines_above: int  # of the first row: any title, and the header
    header: str = ""  # the line itself, which recurs where files were joined


class _SampleRow(NamedTuple):
    last_line: int
    cells: list[str]


def find_dialect(text: str, file: str, selection: Selection, settings: FileSettings) -> Dialect:
    """The header is the line with most of the names. With none to look for, it is the first full line of words."""
    lines = [line + "\n" for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    wanted, declared = set(map(plain, selection.sources)), settings.columns

    def named(row: _SampleRow) -> int:
        return len(wanted.intersection(map(plain, row.cells)))

    tables = {separator: _rows_in("".join(lines), Quoting(separator, settings.quotes)) for separator in _SEPARATORS}
    if not all(tables.values()):
        raise EmptyFile(file)

    def fit(separator: str) -> tuple[int, bool, int]:
        rows = tables[separator]
        width, count = _usual_width(rows)
        return max(map(named, rows)), width == len(declared), count * (width > 1)

    separator = max(tables, key=fit)
    rows = tables[separator]
    width, _ = _usual_width(rows)
    header = max(rows, key=named) if wanted else _first_full_row(rows, width)
    if declared and not (named(header) and selection.is_met_by(header.cells)):
        if width != len(declared):
            raise ConfigError(f"[files] columns names {len(declared)} columns, and the rows of {file} have {width}")
        return Dialect(separator, tuple(declared), 0)
    if not wanted and (_is_data(header) or _is_like_the_rest(header, rows)):
        return Dialect(separator, ("",) * width, 0)
    if UNDECODED.search("".join(header.cells)):
        raise Failure(f"the header of {file} {WRONG_ENCODING}")
    # A separator at the end of each row, or of the header alone, adds a column that holds nothing.
    shared = min(width, len(header.cells))
    if any(header.cells[shared:]) or any(any(row.cells[shared:]) for row in rows if len(row.cells) == width):
        width = len(header.cells)
    line = lines[header.last_line - 1] if width > 1 else ""  # in a single column, it might be a value
    return Dialect(separator, (*header.cells, *[""] * width)[:width], header.last_line, line)


def _rows_in(text: str, quoting: Quoting) -> list[_SampleRow]:
    rows, start = [], 0
    while start < len(text):
        row = quoting.forgiving(line := text[start : text.index("\n", start) + 1])
        if row.has_open_quote:
            row = quoting.row_at(text, start) or row
            if row.has_open_quote or (quoting.is_rarely_used and quoting.looks_like_several(row)):
                row = quoting.bare(line)
        rows.append(row)
        start += len(row.written)
    found = map(_SampleRow, accumulate(row.lines for row in rows), quoting.cells_of(rows))
    return [row for row in found if any(row.cells)]


def _usual_width(rows: list[_SampleRow]) -> tuple[int, int]:
    """The commonest number of cells, the greater on a tie, and how many rows have it."""
    return max(Counter(len(row.cells) for row in rows).items(), key=lambda item: item[::-1])


def _first_full_row(rows: list[_SampleRow], width: int) -> _SampleRow:
    """A title, a note or a row of group names fills fewer cells than the header or data below it."""
    filled = [1 + sum(map(bool, row.cells[1:])) for row in rows]  # pandas and R leave the first name empty
    usual = sorted(filled)[len(rows) // 2]
    return next(
        row
        for row, count in zip(rows, filled, strict=True)
        if count >= usual or (len(row.cells) == width and _is_data(row))
    )


def _is_data(row: _SampleRow) -> bool:
    """Every row of a log has a label, and no header has a column named like one."""
    return any(cell.lower() in LABELS or cell == "no" for cell in row.cells)


def _is_like_the_rest(first: _SampleRow, rows: list[_SampleRow]) -> bool:
    """Whether most of a row's cells are numbers, or recur below it."""
    below = {cell for row in rows if row.cells != first.cells for cell in enumerate(row.cells)}
    filled = [(place, cell) for place, cell in enumerate(first.cells) if cell]
    return 2 * sum(cell[1].replace(".", "").isdigit() or cell in below for cell in filled) > len(filled)
