"""The names of all columns as one automaton, so that a scan looks each key of an event up once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnstream.model.encoding import paths
from onnstream.model.encoding.json import flat, scanning
from onnstream.model.encoding.json.scanning import FOUND, MEMBER, NO_OUTPUT, NO_STOP, REFUSED, SINGLE, WHOLE_BAG
from onnstream.model.encoding.spans import OTHER, Spans
from onnstream.model.encoding.xxh64 import P1, P2

_MOST_STRANGERS = 256
_MOST_MEMBERS = 1 << 21  # the lists that find no room are left to Python
_WORD = (1 << 64) - 1
_NO_CELLS = np.empty(0, np.bool_)


class _Seeker(NamedTuple):
    """A column on its way to its value."""

    column: int
    rest: str
    role: int


class Stranger(NamedTuple):
    """A key that leads to no column."""

    stop: int
    key: bytes
    is_nested: bool  # it holds an object, or a list of them


class Scanned(NamedTuple):
    spans: Spans
    depths: np.ndarray  # for each event, its levels
    top_keys: np.ndarray  # and the count of its outermost keys
    strangers: list[Stranger]  # distinct, and the first few hundred only


class Routes:
    def __init__(self, rests: Sequence[str], is_bag: Sequence[bool]) -> None:
        self._width, self._has_bags = len(rests), any(is_bag)
        self._levels = 2 + max((rest.count(".") + rest.count("[") for rest in rests), default=0)
        self.are_flat = not self._has_bags and all(rest[0] == "." and not paths.is_path(rest[1:]) for rest in rests)
        self.places: list[str] = []  # for each stop, a path to it
        self.keys: list[dict[str, list[int]]] = []  # and the columns behind each of its keys
        self._numbers: dict[tuple[_Seeker, ...], int] = {}
        self._waiting: list[list[_Seeker]] = []
        self._stop_of([_Seeker(at, rest, WHOLE_BAG if is_bag[at] else SINGLE) for at, rest in enumerate(rests)], "")

        under = _columns_under(rests, is_bag)
        self._has_paths = bool(under)

        stops, outputs, edges = [], [], []
        claims: list[int] = []
        claim_numbers: dict[tuple[int, int], int] = {}
        for stop, seekers in enumerate(self._waiting):
            by_key, by_index, each = _onward(seekers)
            place = self.places[stop]
            self.keys.append({key: [seeker.column for seeker in onward] for key, onward in by_key.items()})
            for key, onward in by_key.items():
                first = len(claims)
                claims += [claim_numbers.setdefault((stop, seeker.column), len(claim_numbers)) for seeker in onward]
                last = len(claims)
                claims += () if stop else under.get(key, ())
                only = onward[0].column if [seeker[1:] for seeker in onward] == [("", SINGLE)] else -1
                to_stop = self._stop_of(onward, f"{place}.{key}")
                edges.append((_key_mark(stop, key), to_stop, first, last, only, claims[first], len(claims)))
            for index, onward in by_index.items():
                to_stop = self._stop_of(onward + each, f"{place}[{index}]")
                edges.append((_index_mark(stop, index), to_stop, 0, 0, -1, 0, 0))
            each_stop = self._stop_of(each, f"{place}[*]") if each else NO_STOP
            first_output = NO_OUTPUT
            for column, _, role in (seeker for seeker in seekers if not seeker.rest):
                outputs.append((column, role, first_output))
                first_output = len(outputs) - 1
            stops.append((first_output, each_stop))
        self._claim_count = len(claim_numbers)
        self._tables = (
            np.array(stops, np.int64),
            np.array(outputs, np.int64).reshape(-1, 3),
            _hash_table(edges),
            np.array(claims, np.int64),
        )

    def _stop_of(self, seekers: list[_Seeker], place: str) -> int:
        stop = self._numbers.setdefault(tuple(sorted(seekers)), len(self._numbers))
        if stop == len(self._waiting):
            self._waiting.append(seekers)
            self.places.append(place)
        return stop

    def none_replaced(self, events: int) -> np.ndarray:
        """bool [cells], for `scan` to mark those that lie under a key of their event. Empty where none can."""
        return np.zeros(events * self._width, np.bool_) if self._has_paths else _NO_CELLS

    def scan(
        self,
        data: np.ndarray,
        starts: np.ndarray,
        size: int,
        *,
        with_strangers: bool = False,
        replaced: np.ndarray = _NO_CELLS,
    ) -> Scanned:
        """The events at `starts` must be valid JSON, and hold `size` bytes or fewer in all."""
        spans = Spans.empty(data, len(starts) * self._width, min(size // 2, _MOST_MEMBERS) * self._has_bags)
        shapes = np.empty((len(starts), 3), np.int64)
        table = np.full((2 * _MOST_STRANGERS * with_strangers, 5), NO_STOP)
        claimed, stack = np.full(self._claim_count + 1, -1), np.empty((self._levels, 3), np.int64)
        scanning.scan(data, starts, *self._tables, claimed, stack, *spans[1:], shapes, table, replaced)
        if shapes[:, scanning.IS_DOUBTFUL].any():
            spans.forms.reshape(len(starts), -1)[shapes[:, scanning.IS_DOUBTFUL] == 1] = OTHER
        strangers = []
        if with_strangers:
            text, found = data.data, table[table[:, scanning.TO_STOP] != NO_STOP].tolist()
            strangers = [Stranger(stop, bytes(text[start:end]), nested == 1) for _, stop, start, end, nested in found]
        return Scanned(spans, shapes[:, scanning.DEPTH], shapes[:, scanning.KEYS], strangers)

    def scan_flat(
        self, data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, most_bytes: int
    ) -> tuple[Spans, np.ndarray]:
        """The spans of those among any messages that flat.py is sure of, and their places. Only for flat routes."""
        found, taken = Spans.empty(data, len(starts) * self._width, 0), np.empty(len(starts), np.int64)
        rows = flat.scan_flat(data, starts, sizes, most_bytes, *self._tables[:3], found.forms, found.bounds, taken)
        cells = rows * self._width
        return found._replace(forms=found.forms[:cells], bounds=found.bounds[:cells]), taken[:rows]


def _columns_under(rests: Sequence[str], is_bag: Sequence[bool]) -> dict[str, list[int]]:
    """By outermost key."""
    names = {column: rest[1:] for column, rest in enumerate(rests) if rest.startswith(".")}
    bags, under = {name: is_bag[column] for column, name in names.items()}, defaultdict(list)
    for column, name in names.items():
        for key in paths.keys_over(name, bags):
            under[key].append(column)
    return under


def _onward(seekers: list[_Seeker]) -> tuple[dict[str, list[_Seeker]], dict[int, list[_Seeker]], list[_Seeker]]:
    """Who goes on from a stop: by each key, by each index, and into every member of a list."""
    by_key, by_index, each = defaultdict(list), defaultdict(list), []
    for column, rest, role in seekers:
        if rest.startswith("."):
            for key, after in paths.next_keys(rest):
                by_key[key].append(_Seeker(column, after, role))
        elif rest:
            index, after = paths.next_index(rest)
            if index == paths.EACH:
                each.append(_Seeker(column, after, FOUND if role in (WHOLE_BAG, FOUND) else REFUSED))
            else:
                by_index[index].append(_Seeker(column, after, role))
        elif role in (WHOLE_BAG, FOUND):
            each.append(_Seeker(column, "", MEMBER))
    return by_key, by_index, each


def _mixed(mark: int, word: int) -> int:
    mark = (mark ^ word) * int(P1) & _WORD
    return mark ^ mark >> 32


def _key_mark(stop: int, key: str) -> int:
    """The scan knows a key by this hash of 64 bits, as the model knows a value by one."""
    text = key.encode()
    mark = (stop << 32 | len(text) + 1) * int(P2) & _WORD
    for start in range(0, len(text) + 1, 8):
        mark = _mixed(mark, int.from_bytes(text[start : start + 8], "little"))
    return mark


def _index_mark(stop: int, index: int) -> int:
    return _mixed((stop << 32) * int(P2) & _WORD, index)


def _hash_table(edges: list[tuple[int, int, int, int, int, int, int]]) -> np.ndarray:
    """Sparse, since only an edge in its own slot is found the quickest way."""
    table = np.zeros((max(4096, 4 << len(edges).bit_length()), scanning.EDGE_SIZE), np.int64)
    table[:, [scanning.TO_STOP, scanning.ONLY_COLUMN]] = NO_STOP
    for mark, *edge in edges:
        slot = mark % len(table)
        while table[slot, scanning.TO_STOP] != NO_STOP:
            slot = (slot + 1) % len(table)
        table[slot, : 1 + len(edge)] = np.array([np.uint64(mark).view(np.int64), *edge])
    return table
