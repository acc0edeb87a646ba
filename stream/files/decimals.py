"""Rewrites numbers with decimal commas or grouped thousands as the encoder reads them."""

import logging
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.errors import Failure
from onnstream.stream.files.columns import holds, matching

log = logging.getLogger(__name__)

OTHER_MARK = {",": ".", ".": ","}
_GAPS = " '\u2019\u00a0\u2009\u202f"
_GROUPED_BY_GAPS = rf"^[-+]?[1-9]\d{{0,2}}([{_GAPS}]\d{{3}})+(\.\d+)?$"


def _grouped(mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}({_group_mark(mark)}\d{{3}})+([{mark}]\d+)?$"


def _group_mark(mark: str) -> str:
    return f"[{OTHER_MARK[mark]}{_GAPS}]"


def _count(cells: pa.ChunkedArray, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py()


def _count_fractions(cells: pa.ChunkedArray, mark: str) -> int:
    """Counts the numbers that make sense with this decimal mark alone: 1,234 would with either."""
    clear = cells.filter(pc.invert(pc.match_substring_regex(cells, _grouped(OTHER_MARK[mark]))))
    return _count(clear, rf"^[-+]?\d+({_group_mark(mark)}\d{{3}})*[{mark}]\d+([eE][-+]?\d+)?$")


def _count_millions(cells: pa.ChunkedArray, mark: str) -> int:
    return _count(cells, rf"^[-+]?[1-9]\d{{0,2}}([{OTHER_MARK[mark]}]\d{{3}}){{2,}}$")


def _without_groups(cells: pa.ChunkedArray, pattern: str, group_mark: str) -> pa.ChunkedArray:
    grouped = pc.match_substring_regex(cells, pattern)
    return (
        pc.if_else(grouped, pc.replace_substring_regex(cells, group_mark, ""), cells)
        if pc.any(grouped).as_py()
        else cells
    )


class Decimals:
    """Until the settings or a number in the file have shown the mark, only the likes of 1 036 are rewritten.

    `numbers` are the columns known to hold numbers, and `texts` are left alone. The others may hold decimals too.
    Those are rewritten only in a semicolon file, or where the settings state the mark.
    """

    def __init__(
        self, file: str, separator: str, mark: str | None, numbers: Collection[str], texts: Collection[str] = ()
    ) -> None:
        self._file = file
        self.mark = mark
        self._numbers, self._texts = numbers, texts
        self._separator = separator
        self._in_every_column = separator == ";" or mark == ","

    def rewrite(self, table: pa.Table, text: str = '", .') -> pa.Table:
        """`text` is what the table was read from. The marks that it lacks need not be looked for."""
        numbers = [name for name in table.column_names if name in self._numbers]
        others = [name for name in table.column_names if name not in self._numbers and self._in_every_column]
        has_commas = ('"' if self._separator == "," else ",") in text
        if self.mark is None and (has_commas or (self._separator != "," and "." in text)):
            self.mark = self._find_mark(table, numbers, others)

        columns = {}
        if self.mark == "," or (self.mark and has_commas):
            names = numbers + [name for name in others if name not in self._texts]
            columns = {name: self._rewrite_column(name, table[name], self.mark) for name in names}
        for name in numbers if any(gap in text for gap in _GAPS) else ():
            columns[name] = _without_groups(columns.get(name, table[name]), _GROUPED_BY_GAPS, f"[{_GAPS}]")
        return pa.table({name: columns.get(name, table[name]) for name in table.column_names}) if columns else table

    def require_clear(self, table: pa.Table) -> None:
        """Stops at 1,036 or 1.036 where nothing has shown the mark. Between commas, a point is always the mark."""
        for name in table.column_names if self.mark is None else ():
            for mark in ",." if name in self._numbers else ():
                if (mark == "." and self._separator == ",") or not holds(table[name], mark.encode()):
                    continue
                unclear = matching(table[name], rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
                if len(unclear) and (mark == "," or self._separator == ";" or _count(table[name], r"^\d\d\d?$")):
                    raise Failure(
                        f'{self._file}: "{name}" holds {unclear[0]}, and no number shows whether that is a fraction or '
                        f'thousands. Set [files] decimal = "{mark}" for a fraction, or "{OTHER_MARK[mark]}"'
                    )

    def _find_mark(self, table: pa.Table, numbers: list[str], others: list[str]) -> str | None:
        """The numbers decide. Among texts, 728,90 may be a size and 17.1 a version, so only 0,5 is a sign."""
        marked = [table[name] for name in numbers if holds(table[name], b",", b".")]
        commas, points = (sum(_count_fractions(c, mark) + _count_millions(c, mark) for c in marked) for mark in ",.")
        if not (commas or points):
            commas = sum(_count(table[name], r"^-?0,\d+$") for name in others if name in self._texts)
            unknown = [table[name] for name in others if name not in self._texts]
            commas += max(0, sum(_count_fractions(cells, ",") - _count_fractions(cells, ".") for cells in unknown))
        if commas > points:
            log.info('%s has decimal commas: 1,5 is read as 1.5. If not, set [files] decimal = "."', self._file)
            return ","
        return "." if points else None

    def _rewrite_column(self, name: str, cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
        if name in self._numbers:
            cells = _without_groups(cells, _grouped(mark), _group_mark(mark))
        if mark == ",":
            cells = pc.replace_substring_regex(cells, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
        return cells
