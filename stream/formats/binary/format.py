"""The one way from messages of a binary schema to cells."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from onnstream.model.encoding import spans
from onnstream.model.encoding.columns import Column
from onnstream.model.encoding.paths import lookup
from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.formats.binary.plan import LISTS, NUMBERS, TEXT, TIMES, WalkPlan, Wanted
from onnstream.stream.formats.binary.reading import PADDING
from onnstream.stream.formats.binary.writing import Sheet
from onnstream.stream.formats.buffered import BufferedMessages
from onnstream.stream.formats.interface import Decoded

_MOST_KEPT_BYTES = 64 << 20
_PRINTED_BYTES = 32  # room for each cell's text, where it is printed and not found in the message


class Packed(NamedTuple):
    """Messages in one buffer. Message i is data[starts[i]:ends[i]]."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    origins: np.ndarray

    @staticmethod
    def of(messages: Sequence[Any], first_origin: int) -> "Packed":
        origins = np.arange(first_origin, first_origin + len(messages))
        if isinstance(messages, BufferedMessages):
            data, starts = messages.stretch()
            return Packed(data, starts, starts + np.maximum(messages.sizes, 0), origins)
        try:
            joined = b"".join([*messages, bytes(PADDING)])
        except TypeError:
            return Packed.of([b"" if message is None else bytes(message) for message in messages], first_origin)
        sizes = np.fromiter(map(len, messages), np.int64, len(messages))
        ends = sizes.cumsum()
        return Packed(np.frombuffer(joined, np.uint8), ends - sizes, ends, origins)

    def heads(self) -> np.ndarray:
        """The eight bytes from each message's start, as one big-endian number. They may run past its end."""
        return np.ndarray(len(self.data) - 7, ">u8", self.data, strides=(1,))[self.starts].astype(np.uint64)

    def pick(self, which: np.ndarray | slice, skip: int = 0) -> "Packed":
        """The messages that a mask or a slice picks, without their first `skip` bytes."""
        if isinstance(which, np.ndarray) and which.all():
            which = slice(None)
        return Packed(self.data, self.starts[which] + skip, self.ends[which], self.origins[which])


class Workspace:
    """Arrays that are used again for each run. New ones make bid requests a fifth slower, by their page faults."""

    def __init__(self) -> None:
        self._kept = spans.Spans.empty(np.empty(0, np.uint8), 0, 0)

    def spans_for(self, size: int, cells: int, members: int) -> spans.Spans:
        kept = self._kept
        if size > len(kept.data) or cells > len(kept.forms) or members > len(kept.members):
            wanted = zip((size, cells, members), (kept.data, kept.forms, kept.members), strict=True)
            most_size, *most = (max(count + count // 4, len(array)) for count, array in wanted)
            kept = spans.Spans.empty(np.empty(most_size, np.uint8), *most)
            if size <= _MOST_KEPT_BYTES:
                self._kept = kept
        kept.forms[:cells] = spans.NOWHERE
        return spans.Spans(kept.data[:size], kept.forms[:cells], kept.bounds[:cells], kept.members[:members])


class BinarySchema(ABC):
    """Reads the messages of one schema."""

    def __init__(self, limits: LimitSettings) -> None:
        self.limits = limits
        self._plans: WeakKeyDictionary[ColumnReader, WalkPlan] = WeakKeyDictionary()

    @abstractmethod
    def parse(self, payload: bytes) -> Any:
        """The message as JSON would hold it, by the format's library. Raises BadValue."""

    @abstractmethod
    def _make_plan(self, wanted: Wanted) -> WalkPlan: ...

    @abstractmethod
    def _fill(self, plan: WalkPlan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
        """Fills a row of the sheet for each message that it is sure of, and says which those are."""

    def walk(self, packed: Packed, reader: ColumnReader, workspace: Workspace) -> Iterator[Decoded]:
        """The messages that the walk is sure of, if there are any. The others are for `parse`."""
        if reader not in self._plans:
            self._plans[reader] = self._make_plan(Wanted.root(reader.names, [_takes(c) for c in reader.columns]))
        plan, width = self._plans[reader], len(reader.names)

        # The data holds the plan's texts, the messages, and then what is printed. A member takes at least a byte.
        cells, start, end = len(packed.starts) * width, len(plan.texts), len(plan.texts) + len(packed.data)
        members = len(packed.data) if len(reader.bags) else 0
        found = workspace.spans_for(end + _PRINTED_BYTES * (cells + 8) + 4 * members, cells, members)
        found.data[:start], found.data[start:end] = plan.texts, packed.data
        sheet = (*found, np.array([end, 0]))
        sure = packed.pick(self._fill(plan, sheet, packed.starts + start, packed.ends + start, width))
        if not (rows := len(sure.origins)):
            return

        @lru_cache(maxsize=1)
        def record(row: int) -> Any:
            return self.parse(sure.data[sure.starts[row] : sure.ends[row]].tobytes())

        def value_at(cell: int) -> object:
            return lookup(record(cell // width), reader.names[cell % width])

        found = found._replace(forms=found.forms[: rows * width], bounds=found.bounds[: rows * width])
        yield Decoded(reader.read_spans(found, value_at), sure.origins, np.zeros(rows, np.int64))


def _takes(column: Column) -> int:
    if column.kind in (spans.CATEGORY, spans.CARRIED) or column.time_format:
        return TEXT
    return LISTS if column.kind == spans.BAG else TIMES if column.kind == spans.TIME else NUMBERS
