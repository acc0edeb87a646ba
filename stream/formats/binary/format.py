"""The one way from messages of a binary schema to cells."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from model.encoding import spans
from model.encoding.columns import Column
from model.encoding.paths import lookup
from model.encoding.reader import ColumnReader
from model.encoding.settings import LimitSettings
from model.encoding.values import BadValue
from stream.formats.binary.plan import LISTS, NUMBERS, TEXT, TIMES, Place, Plan
from stream.formats.binary.writing import Sheet
from stream.formats.interface import Decoded

_PRINTED_BYTES = 32  # room for each cell's text, where it is printed and not found in the message


class Packed(NamedTuple):
    """Messages in one buffer. Message i is data[starts[i]:ends[i]]."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    origins: np.ndarray

    @staticmethod
    def of(messages: Sequence[bytes | None], first_origin: int = 0) -> "Packed":
        present: Any = messages if all(messages) else [message or b"" for message in messages]
        sizes = np.fromiter(map(len, present), np.int64, len(present))
        ends = np.cumsum(sizes)
        data = np.frombuffer(b"".join(present), np.uint8)
        return Packed(data, ends - sizes, ends, first_origin + np.arange(len(sizes)))

    def pick(self, which: np.ndarray | slice, skip: int = 0) -> "Packed":
        """Some of the messages, without their first `skip` bytes."""
        return Packed(self.data, self.starts[which] + skip, self.ends[which], self.origins[which])


class BinarySchema(ABC):
    """Reads the messages of one schema."""

    def __init__(self, limits: LimitSettings) -> None:
        self.limits = limits
        self._plans: dict[tuple[tuple[str, ...], tuple[int, ...]], Plan] = {}

    @abstractmethod
    def parse(self, payload: bytes) -> Any:
        """The message as JSON would hold it, by the format's library. Raises BadValue."""

    @abstractmethod
    def _make_plan(self, place: Place) -> Plan: ...

    @abstractmethod
    def _walk(self, plan: Plan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
        """Fills a row of the sheet for each message that it is sure of, and says which those are."""

    def decode(self, packed: Packed, reader: ColumnReader) -> Iterator[Decoded]:
        """The messages that the walk is sure of, if there are any. The others are for `parse`."""
        wanted = (reader.names, tuple(map(_takes, reader.columns)))
        if wanted not in self._plans:
            self._plans[wanted] = self._make_plan(Place.root(*wanted))
        plan, width = self._plans[wanted], len(reader.names)

        cells, start, end = len(packed.starts) * width, len(plan.texts), len(plan.texts) + len(packed.data)
        list_room = len(packed.data) if LISTS in wanted[1] else 0
        data = np.empty(end + _PRINTED_BYTES * (cells + 8) + 4 * list_room, np.uint8)
        data[:start], data[start:end] = plan.texts, packed.data
        found = spans.Spans.empty(data, cells, list_room)
        sheet = (data, found.forms, found.bounds, found.members, np.array([end, 0]))
        sure = packed.pick(self._walk(plan, sheet, packed.starts + start, packed.ends + start, width))
        if not (rows := len(sure.origins)):
            return

        @lru_cache(maxsize=1)
        def record(row: int) -> Any:
            return self.parse(sure.data[sure.starts[row] : sure.ends[row]].tobytes())

        def value_at(cell: int) -> object:
            return lookup(record(cell // width), reader.names[cell % width])

        found = found._replace(forms=found.forms[: rows * width], bounds=found.bounds[: rows * width])
        yield Decoded(reader.read_spans(found, value_at), sure.origins, np.zeros(rows, np.int64), [])


def _takes(column: Column) -> int:
    if column.kind in (spans.CATEGORY, spans.CARRIED) or column.time_format:
        return TEXT
    return LISTS if column.kind == spans.BAG else TIMES if column.kind == spans.TIME else NUMBERS


def too_deep(limits: LimitSettings) -> BadValue:
    return BadValue("too_deep", f"nested deeper than [limits] nesting, which is {limits.nesting}")
