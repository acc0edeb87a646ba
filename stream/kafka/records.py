"""Finds the messages in Kafka's record batches, with a compiled loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.kernels.compiling import kernel, part
from onnstream.stream.formats.binary.reading import read_zigzag
from onnstream.stream.formats.buffered import PADDING, BufferedMessages
from onnstream.stream.formats.frames import SCHEMA_HEADERS, Headed

_NAMES = np.frombuffer(bytearray("".join(SCHEMA_HEADERS), "ascii"), np.uint8)
_NAME_BOUNDS = np.cumsum([0, *map(len, SCHEMA_HEADERS)])


class RecordBatch(NamedTuple):
    body: memoryview  # its records, uncompressed
    records: int
    base_offset: int
    first_milliseconds: int
    last_milliseconds: int
    is_stamped_by_broker: int


class Messages(NamedTuple):
    offsets: np.ndarray
    times: np.ndarray  # Kafka's timestamps, in seconds
    values: Sequence[bytes | None]  # each is Headed where a header may name its schema

    def split_at(self, offset: int) -> tuple["Messages", "Messages"]:
        cut = int(np.searchsorted(self.offsets, offset))
        return Messages(*(column[:cut] for column in self)), Messages(*(column[cut:] for column in self))  # type: ignore[arg-type]

    def after(self, count: int) -> "Messages":
        return Messages(self.offsets[count:], self.times[count:], self.values[count:])

    def followed_by(self, later: "Messages") -> "Messages":
        values = [*self.values, *later.values]
        return Messages(np.append(self.offsets, later.offsets), np.append(self.times, later.times), values)

    def value_at(self, offset: int) -> bytes | None:
        return self.values[int(self.offsets.searchsorted(offset))]


def unpack(batches: Sequence[RecordBatch]) -> Messages:
    bodies, *headers = zip(*batches, strict=True)
    buffer, counts = bytearray().join([*bodies, PADDING]), np.array(headers[0])
    base_offsets, first_times, append_times, stamped_by_broker = np.repeat(headers[1:], counts, axis=1)
    time_deltas, offset_deltas, sizes, starts = found = np.empty((4, len(base_offsets)), np.int64)
    named = np.full((len(base_offsets), len(SCHEMA_HEADERS), 2), -1, np.int64)
    if not _find_values(np.frombuffer(buffer, np.uint8)[: -len(PADDING)], found, _NAMES, _NAME_BOUNDS, named):
        raise Failure(f"Kafka sent a damaged batch of records, at or after offset {batches[0].base_offset}")
    milliseconds = np.where(stamped_by_broker, append_times, first_times + time_deltas)
    values: Sequence[bytes | None] = BufferedMessages(buffer, starts, sizes)
    if named.max(initial=-1) >= 0:
        values = _with_headers(list(values), bytes(buffer), named)
    return Messages(base_offsets + offset_deltas, milliseconds / 1000, values)


def _with_headers(values: list[bytes | None], data: bytes, named: np.ndarray) -> list[bytes | None]:
    records, names = np.nonzero(named[:, :, 0] >= 0)
    for record, name, (start, end) in zip(
        records.tolist(), names.tolist(), named[records, names].tolist(), strict=True
    ):
        if (value := values[record]) is None:
            continue
        if not isinstance(value, Headed):
            value = values[record] = Headed(value)
            value.headers = {}
        value.headers[SCHEMA_HEADERS[name]] = data[start:end]
    return values


@kernel
def _find_values(data: np.ndarray, found: np.ndarray, names: np.ndarray, bounds: np.ndarray, named: np.ndarray) -> bool:
    """Walks records in Kafka's format 2: length, attributes, time delta, offset delta, key, value, headers."""
    end = 0
    for record in range(found.shape[1]):
        length, at = read_zigzag(data, end, len(data))
        if at < 0 or not 0 < length <= len(data) - at:
            return False
        end = at + length
        found[0, record], at = read_zigzag(data, at + 1, end)
        found[1, record], at = read_zigzag(data, at, end)
        key_size, at = read_zigzag(data, at, end)
        found[2, record], at = read_zigzag(data, at + max(key_size, 0), end)
        found[3, record] = at
        if at < 0 or found[2, record] > end - at:
            return False
        count, at = read_zigzag(data, at + max(found[2, record], 0), end)
        if count > 0:
            _find_headers(data, at, end, names, bounds, named[record])
    return True


@part
def _find_headers(
    data: np.ndarray, at: int, end: int, names: np.ndarray, bounds: np.ndarray, named: np.ndarray
) -> None:
    """For each of the names, where the value of its last header starts and ends."""
    while at < end:
        key_size, key = read_zigzag(data, at, end)
        if key < 0 or not 0 <= key_size <= end - key:
            return
        size, start = read_zigzag(data, key + key_size, end)
        if start < 0 or size > end - start:
            return
        at = start + max(size, 0)
        for name in range(len(named)):
            is_same = bounds[name + 1] - bounds[name] == key_size
            for place in range(key_size * is_same):
                is_same &= data[key + place] == names[bounds[name] + place]
            if is_same:
                named[name, 0], named[name, 1] = start, at
