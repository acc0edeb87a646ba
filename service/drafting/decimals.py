"""Finds the decimal mark of a CSV or TSV, or guesses it, so that the reader need not."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from onnstream.service.drafting.amounts import is_named_like_a_version
from onnstream.service.drafting.lists import are_lists, are_sizes
from onnstream.stream.files.decimals import OTHER_MARK, Decimals
from onnstream.stream.files.records import is_blank

_LOOSE_NUMBER = re.compile(r"[-+]?\d+([.,'\u2019\s]\d{3})*([.,]\d+)?([eE][-+]?\d+)?")
_UNCLEAR = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}").fullmatch
GUESS = "a guess"


class PlainNumbers(NamedTuple):
    columns: dict[str, list[Any]]  # those that look like numbers, as `train` would read them if listed as such
    grouped: frozenset[str] = frozenset()  # in which the file set thousands apart
    mark: tuple[str, str] | None = None  # for [files] decimal, with its reason


def plain_numbers(columns: dict[str, list[Any]], origin: str, separator: str, stated: str | None) -> PlainNumbers:
    raw = {name: cells for name, cells in columns.items() if _looks_like_numbers(name, cells)}
    if not raw:
        return PlainNumbers({})
    table = pa.table({name: pa.array(cells, pa.string()) for name, cells in raw.items()})
    decimals = Decimals(origin, separator, stated, raw)
    plain = decimals.rewrite(table).to_pydict()
    unclear, mark = next(_unclear_numbers(raw, separator), None), None
    if unclear and not decimals.mark:
        cell, guess = unclear
        meaning = cell.replace(OTHER_MARK[guess], "").replace(",", ".")
        mark = guess, f'{GUESS}, by which {cell} is {meaning}. If it is not, write "{OTHER_MARK[guess]}"'
        plain = Decimals(origin, separator, guess, raw).rewrite(table).to_pydict()
    elif not stated and decimals.mark and (unclear or decimals.mark == ","):
        mark = decimals.mark, "as the sample shows"  # perhaps in a column that `train` will not read
    grouped = (name for name in raw if any(a and len(a) > len(b) for a, b in zip(raw[name], plain[name], strict=True)))
    return PlainNumbers(plain, frozenset(grouped), mark)


def _unclear_numbers(columns: dict[str, list[Any]], separator: str) -> Iterator[tuple[str, str]]:
    """Each with the likelier decimal mark. 1.036 beside 950 is a count, and beside 2.500 alone it is a fraction."""
    for cells in columns.values():
        texts = list(filter(None, dict.fromkeys(cells)))
        if cell := next(filter(_UNCLEAR, texts), None):
            has_small_counts = any(text.isdigit() and len(text) in (2, 3) for text in texts)
            if "," in cell:
                yield cell, "," if separator == ";" and not has_small_counts else "."
            elif separator == ";" or (separator != "," and has_small_counts):
                yield cell, "," if has_small_counts else "."


def _looks_like_numbers(name: str, cells: list[Any]) -> bool:
    """Those with a mark in them, that is. Words such as NA may stand among them."""
    if not set(map(type, cells)) <= {str, type(None)} or is_named_like_a_version(name):
        return False
    counts = Counter(cells)
    numbers = [cell for cell in counts if cell and _LOOSE_NUMBER.fullmatch(cell)]
    if all(map(str.isdigit, numbers)):
        return False
    filled = Counter({cell: count for cell, count in counts.items() if not is_blank(cell)})
    are_numbers = sum(counts[cell] for cell in numbers) >= 0.9 * filled.total()
    return are_numbers and not are_sizes(name, filled) and not are_lists(name, filled)
