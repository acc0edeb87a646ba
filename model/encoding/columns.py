"""Reads a rectangle of raw values, each column by its own rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from model.encoding import keys, text, values
from model.encoding.values import BadValue

_to_json = msgspec.json.Encoder(enc_hook=str).encode


class TextColumn(NamedTuple):
    """Arrow's layout of strings: cell i is data[offsets[i]:offsets[i + 1]], and a null is empty."""

    data: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class Column:
    name: str
    kind: int
    low: float = -math.inf
    high: float = math.inf
    edges: tuple[float, ...] = ()

    @cached_property
    def seed(self) -> int:
        return keys.field_seed(self.name)

    def read(self, value: object) -> tuple[int, float | None, object]:
        """One value's key, number and object. This is the plain twin of the text kernels."""
        match self.kind:
            case text.CATEGORY:
                return keys.text_key(values.category_text(value), self.seed), None, None
            case text.BAG:
                return 0, None, [keys.text_key(member, self.seed) for member in values.category_list(value)]
            case text.CARRIED:
                return 0, None, values.category_text(value)
            case text.LABEL:
                return 0, values.parse_label(value), None
            case text.TIME:
                return 0, values.parse_time(value), None
        number = values.parse_number_between(value, self.low, self.high)
        if number is None:
            return keys.text_key("", self.seed), None, None
        bucket = keys.SCALED_BUCKET if self.kind == text.SCALED else keys.bucket_of(number, self.edges)
        return keys.bucket_key(bucket, self.seed), number, None


class Cells(NamedTuple):
    keys: np.ndarray  # uint64 [rows, columns]
    numbers: np.ndarray  # float64 [rows, columns], NaN where missing
    objects: dict[int, list[Any]]  # by column: each row's keys in a bag, or its carried text
    faults: dict[int, BadValue]  # by row: its first bad value


class ColumnReader:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = tuple(columns)
        self.names = tuple(column.name for column in columns)
        self._dotted = [(place, name) for place, name in enumerate(self.names) if "." in name]
        self._object_places = [place for place, column in enumerate(columns) if column.kind >= text.BAG]
        self._edges = np.array([edge for column in columns for edge in column.edges], np.float64)
        edge_ends = np.cumsum([len(column.edges) for column in columns])
        self._rules = np.array(
            [
                (c.kind, c.seed, c.low, c.high, end - len(c.edges), end)
                for c, end in zip(columns, edge_ends, strict=True)
            ],
            text.RULE,
        )

    def pick(self, records: Sequence[dict[str, Any]], defaults: Sequence[object] | None = None) -> list[Any]:
        """The records' values, row by row."""
        picked: list[Any] = []
        names = self.names
        for record in records:
            picked += map(record.get, names) if defaults is None else map(record.get, names, defaults)
        for place, name in self._dotted:
            for row, record in enumerate(records):
                if name not in record and (value := values.lookup(record, name)) is not values.ABSENT:
                    picked[row * len(names) + place] = value
        return picked

    def read_values(self, picked: list[Any], *, from_json: bool) -> Cells:
        # Writing the values out as one JSON list is the quickest way to get all their text into one buffer.
        data = np.frombuffer(_to_json(picked), np.uint8)
        starts, ends, odd, nulls = text.split_list(data, len(picked))
        if not from_json and nulls != picked.count(None):
            odd |= starts == ends  # a NaN was written as null
        return self._read(data, starts, ends, odd, picked.__getitem__)

    def read_text(self, columns: Sequence[TextColumn]) -> Cells:
        pieces = [column.data[column.offsets[0] : column.offsets[-1]] for column in columns]
        data = np.concatenate(pieces)
        data.flags.writeable = False  # as the JSON buffer is, so that the kernel is compiled once
        bounds = np.empty((len(columns[0].offsets), len(columns)), np.int64)
        before = 0
        for place, (column, piece) in enumerate(zip(columns, pieces, strict=True)):
            np.add(column.offsets, before - int(column.offsets[0]), out=bounds[:, place], dtype=np.int64)
            before += len(piece)
        starts, ends = bounds[:-1].ravel(), bounds[1:].ravel()
        odd = np.zeros(len(starts), np.bool_)
        return self._read(data, starts, ends, odd, lambda cell: data[starts[cell] : ends[cell]].tobytes().decode())

    def _read(
        self, data: np.ndarray, starts: np.ndarray, ends: np.ndarray, odd: np.ndarray, value_at: Callable[[int], object]
    ) -> Cells:
        width = len(self.columns)
        cell_keys, numbers = text.read_cells(data, starts, ends, odd, self._rules, self._edges)
        objects: dict[int, list[Any]] = {place: [""] * (len(starts) // width) for place in self._object_places}
        faults: dict[int, BadValue] = {}
        for cell in odd.nonzero()[0].tolist():
            row, place = divmod(cell, width)
            column = self.columns[place]
            try:
                key, number, extra = column.read(value_at(cell))
            except BadValue as bad:
                faults.setdefault(row, BadValue(bad.reason, f"{column.name}: {bad.detail}"))
                continue
            if extra is None:
                cell_keys[cell], numbers[cell] = key, number
            else:
                objects[place][row] = extra
        return Cells(cell_keys.reshape(-1, width), numbers.reshape(-1, width), objects, faults)
