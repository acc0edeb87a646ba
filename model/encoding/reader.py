"""Reads a rectangle of raw values, each column by its own rule: from records, columns of text or JSON."""

import secrets
import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from onnstream.model.encoding import keys, paths, spans
from onnstream.model.encoding.cells import SMALL, count_members, read_bags, read_cells, read_plain_cells
from onnstream.model.encoding.columns import Column, TextColumn
from onnstream.model.encoding.json import syntax, tokens
from onnstream.model.encoding.json.routes import Routes
from onnstream.model.encoding.respelling import mark_respelt
from onnstream.model.encoding.spans import Spans
from onnstream.model.encoding.values import BadValue, BareNumber

_SALT = np.uint64(secrets.randbits(64) | 1)  # no caller can choose members that crowd one stretch of a hash table


class Cells(NamedTuple):
    keys: np.ndarray  # uint64 [rows, columns]
    numbers: np.ndarray  # float64 [rows, columns], NaN where missing; not set in categories and bucketed columns
    bag_sizes: np.ndarray  # int32 [rows, multi-valued columns]
    bag_keys: np.ndarray  # uint64, row by row and then column by column
    carried: np.ndarray  # object [rows, carried columns]
    found: Spans  # that they were read from
    faults: dict[int, BadValue]  # by row: its first bad value


class ColumnReader:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = tuple(columns)
        self.names = tuple(column.name for column in columns)
        self._paths = [(place, name) for place, name in enumerate(self.names) if paths.is_path(name)]
        self._spelling = columns[0].spelling
        self._kinds = kinds = np.array([column.kind for column in columns])
        self.bags, self._carried = np.flatnonzero(kinds == spans.BAG), np.flatnonzero(kinds == spans.CARRIED).tolist()
        self._edges = np.array([edge for column in columns for edge in column.edges], np.float64)
        missing_bags = [column.read(None)[2] if column.kind == spans.BAG else () for column in columns]
        self._missing_bags = np.array([key for bag in missing_bags for key in bag], np.uint64)
        self._largest_missing_bag = max(map(len, missing_bags))
        edge_runs, bag_runs = _runs([column.edges for column in columns]), _runs(missing_bags)
        rules, ranges = zip(*map(_rule, columns, edge_runs, bag_runs), strict=True)
        self._rules, self._ranges = np.array(rules, np.uint64).view(np.int64), np.array(ranges, np.float64)
        self._small_keys = np.array([_small_keys(column) for column in columns])

    @cached_property
    def routes(self) -> Routes:
        return Routes([f".{name}" for name in self.names], [column.kind == spans.BAG for column in self.columns])

    @cached_property
    def _routes_by_place(self) -> Routes:
        places = range(len(self.columns))
        return Routes([f"[{place}]" for place in places], [column.kind == spans.BAG for column in self.columns])

    def read_records(self, records: Sequence[dict[str, Any]]) -> Cells:
        rows = [list(map(record.get, self.names)) for record in records]
        for place, name in self._paths:
            for row, record in zip(rows, records, strict=True):
                if (value := paths.lookup(record, name)) is not paths.ABSENT:
                    row[place] = value
        return self.read_values(rows)

    def read_values(self, rows: list[list[Any]]) -> Cells:
        # Writing the values out as JSON is the quickest way to get all their text into one buffer.
        json, width = _JSON_WRITERS[self._spelling > 1](rows), len(self.columns)
        data, found = tokens.buffer_of(json + tokens.PADDING), np.empty((len(rows), 2), np.int64)
        tokens.find_containers(data, 0, tokens.OPEN_LIST, found)
        scanned = self._routes_by_place.scan(data, found[:, 0].copy(), len(json)).spans
        if (nulls := json.count(b"null")) and nulls != sum(row.count(None) for row in rows):
            forms, (starts, ends) = scanned.forms, scanned.bounds.T
            forms[(starts == ends) | (forms == spans.LIST)] = spans.OTHER  # a NaN may have been written as null
        return self.read_spans(scanned, lambda cell: rows[cell // width][cell % width])

    def read_text(self, columns: Sequence[TextColumn]) -> Cells:
        pieces = [column.data[column.offsets[0] : column.offsets[-1]] for column in columns]
        offsets = np.zeros((columns[0].rows + 1, len(columns)), np.int64)
        before, listed = 0, []
        for place, (column, piece) in enumerate(zip(columns, pieces, strict=True)):
            if column.lists is None:
                np.add(column.offsets, before - int(column.offsets[0]), out=offsets[:, place], dtype=np.int64)
            else:
                listed.append((place, column.offsets + np.int64(before - int(column.offsets[0])), column.lists))
            before += len(piece)
        found = Spans.empty(np.concatenate(pieces), offsets[1:].size, sum(len(own) - 1 for _, own, _ in listed))
        found.forms[:], found.bounds[:, 0], found.bounds[:, 1] = spans.TEXT, offsets[:-1].ravel(), offsets[1:].ravel()
        used = 0
        for place, own, lists in listed:
            used = found.set_lists(slice(place, None, len(columns)), own, lists, used)
        is_plain = found.data.max(initial=0) < 0x80 and not (found.data == tokens.COMMA).any()
        return self.read_spans(found, lambda cell: None, is_plain=is_plain)

    def json_values(self, json: bytes | bytearray, events: np.ndarray, found: Spans) -> Callable[[int], object]:
        """For spans that `routes` found in `json`, whose events have these bounds. It may settle a cell as NOWHERE."""
        width, forms, bounds = len(self.columns), found.forms, found.bounds

        @lru_cache(maxsize=1)
        def record(row: int) -> dict[str, Any]:
            return syntax.decode(json[events.item(row, 0) : events.item(row, 1)])

        def value_at(cell: int) -> object:
            if forms.item(cell) != spans.OTHER:
                return syntax.decode_number(json[bounds.item(cell, 0) : bounds.item(cell, 1)])
            if (value := paths.lookup(record(cell // width), self.names[cell % width])) is paths.ABSENT:
                forms[cell], value = spans.NOWHERE, None
            return value

        return value_at

    def read_spans(self, found: Spans, value_at: Callable[[int], object], *, is_plain: bool = False) -> Cells:
        """`value_at` gives the value of a cell that is neither text nor a float, where the kernels can't read it.

        `is_plain` vouches that all text is ASCII, with no decimal comma.
        """
        shape = (len(found.forms) // len(self.columns), len(self.columns))
        cell_keys, numbers, odd = np.empty(shape, np.uint64), np.empty(shape), np.zeros(len(found.forms), np.bool_)
        if len(odd):  # a learner makes an empty batch at its start, when a server may be compiling these
            left, written = np.empty(len(odd), np.int64), (cell_keys.ravel(), numbers.ravel())
            left = left[: read_plain_cells(*found[:3], self._rules, self._small_keys, *written, left)]
            rules = (self._rules, self._ranges, self._edges, self._spelling)
            read_cells(*found[:3], left, *rules, *written, odd)
        if self._spelling > 2 and not is_plain:
            mark_respelt(*found, self._kinds, odd)
        bag_sizes, bag_keys = self._read_bags(found, odd, shape[0])
        cells = Cells(cell_keys, numbers, bag_sizes, bag_keys, self._carried_text(found, odd), found, {})
        return self._read_odd(cells, odd.nonzero()[0], value_at) if odd.any() else cells

    def _read_bags(self, found: Spans, odd: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.empty((rows, len(self.bags)), np.int32)
        if not len(self.bags):
            return sizes, np.empty(0, np.uint64)
        cells = np.add.outer(np.arange(0, len(odd), len(self.columns)), self.bags).ravel()
        total, largest = count_members(*found, cells, self._largest_missing_bag)
        seen, bag_keys = np.full(2 << largest.bit_length(), -1), np.empty(total, np.uint64)
        rules = (self._rules, self._missing_bags, self._spelling)
        used = read_bags(*found, cells, *rules, seen, _SALT, odd, sizes.ravel(), bag_keys)
        odd[cells] = sizes.ravel() == 0
        return sizes, bag_keys[:used]

    def _carried_text(self, found: Spans, odd: np.ndarray) -> np.ndarray:
        width = len(self.columns)
        carried = np.empty((len(odd) // width, len(self._carried)), object)
        data = found.data.data
        for place, column in enumerate(self._carried):
            is_text = ~odd[column::width] & (found.forms[column::width] != spans.NOWHERE)
            bounds = found.bounds[column::width] * is_text[:, None]
            carried[:, place] = [str(data[start:end], "utf-8") for start, end in bounds.tolist()]
        return carried

    def _read_odd(self, cells: Cells, odd_cells: np.ndarray, value_at: Callable[[int], object]) -> Cells:
        found, width, bags = cells.found, len(self.columns), []
        data = found.data.data
        forms, (starts, ends) = found.forms[odd_cells].tolist(), found.bounds[odd_cells].T.tolist()
        for cell, form, start, end in zip(odd_cells.tolist(), forms, starts, ends, strict=True):
            row, place = divmod(cell, width)
            column = self.columns[place]
            try:
                if form == spans.NOWHERE:
                    value: object = None
                elif form == spans.TEXT:
                    value = str(data[start:end], "utf-8")
                elif form == spans.LIST and column.kind == spans.BAG:
                    value = list(found.members_from(start))
                else:
                    value = np.int64(start).view(np.float64).item() if form == spans.FLOAT else value_at(cell)
                key, number, extra = column.read(value)
            except BadValue as bad:
                cells.faults.setdefault(row, BadValue(bad.reason, f"{column.name}: {bad.detail}", column.name))
                key, number, extra = 0, None, [0] if column.kind == spans.BAG else None
            if column.kind == spans.BAG:
                bags.append(np.array(extra, np.uint64))
            elif column.kind == spans.CARRIED:
                cells.carried[row, self._carried.index(place)] = extra
            else:
                cells.keys[row, place], cells.numbers[row, place] = key, number
        if not bags:
            return cells
        sizes, added = cells.bag_sizes.ravel(), [len(bag) for bag in bags]
        bag_keys = np.insert(cells.bag_keys, sizes.cumsum()[sizes == 0].repeat(added), np.concatenate(bags))
        sizes[sizes == 0] = added
        return cells._replace(bag_keys=bag_keys)


_JSON_WRITERS = [
    msgspec.json.Encoder(
        enc_hook=lambda value: {} if isinstance(value, BareNumber) else str(value), decimal_format=form
    ).encode
    for form in ("string", "number")
]


def _runs(pieces: Sequence[Sized]) -> Iterator[tuple[int, int]]:
    return pairwise(accumulate(map(len, pieces), initial=0))


@lru_cache(maxsize=1024)
def _small_buckets(edges: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    return np.unique([keys.bucket_of(number, edges) for number in range(SMALL)], return_inverse=True)


def _small_keys(column: Column) -> np.ndarray:
    if column.kind != spans.BUCKETED:
        return np.zeros(SMALL, np.uint64)
    buckets, places = _small_buckets(column.edges)
    return np.array([keys.bucket_key(bucket, column.seed) for bucket in buckets.tolist()], np.uint64)[places]


def _rule(column: Column, edges: tuple[int, int], bag: tuple[int, int]) -> tuple[list[int], list[float | None]]:
    """A column's rows in the two tables that the kernels read."""
    is_odd_if_missing = column.kind == (spans.LABEL if column.default is None else spans.CARRIED)
    key, number = (0, None) if is_odd_if_missing else column.read(None)[:2]
    false, true = keys.text_key("false", column.seed), keys.text_key("true", column.seed)
    rule = [column.kind, *edges, *bag, bool(column.time_format), is_odd_if_missing, column.seed, key, false, true]
    return rule, [max(column.low, -sys.float_info.max), min(column.high, sys.float_info.max), number]
