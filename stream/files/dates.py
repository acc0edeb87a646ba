"""Rewrites the times in a CSV as ISO 8601, however a spreadsheet or a database spelt them."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, tzinfo

import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser, tz

from model.errors import Failure
from stream.files.blocks import TableBlock
from stream.files.settings import DateOrder

log = logging.getLogger(__name__)

_NUMBER_OR_ISO = r"^(\d*(\.\d*)?([eE]\+?\d+)?|\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]+(Z|[-+][\d:]+)?)?)$"
_TOO_FEW_SECONDS = r"^\d{5,8}(\.\d*)?$"  # a spreadsheet's count of days, or a date such as 20240131
_YEAR_FIRST = re.compile(r"\d{4}\D")
_WITH_POINTS = re.compile(r"\d\d?\. ?\d\d?\.")
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/](\d\d?)[-/]")
_NAME_BEFORE_OFFSET = re.compile(r"(GMT|UTC)(?=[-+])")  # the parser would take GMT+1 for an hour behind, as POSIX does
_LONGEST = 64
_UNLIKE_DAYS = datetime(2000, 1, 1), datetime(2004, 3, 2)


class Dates:
    """A cell that is no whole date is left as it is, for the encoder to reject."""

    def __init__(self, file: str, column: str, order: DateOrder | None) -> None:
        self._file, self._column, self._order = file, column, order
        self._is_first_block = True

    def rewrite(self, block: TableBlock) -> TableBlock:
        table, cells = block.table, block.table[self._column]
        if self._is_first_block and pc.all(pc.match_substring_regex(cells, _TOO_FEW_SECONDS)).as_py():
            log.warning(
                '%s: "%s" holds times such as %s, which are read as seconds since 1970. If they are dates, save them '
                "as 2024-01-31 13:00:00",
                *(self._file, self._column, cells[0]),
            )
        self._is_first_block = False
        others = pc.unique(cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER_OR_ISO))))
        if not len(others):
            return block
        self._order = self._order or self._find_order(others.to_pylist(), block)
        rewritten = pa.array([_as_iso(text, self._order) for text in others.to_pylist()], pa.string())
        cells = pc.coalesce(rewritten.take(pc.index_in(cells, others)), cells)
        return replace(block, table=table.set_column(table.column_names.index(self._column), self._column, cells))

    def _find_order(self, texts: list[str], block: TableBlock) -> DateOrder | None:
        numbers = {text: (int(found[1]), int(found[2])) for text in texts if (found := _DAY_AND_MONTH.match(text))}
        day_first = any(second <= 12 < first for first, second in numbers.values())
        month_first = any(first <= 12 < second for first, second in numbers.values())
        if day_first != month_first:
            return "day-first" if day_first else "month-first"
        for text, (first, second) in numbers.items():
            if first != second and min(first, second) <= 12:
                line = block.lines[pc.index(block.table[self._column], text).as_py()]
                raise Failure(
                    f'{self._file}, line {line}: "{text}" does not show whether days or months come first in this '
                    'file. Set [files] dates = "day-first" or "month-first"'
                )
        return None


def _as_iso(text: str, order: DateOrder | None) -> str | None:
    day_first = order == "day-first" or (order is None and bool(_WITH_POINTS.match(text)))
    day_first &= not _YEAR_FIRST.match(text)
    if len(text) > _LONGEST or ((found := _DAY_AND_MONTH.match(text)) and int(found[1 + day_first]) > 12):
        return None  # the parser would try the other order
    text = _NAME_BEFORE_OFFSET.sub("", text)
    with suppress(ValueError, OverflowError):
        # The parser takes a missing day, month or year from its default, so two defaults show that one is missing.
        one, other = (parser.parse(text, default=day, dayfirst=day_first, tzinfos=_zone) for day in _UNLIKE_DAYS)
        return one.isoformat() if one == other else None
    return None


def _zone(name: str | None, seconds_east: int | None) -> tzinfo:
    """A name such as IST stands for several zones, so only an offset counts."""
    if name and seconds_east is None:
        raise ValueError(name)
    return tz.tzoffset(None, seconds_east) if seconds_east else UTC
