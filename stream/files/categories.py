"""Mends the categories that a tool has written as floating-point numbers, and finds those that it has rounded."""

import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.encoding.values import category_text
from onnstream.stream.files.columns import holds, matching, respelt, with_column

EXACT_IN_DOUBLE, EXACT_IN_FLOAT = 2**53, 2**24
# With neither a point nor a plus, as in 7e535333, it may well be a hash.
AS_FLOAT = r"\d\.\d+[eE]\+?\d|\d[eE]\+\d|\d{16}\.0"

_WITH_EXPONENT = re.compile(r"-?(?P<digits>\d\.\d{1,30}|\d(?=[eE]\+))(?P<mark>[eE]\+?)(?P<exponent>\d{1,3})").fullmatch
_LONG_WITH_POINT = re.compile(r"-?\d{16,30}\.0+").fullmatch


class Categories:
    """Rewrites the columns of one file that are configured as `categorical` or `multi_valued`."""

    def __init__(self, single: Collection[str], lists: Collection[str]) -> None:
        self._single, self._lists = single, lists
        self._with_bars: set[str] = set()

    def rewrite(self, table: pa.Table) -> pa.Table:
        for name, cells in zip(table.column_names, table.columns, strict=True):
            if cells.type != pa.string():
                continue
            if name in self._single and len(floats := written_as_floats(cells)):
                table = with_column(table, name, respelt(cells, floats, _in_full))
            if name in self._lists and (name in self._with_bars or holds(cells, b"|")):
                # Beside a|b, the cell "Food, Drink" is a list of one.
                self._with_bars.add(name)
                table = with_column(table, name, pc.replace_substring_regex(cells, r"^([^|\[{(]*[,;][^|]*)$", r"\1|"))
        return table


def written_as_floats(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return matching(cells, AS_FLOAT) if holds(cells, b".", b"+") else cells[:0]


def _in_full(text: str) -> str | None:
    """None if digits may have been lost. Java's 1.2345678E7 and R's 1e+05 are exact, and Excel's 1.2E+11 is not."""
    if not (found := _WITH_EXPONENT(text)) or abs(float(text)) >= EXACT_IN_DOUBLE:
        return None
    digits = len(found["digits"].replace(".", ""))
    is_exact = digits > int(found["exponent"]) or "+" not in found["mark"] or (found["mark"] == "e+" and digits <= 3)
    return category_text(float(text)) if is_exact else None


def rounded_id(values: Iterable[Any]) -> str | None:
    """One of these values that will not match the ID that it stands for, if there is any."""
    with_points = []
    for value in _members(values):
        if isinstance(value, float) and EXACT_IN_DOUBLE <= abs(value) < float("inf"):
            return repr(value)
        if isinstance(value, str) and _WITH_EXPONENT(value) and ("+" in value or abs(float(value)) >= EXACT_IN_DOUBLE):
            return value
        if isinstance(value, str) and _LONG_WITH_POINT(value) and abs(Decimal(value)) > EXACT_IN_DOUBLE:
            with_points.append(value)
    # A database's decimals are written so too, but few of those happen to be doubles.
    are_doubles = all(Decimal(text) in (Decimal(float(text)), Decimal(repr(float(text)))) for text in with_points)
    return with_points[0] if with_points and are_doubles else None


def _members(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list) else (value,)
