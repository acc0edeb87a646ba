"""Finds the messages in Kafka's record batches, with a compiled loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import checked_kernel, checked_part


class Messages(NamedTuple):
    offsets: np.ndarray
    times: np.ndarray  # Kafka's timestamps, in seconds
    values: list[bytes | None]

    def split_at(self, offset: int) -> tuple["Messages", "Messages"]:
        cut = int(np.searchsorted(self.offsets, offset))
        return Messages(*(column[:cut] for column in self)), Messages(*(column[cut:] for column in self))  # type: ignore[arg-type]


def unpack(batches: Sequence[Any]) -> Messages:
    """Of kafka-python's record batches, each with its uncompressed records as `body()`."""
    data = b"".join([batch.body() for batch in batches])
    headers = np.array(
        [(b.records_count, b.base_offset, b.first_timestamp, b.max_timestamp, b.timestamp_type) for b in batches]
    )
    counts = headers[:, 0]
    _, base_offsets, first_times, append_times, stamped_by_broker = np.repeat(headers, counts, axis=0).T
    time_deltas, offset_deltas, starts, sizes = _find_values(np.frombuffer(data, np.uint8), counts.sum())
    milliseconds = np.where(stamped_by_broker, append_times, first_times + time_deltas)
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    values = [data[start : start + size] if size >= 0 else None for start, size in spans]
    return Messages(base_offsets + offset_deltas, milliseconds / 1000, values)


@checked_kernel
def _find_values(data: np.ndarray, count: int) -> np.ndarray:
    """Walks records in Kafka's format 2: length, attributes, time delta, offset delta, key, value, headers."""
    found = np.empty((4, count), np.int64)
    place = 0
    for record in range(count):
        length, place = _varint(data, place)
        following = place + length
        found[0, record], place = _varint(data, place + 1)
        found[1, record], place = _varint(data, place)
        key_size, place = _varint(data, place)
        found[3, record], found[2, record] = _varint(data, place + max(key_size, 0))
        place = following
    return found


@checked_part
def _varint(data: np.ndarray, place: int) -> tuple[int, int]:
    """A zigzag integer, and the place after it."""
    value = shift = 0
    while True:
        byte = int(data[place])
        value |= (byte & 0x7F) << shift
        place, shift = place + 1, shift + 7
        if byte < 0x80:
            return (value >> 1) ^ -(value & 1), place
