"""Rewrites numbers with decimal commas or grouped thousands as the encoder reads them."""

import logging
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

log = logging.getLogger(__name__)

_OTHER_MARK = {",": ".", ".": ","}
_GAPS = " '\u2019\u00a0\u2009\u202f"
_GROUPED_BY_GAPS = rf"^[-+]?[1-9]\d{{0,2}}([{_GAPS}]\d{{3}})+(\.\d+)?$"


def _grouped(mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}({_group_mark(mark)}\d{{3}})+([{mark}]\d+)?$"


def _group_mark(mark: str) -> str:
    return f"[{_OTHER_MARK[mark]}{_GAPS}]"


def _count(cells: pa.ChunkedArray, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py()


def _count_fractions(cells: pa.ChunkedArray, mark: str) -> int:
    """Counts the numbers that make sense with this decimal mark alone: 1,234 would with either."""
    clear = cells.filter(pc.invert(pc.match_substring_regex(cells, _grouped(_OTHER_MARK[mark]))))
    return _count(clear, rf"^[-+]?\d+({_group_mark(mark)}\d{{3}})*[{mark}]\d+([eE][-+]?\d+)?$")


def _count_millions(cells: pa.ChunkedArray, mark: str) -> int:
    return _count(cells, rf"^[-+]?[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}}){{2,}}$")


def _without_groups(cells: pa.ChunkedArray, pattern: str, group_mark: str) -> pa.ChunkedArray:
    grouped = pc.match_substring_regex(cells, pattern)
    return (
        pc.if_else(grouped, pc.replace_substring_regex(cells, group_mark, ""), cells)
        if pc.any(grouped).as_py()
        else cells
    )


class Decimals:
    """Until the settings or a number in the file have shown the mark, only the likes of 1 036 are rewritten.

    `numbers` are the columns known to hold numbers. The others may hold decimals too, such as a bid floor used as a
    category. Those are rewritten only in a semicolon file, or where the settings state the mark.
    """

    def __init__(self, file: str, separator: str, mark: str | None, numbers: Collection[str]) -> None:
        self._file = file
        self.mark = mark
        self._numbers = numbers
        self._separator = separator
        self._in_every_column = separator == ";" or mark == ","
        self._is_first_table = True

    def rewrite(self, table: pa.Table, text: str = '", .') -> pa.Table:
        """`text` is what the table was read from. The marks that it lacks need not be looked for."""
        numbers = [name for name in table.column_names if name in self._numbers]
        names = table.column_names if self._in_every_column else numbers
        has_commas = ('"' if self._separator == "," else ",") in text
        if self.mark is None and has_commas:
            self.mark = self._find_mark(table, names)
        if self.mark is None and self._is_first_table and self._separator == ";":
            self.mark = self._find_grouping_points(table, numbers)
        self._is_first_table = False

        columns = {}
        if self.mark == "," or (self.mark and has_commas):
            columns = {name: self._rewrite_column(name, table[name], self.mark) for name in names}
        for name in numbers if any(gap in text for gap in _GAPS) else ():
            columns[name] = _without_groups(columns.get(name, table[name]), _GROUPED_BY_GAPS, f"[{_GAPS}]")
        return pa.table({name: columns.get(name, table[name]) for name in table.column_names}) if columns else table

    def _find_mark(self, table: pa.Table, names: list[str]) -> str | None:
        commas, points = (
            sum(_count_fractions(table[name], mark) for name in names)
            + sum(_count_millions(table[name], mark) for name in names if name in self._numbers)
            for mark in ",."
        )
        if commas > points:
            log.info('%s has decimal commas: 1,5 is read as 1.5. If not, set [files] decimal = "."', self._file)
            return ","
        return "." if points else None

    def _find_grouping_points(self, table: pa.Table, numbers: list[str]) -> str | None:
        """A European file of whole numbers has no comma to go by, and may still hold 1.036 for 1036."""
        if mark := self._find_mark(table, numbers):
            return mark if mark == "," else None
        for name in numbers:
            if _count(table[name], _grouped(",")) and _count(table[name], r"^\d\d\d?$"):
                log.warning(
                    '%s: in "%s", the point in a number such as 1.036 is read as the decimal mark. '
                    'If it groups thousands, set [files] decimal = ","',
                    *(self._file, name),
                )
        return None

    def _rewrite_column(self, name: str, cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
        if name in self._numbers:
            cells = _without_groups(cells, _grouped(mark), _group_mark(mark))
        if mark == ",":
            cells = pc.replace_substring_regex(cells, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
        return cells
