"""Rewrites the times in a table as ISO 8601, however a spreadsheet or a database spelt them."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, tzinfo

import pyarrow.compute as pc
from dateutil import parser, tz

from onnstream.model.errors import Failure
from onnstream.stream.files.blocks import TableBlock
from onnstream.stream.files.columns import respelt, with_column
from onnstream.stream.files.settings import DateOrder

_NUMBER_OR_ISO = r"^(\d*(\.\d*)?([eE]\+?\d+)?|\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]+(Z|[-+][\d:]+)?)?)$"
_YEAR_FIRST = re.compile(r"\d{4}\D")
_WITH_POINTS = re.compile(r"\d\d?\. ?\d\d?\.")
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/](\d\d?)[-/]")
_NAME_BEFORE_OFFSET = re.compile(r"(GMT|UTC)(?=[-+])")  # the parser would take GMT+1 for an hour behind, as POSIX does
_LONGEST = 64
_UNLIKE_DAYS = datetime(2000, 1, 1), datetime(2004, 3, 2)
_PACKED_FORMATS = {
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H", "%y%m%d%H%M"),
    12: ("%Y%m%d%H%M", "%y%m%d%H%M%S"),
    14: ("%Y%m%d%H%M%S",),
    17: ("%Y%m%d%H%M%S%f",),  # with milliseconds
}


def packed_format(texts: Collection[str]) -> str | None:
    """The format of times that are written as one run of digits, such as 2025030100, if these all are."""

    def fits(text: str, form: str) -> bool:
        try:
            time = datetime.strptime(text, form)
        except ValueError:
            return False
        first_year = 2020 if form == "%y%m%d%H%M" else 1990  # before that, the digits are today's seconds since 1970
        return first_year <= time.year < 2050 and time.strftime(form).startswith(text)

    forms = _PACKED_FORMATS.get(len(next(iter(texts), "")), ())
    return next((form for form in forms if all(fits(text, form) for text in texts)), None)


class Dates:
    """A cell that is no whole date is left as it is, for the encoder to reject."""

    def __init__(self, file: str, column: str, order: DateOrder | None) -> None:
        self._file, self._column, self._order = file, column, order

    def rewrite(self, block: TableBlock) -> TableBlock:
        table, cells = block.table, block.table[self._column]
        others = pc.unique(cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER_OR_ISO))))
        if not len(others):
            return block
        self._order = self._order or self._find_order(others.to_pylist(), block)
        cells = respelt(cells, others, lambda text: as_iso(text, self._order))
        return replace(block, table=with_column(table, self._column, cells))

    def _find_order(self, texts: list[str], block: TableBlock) -> DateOrder | None:
        order, unclear = date_order(texts)
        if unclear:
            line = block.lines[pc.index(block.table[self._column], unclear).as_py()]
            counted_in = block.counted_in or f"{self._file}, line"
            raise Failure(
                f'{counted_in} {line}: "{unclear}" does not show whether days or months come first in '
                f'"{self._column}". Set [files] dates = "day-first" or "month-first"'
            )
        return order


def date_order(texts: Collection[str]) -> tuple[DateOrder | None, str | None]:
    """The order that the dates show. If they show none, any one of them that needs it."""
    numbers = {text: (int(found[1]), int(found[2])) for text in texts if (found := _DAY_AND_MONTH.match(text))}
    day_first = any(second <= 12 < first for first, second in numbers.values())
    month_first = any(first <= 12 < second for first, second in numbers.values())
    if day_first != month_first:
        return "day-first" if day_first else "month-first", None
    return None, next((text for text, pair in numbers.items() if pair[0] != pair[1] and min(pair) <= 12), None)


def as_iso(text: str, order: DateOrder | None) -> str | None:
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
