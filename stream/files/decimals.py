"""Rewrites numbers with decimal commas or grouped thousands as the encoder reads them."""

import logging
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

log = logging.getLogger(__name__)

_OTHER_MARK = {",": ".", ".": ","}


def _grouped(mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}({_group_mark(mark)}\d{{3}})+([{mark}]\d+)?$"


def _group_mark(mark: str) -> str:
    return f"[{_OTHER_MARK[mark]} '\u00a0\u202f]"


def _count_certain(cells: pa.ChunkedArray, mark: str) -> int:
    """Counts the numbers that make sense with this decimal mark alone: 1,234 would with either."""
    fits = pc.match_substring_regex(cells, rf"^[-+]?\d+({_group_mark(mark)}\d{{3}})*[{mark}]\d+([eE][-+]?\d+)?$")
    return pc.sum(pc.and_not(fits, pc.match_substring_regex(cells, _grouped(_OTHER_MARK[mark]))), min_count=0).as_py()


class Decimals:
    """Until the settings or a number in the file have shown the mark, nothing is rewritten.

    `numbers` are the columns known to hold numbers. The others may hold decimals too, such as a bid floor used as a
    category. Those are rewritten only in a semicolon file, or where the settings state the mark.
    """

    def __init__(self, file: str, separator: str, mark: str | None, numbers: Collection[str]) -> None:
        self._file = file
        self._mark = mark
        self._numbers = numbers
        self._in_every_column = separator == ";" or mark == ","
        self._sign_of_comma = '"' if separator == "," else ","

    def rewrite(self, table: pa.Table, text: str) -> pa.Table:
        if self._mark != "," and self._sign_of_comma not in text:
            return table
        names = [name for name in table.column_names if self._in_every_column or name in self._numbers]
        self._mark = self._mark or self._find_mark([table[name] for name in names])
        if self._mark is None:
            return table
        columns = {name: self._rewrite_column(name, table[name], self._mark) for name in names}
        return pa.table({name: columns.get(name, table[name]) for name in table.column_names})

    def _find_mark(self, columns: list[pa.ChunkedArray]) -> str | None:
        commas, points = (sum(_count_certain(cells, mark) for cells in columns) for mark in ",.")
        if commas > points:
            log.info('%s has decimal commas: 1,5 is read as 1.5. If not, set [files] decimal = "."', self._file)
            return ","
        return "." if points else None

    def _rewrite_column(self, name: str, cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
        if name in self._numbers:
            ungrouped = pc.replace_substring_regex(cells, _group_mark(mark), "")
            cells = pc.if_else(pc.match_substring_regex(cells, _grouped(mark)), ungrouped, cells)
        if mark == ",":
            cells = pc.replace_substring_regex(cells, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
        return cells
