"""What a format has to do, and the one way from messages to a batch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoded, Encoder, Rejection, not_an_object
from onnstream.model.encoding.reader import Cells, ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue

_PARSED_EVENTS, _PARSED_BYTES = 256, 1 << 18  # at a time, which bounds the memory of their objects

Messages = Sequence[bytes | None]


class Decoded(NamedTuple):
    """The events of a run of messages."""

    cells: Cells
    origins: np.ndarray  # for each row of cells, the index of its message
    items: np.ndarray  # and its index in that message


class Format(Protocol):
    def parse(self, message: bytes | None) -> Any:
        """The whole message as JSON would hold it, by the format's library. This is its meaning. Raises BadValue."""

    def walk(self, messages: Messages, reader: ColumnReader) -> Iterator[Decoded]:
        """A quicker way to the cells, in runs of any order. It may leave any message to `parse`."""


def encode_messages(
    messages: Messages,
    message_format: Format,
    encoder: Encoder,
    times: np.ndarray | None = None,
    offsets: np.ndarray | None = None,
) -> Encoded:
    """`times` and `offsets` are the messages' own in Kafka. The first are for events that have no time."""
    runs, is_left = [], np.ones(len(messages), np.bool_)
    for decoded in message_format.walk(messages, encoder.reader):
        runs.append(encoder.encode_cells(*decoded, times, offsets))
        is_left[decoded.origins] = False
    rejections: list[Rejection] = []
    for decoded in _parsed(messages, is_left.nonzero()[0].tolist(), message_format, encoder.reader, rejections):
        runs.append(encoder.encode_cells(*decoded, times, offsets))
    runs = runs or [Encoded(encoder.empty(), np.empty(0, np.int64), np.empty(0, np.int64), [])]
    batch = Batch.concat([run.batch for run in runs])
    origins, items = np.concatenate([run.origins for run in runs]), np.concatenate([run.items for run in runs])
    if (origins[1:] < origins[:-1]).any():
        order = np.lexsort((items, origins))
        batch, origins, items = batch[order], origins[order], items[order]
    return Encoded(batch, origins, items, sorted(rejections + [each for run in runs for each in run.rejections]))


def events_in(
    messages: Messages, origins: Iterable[int], message_format: Format, rejections: list[Rejection]
) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Parses these messages. Gives each event with its origin and item, and adds all else to `rejections`."""
    for origin in origins:
        try:
            parsed = message_format.parse(messages[origin])
        except BadValue as bad:
            rejections.append(Rejection(origin, 0, bad.reason, bad.detail))
            continue
        for item, event in enumerate(parsed if isinstance(parsed, list) else [parsed]):
            if isinstance(event, dict):
                yield event, origin, item
            else:
                rejections.append(not_an_object(origin, item, event))


def _parsed(
    messages: Messages, origins: list[int], message_format: Format, reader: ColumnReader, rejections: list[Rejection]
) -> Iterator[Decoded]:
    events = events_in(messages, origins, message_format, rejections)
    for first in events:
        run, size = [first], 0
        while len(run) < _PARSED_EVENTS and size < _PARSED_BYTES and (event := next(events, None)):
            size += len(messages[event[1]] or b"") * (event[1] != run[-1][1])
            run.append(event)
        records, *places = zip(*run, strict=True)
        yield Decoded(reader.read_records(records), *np.array(places, np.int64))


def too_large(size: int, limits: LimitSettings) -> BadValue:
    return BadValue("too_large", f"{size} bytes; [limits] event_bytes is {limits.event_bytes}")


def too_deep(limits: LimitSettings) -> BadValue:
    return BadValue("too_deep", f"nested deeper than [limits] nesting, which is {limits.nesting}")
