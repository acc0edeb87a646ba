"""Reads CSV and TSV.

Arrow parses the runs in which every line is one good row. It cannot say on which line a row stood, so any other run
goes to the standard library's slower parser.
"""

import csv
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from stream.files.blocks import Fault, TableBlock
from stream.files.decimals import Decimals
from stream.files.dialect import Dialect
from stream.files.opening import UNDECODED, WRONG_ENCODING, Lines

_MOST_LINES_IN_A_ROW = 1000

csv.field_size_limit(2**31 - 1)  # [limits] event_bytes is the limit that holds


class DelimitedReader:
    """`chosen` gives the place of each column to read. `keep_empty` takes a line of bare separators for a row."""

    def __init__(
        self, dialect: Dialect, chosen: dict[str, int], decimals: Decimals, longest: int, *, keep_empty: bool
    ) -> None:
        self._dialect = dialect
        self._width = len(dialect.columns)
        self._chosen = chosen
        self._decimals = decimals
        self._longest = longest
        self._keep_empty = keep_empty

    def blocks(self, runs: Iterator[Lines]) -> Iterator[TableBlock]:
        unfinished, next_line = "", self._dialect.lines_above + 1
        for run in runs:
            text = unfinished + (run.text.split("\n", next_line - 1)[-1] if run.first == 1 else run.text)
            if (table := self._parse_clean(text)) is not None:
                block = TableBlock(np.arange(next_line, next_line + len(table)), [], run.fraction_read, table)
                unfinished, next_line = "", next_line + len(table)
            else:
                block, unfinished = self._parse_by_line(Lines(text, next_line, run.fraction_read), is_last=False)
                next_line += text.count("\n") - unfinished.count("\n")
            yield self._tidy(block, text)
        if unfinished:
            block, _ = self._parse_by_line(Lines(unfinished, next_line, None), is_last=True)
            yield self._tidy(block, unfinished)

    def _tidy(self, block: TableBlock, text: str) -> TableBlock:
        return TableBlock(block.lines, block.faults, block.fraction_read, self._decimals.rewrite(block.table, text))

    def _parse_clean(self, text: str) -> pa.Table | None:
        separator, has_quotes = self._dialect.separator, '"' in text
        if has_quotes and (' "' in text or self._is_open(text[text.rfind("\n", 0, -1) + 1 :])):
            return None
        places = [str(place) for place in self._chosen.values()]
        try:
            data = text.encode()
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=[str(place) for place in range(self._width)]),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=has_quotes),
                pyarrow.csv.ConvertOptions(
                    include_columns=places, column_types=dict.fromkeys(places, pa.string()), check_utf8=False
                ),
            )
        except (UnicodeEncodeError, pa.ArrowInvalid):
            return None
        line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if len(line_ends) != len(table) or np.diff(line_ends, prepend=-1).max() > self._longest:
            return None
        columns = table.columns
        if " " in text or (separator != "\t" and "\t" in text):
            columns = [pc.ascii_trim_whitespace(column) for column in columns]
        return None if _has_empty_row(columns) else pa.table(columns, names=list(self._chosen))

    def _parse_by_line(self, run: Lines, *, is_last: bool) -> tuple[TableBlock, str]:
        """Also returns the lines of a last row whose quote may close in the next run."""
        lines = [line + "\n" for line in run.text.split("\n")[:-1]]
        rows, numbers, faults, place = [], [], [], 0
        while place < len(lines):
            cells: list[str] | None = self._cells(lines[place])
            span = 1
            if cells and cells[-1].endswith("\n"):
                following = lines[place : place + _MOST_LINES_IN_A_ROW]
                cells, span = self._cells_across(following)
                may_close = len(following) < _MOST_LINES_IN_A_ROW and sum(map(len, following)) <= self._longest
                if span == 0 and may_close and not is_last:
                    break
                span = span or 1
            text = "".join(lines[place : place + span])
            cells = cells and [cell.strip(" \t\n\v\f") for cell in cells]
            if cells is None or any(cells) or (self._keep_empty and text.strip() and len(cells) == self._width):
                if fault := self._fault(text, cells):
                    faults.append(Fault(run.first + place, *fault))
                else:
                    rows.append(cells)
                    numbers.append(run.first + place)
            place += span
        columns = list(zip(*rows, strict=True)) or [()] * self._width
        table = pa.table({name: pa.array(columns[column], pa.string()) for name, column in self._chosen.items()})
        return TableBlock(np.array(numbers, np.int64), faults, run.fraction_read, table), "".join(lines[place:])

    def _cells(self, line: str) -> list[str]:
        return next(csv.reader([line], delimiter=self._dialect.separator, skipinitialspace=True))

    def _is_open(self, line: str) -> bool:
        cells = self._cells(line)
        return bool(cells and cells[-1].endswith("\n"))

    def _cells_across(self, lines: Sequence[str]) -> tuple[list[str] | None, int]:
        """A row with a line break in a value, and its number of lines.

        Only a flawless one counts, or a stray quote would swallow the rows below it. For a flawed one the cells are
        None, and the number is 0 if more lines might mend it.
        """
        source = iter([*lines, ""])
        reader = csv.reader(source, delimiter=self._dialect.separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None, int(reader.line_num <= len(lines))
        return (cells, reader.line_num) if len(cells) == self._width else (None, 1)

    def _fault(self, text: str, cells: list[str] | None) -> tuple[str, str] | None:
        if len(text.encode(errors="replace")) > self._longest:
            return "too_large", f"the row is longer than [limits] event_bytes, which is {self._longest}"
        if cells is None:
            return "bad_row", "a quote is opened and never closed"
        if len(cells) != self._width:
            return "bad_row", f"the row has {len(cells)} cells, and the others have {self._width}"
        if not text.isascii() and any(UNDECODED.search(cells[place]) for place in self._chosen.values()):
            return "bad_row", f"the row {WRONG_ENCODING}"
        return None


def _has_empty_row(columns: list[pa.ChunkedArray]) -> bool:
    empty = pa.scalar(True)
    for column in columns:
        empty = pc.and_(empty, pc.equal(column, ""))
        if not pc.any(empty).as_py():
            return False
    return True
