"""JSON: each message is an object, or an array of them."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from onnstream.model.encoding import spans
from onnstream.model.encoding.encoder import Rejection, not_an_object
from onnstream.model.encoding.json import syntax, tokens
from onnstream.model.encoding.reader import Cells, ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.interface import Decoded

_RUN = 4096  # events scanned at a time, which bounds the memory of their cells
_PLAIN_RUN = 256  # events decoded at a time, so that their objects stay in the processor's cache
_FRAME_BYTES = 5  # a schema registry's: a zero, and the schema's ID


@dataclass(frozen=True)
class PlainJsonFormat:
    """Builds each message's objects. It is the twin of JsonFormat, and says what is wrong with a bad message."""

    limits: LimitSettings

    def decode(self, messages: Sequence[bytes | None], reader: ColumnReader) -> Iterator[Decoded]:
        records, places, rejections = [], [], []
        for origin, message in enumerate(messages):
            try:
                decoded = self.parse(message)
            except BadValue as bad:
                rejections.append(Rejection(origin, 0, bad.reason, bad.detail))
                continue
            for item, record in enumerate(decoded) if type(decoded) is list else ((0, decoded),):
                if type(record) is dict:
                    records.append(record)
                    places.append((origin, item))
                else:
                    rejections.append(not_an_object(origin, item, record))
                if len(records) == _PLAIN_RUN:
                    yield _read(reader, records, places, rejections)
                    records, places, rejections = [], [], []
        yield _read(reader, records, places, rejections)

    def parse(self, message: bytes | None) -> Any:
        if not message:
            raise BadValue("empty", "the message has no value")
        if len(message) > self.limits.event_bytes:
            raise BadValue("too_large", f"{len(message)} bytes; [limits] event_bytes is {self.limits.event_bytes}")
        if message[0] == 0 and len(message) >= _FRAME_BYTES:
            raise BadValue("not_json", "the message is framed for a schema registry; set [kafka] schema_registry")
        if tokens.nesting_depth(message) > self.limits.nesting:
            raise self._too_deep()
        try:
            return syntax.decode(message)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            hint = "; for Avro or Protobuf, set [kafka] schema_file" * _looks_binary(message)
            # msgspec's words are fixed, and give a position. Python's would quote a byte.
            fault = "the message is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
            raise BadValue("not_json", f"{fault}{hint}") from None

    _parse = parse

    def _too_deep(self) -> BadValue:
        return BadValue("too_deep", f"nested deeper than [limits] nesting, which is {self.limits.nesting}")


def _read(
    reader: ColumnReader, records: list[dict[str, Any]], places: list[tuple[int, int]], rejections: list[Rejection]
) -> Decoded:
    origins, items = np.array(places, np.int64).reshape(-1, 2).T
    return Decoded(reader.read_records(records), origins, items, rejections)


def _looks_binary(message: bytes) -> bool:
    start = message[:100].decode(errors="replace")
    return not start.lstrip().startswith(('{"', "[{")) and (
        "\ufffd" in start or not "".join(start.split()).isprintable()
    )


class JsonFormat(PlainJsonFormat):
    """Builds no objects: a library judges each message, and a kernel scans those that pass."""

    def decode(self, messages: Sequence[bytes | None], reader: ColumnReader) -> Iterator[Decoded]:
        scanned = np.zeros(len(messages), np.bool_)
        for first in range(0, len(messages), _RUN):
            joined, sizes, valid = self._join_valid(messages[first : first + _RUN])
            # The scan rewrites escaped text where it lies, and Python may have to read an event afterwards.
            data, json = np.frombuffer(joined, np.uint8), joined.copy() if tokens.BACKSLASH in joined else joined
            events, origins, items = self._find_events(json, data, sizes)
            origins = first + valid[origins]
            scanned[origins] = True
            for run in (slice(start, start + _RUN) for start in range(0, len(events), _RUN)):
                yield Decoded(self._scan(reader, json, data, events[run]), origins[run], items[run], [])
        others = np.flatnonzero(~scanned)
        if len(others) or not len(messages):
            for cells, origins, items, rejections in super().decode([messages[at] for at in others.tolist()], reader):
                moved = [rejection._replace(origin=int(others[rejection.origin])) for rejection in rejections]
                yield Decoded(cells, others[origins], items, moved)

    def _join_valid(self, messages: Sequence[Any]) -> tuple[bytearray, np.ndarray, np.ndarray]:
        """The valid messages end to end, their sizes, and their places among all."""
        with suppress(TypeError, ValueError, RecursionError):
            sizes = np.fromiter(map(len, messages), np.int64, len(messages))
            if sizes.max() <= self.limits.event_bytes:
                deque(map(syntax.check_syntax, messages), 0)
                json = bytearray().join([*messages, tokens.PADDING])
                if np.frombuffer(json, np.uint8).max() < 128 or json.decode():
                    return json, sizes, np.arange(len(messages))
        valid = [place for place, message in enumerate(messages) if self._is_valid(message)]
        kept = [messages[place] for place in valid]
        return (
            bytearray().join([*kept, tokens.PADDING]),
            np.fromiter(map(len, kept), np.int64),
            np.array(valid, np.int64),
        )

    def _is_valid(self, message: bytes | None) -> bool:
        if message and len(message) <= self.limits.event_bytes:
            try:
                syntax.check_loosely(message)
            except (ValueError, RecursionError):
                return False
            return True
        return False

    def _find_events(self, json: bytearray, data: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each event's bounds, message and item. A message that isn't wholly events within the limits gives none."""
        ends = sizes.cumsum()
        events = np.column_stack([ends - sizes, ends])
        is_object = data[events[:, 0]] == tokens.OPEN_OBJECT
        if is_object.all():
            return events, np.arange(len(events)), np.zeros(len(events), np.int64)
        pieces = []
        for start, end in events.tolist():
            start = end - len(json[start:end].lstrip())
            found, count = np.array([[start, end]]), int(json[start] == tokens.OPEN_OBJECT)
            if json[start] == tokens.OPEN_LIST:
                found = np.empty(((end - start) // 3, 2), np.int64)
                count, depth = tokens.find_containers(data, start, tokens.OPEN_OBJECT, found)
                count = max(count, 0) * (depth < self.limits.nesting)
            pieces.append(found[:count].copy())
        counts = np.fromiter(map(len, pieces), np.int64)
        items = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return np.concatenate(pieces), np.arange(len(pieces)).repeat(counts), items

    def _scan(self, reader: ColumnReader, json: bytearray, data: np.ndarray, events: np.ndarray) -> Cells:
        found, depths, _, _ = reader.routes.scan(data, events[:, 0].copy(), events[-1, 1] - events[0, 0])
        too_deep = np.flatnonzero(depths > self.limits.nesting)
        found.forms.reshape(len(events), -1)[too_deep] = spans.NOWHERE
        cells = reader.read_spans(found, reader.json_values(json, events, found))
        cells.faults.update(dict.fromkeys(too_deep.tolist(), self._too_deep()))
        return cells
