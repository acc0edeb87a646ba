"""Finds the messages in Kafka's record batches, with a compiled loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.kernels.compiling import kernel
from onnstream.stream.formats.binary.reading import read_zigzag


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
    time_deltas, offset_deltas, sizes, starts = found = np.empty((4, counts.sum()), np.int64)
    if not _find_values(np.frombuffer(data, np.uint8), found):
        raise Failure(f"Kafka sent a damaged batch of records, at or after offset {batches[0].base_offset}")
    milliseconds = np.where(stamped_by_broker, append_times, first_times + time_deltas)
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    values = [data[start : start + size] if size >= 0 else None for start, size in spans]
    return Messages(base_offsets + offset_deltas, milliseconds / 1000, values)


@kernel
def _find_values(data: np.ndarray, found: np.ndarray) -> bool:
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
    return True
