"""JSON: each message is an object, or an array of them."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnstream.model.encoding import spans
from onnstream.model.encoding.json import syntax, tokens
from onnstream.model.encoding.reader import Cells, ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.buffered import BufferedMessages
from onnstream.stream.formats.frames import ID_BYTES
from onnstream.stream.formats.interface import Decoded, Messages, too_deep, too_large

_RUN = 4096  # events scanned at a time, which bounds the memory of their cells


class NeedsSchema(BadValue):
    """A binary message. Its advice is for a topic that has no registry."""

    def __init__(self, detail: str) -> None:
        super().__init__("not_json", detail)


@dataclass(frozen=True)
class JsonFormat:
    limits: LimitSettings

    def parse(self, message: bytes | None) -> Any:
        if not message:
            raise BadValue("empty", "the message has no value")
        if len(message) > self.limits.event_bytes:
            raise too_large(len(message), self.limits)
        if message[0] == 0 and len(message) >= ID_BYTES:
            raise NeedsSchema("the message is framed for a schema registry; set [kafka] schema_registry")
        if tokens.nesting_depth(message) > self.limits.nesting:
            raise too_deep(self.limits)
        try:
            return syntax.decode(message)
        except ValueError as error:
            # msgspec's words are fixed, and give a position. Python's would quote a byte.
            fault = "the message is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
            if _looks_binary(message):
                raise NeedsSchema(f"{fault}; for Avro or Protobuf, set [kafka] schema_file") from None
            raise BadValue("not_json", str(fault)) from None

    def walk(self, messages: Messages, reader: ColumnReader) -> Iterator[Decoded]:
        """Builds no objects. Flat events are checked and scanned in the buffer in which they came."""
        for first in range(0, len(messages), _RUN):
            run = messages[first : first + _RUN]
            origins = np.arange(first, first + len(run))
            if isinstance(run, BufferedMessages) and reader.routes.are_flat:
                cells, taken = self._scan_flat(run, reader)
                if len(taken):
                    yield Decoded(cells, origins[taken], np.zeros(len(taken), np.int64))
                if len(taken) == len(run):
                    continue
                left = np.delete(np.arange(len(run)), taken)
                run, origins = run.pick(left), origins[left]
            yield from self._walk_checked(list(run), origins, reader)

    def is_valid(self, message: bytes | None) -> bool:
        try:
            return bool(message and len(message) <= self.limits.event_bytes and syntax.checked(message))
        except (ValueError, RecursionError):
            return False

    def _scan_flat(self, messages: BufferedMessages, reader: ColumnReader) -> tuple[Cells, np.ndarray]:
        """The cells of the messages that it is sure of, and their places."""
        data = np.frombuffer(messages.buffer, np.uint8)
        found, taken = reader.routes.scan_flat(data, messages.starts, messages.sizes, self.limits.event_bytes)
        events = np.column_stack([messages.starts, messages.starts + messages.sizes])[taken]
        return reader.read_spans(found, reader.json_values(messages.buffer, events, found), is_plain=True), taken

    def _walk_checked(self, messages: Messages, origins: np.ndarray, reader: ColumnReader) -> Iterator[Decoded]:
        """A library judges each message, and a kernel scans those that pass."""
        joined, sizes, valid = self._join_valid(messages)
        # The scan rewrites escaped text where it lies, and Python may have to read an event afterwards.
        data, json = np.frombuffer(joined, np.uint8), joined.copy() if tokens.BACKSLASH in joined else joined
        events, places, items = self._find_events(json, data, sizes)
        origins = origins[valid[places]]
        for run in (slice(start, start + _RUN) for start in range(0, len(events), _RUN)):
            yield Decoded(self._scan(reader, json, data, events[run]), origins[run], items[run])

    def _join_valid(self, messages: Sequence[Any]) -> tuple[bytearray, np.ndarray, np.ndarray]:
        """The valid messages end to end, their sizes, and their places among all."""
        with suppress(TypeError, ValueError, RecursionError):  # all at once, since they nearly always are
            sizes = np.fromiter(map(len, messages), np.int64, len(messages))
            if sizes.max() <= self.limits.event_bytes:
                deque(map(syntax.check_strictly, messages), 0)
                json = bytearray().join([*messages, tokens.PADDING])
                deque(map(bytes.decode, () if json.isascii() else messages), 0)  # msgspec has not checked the UTF-8
                return json, sizes, np.arange(len(messages))
        valid = np.flatnonzero(list(map(self.is_valid, messages)))
        kept = [messages[place] for place in valid.tolist()]
        return bytearray().join([*kept, tokens.PADDING]), np.fromiter(map(len, kept), np.int64), valid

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
        deep = np.flatnonzero(depths > self.limits.nesting)
        found.forms.reshape(len(events), -1)[deep] = spans.NOWHERE
        cells = reader.read_spans(found, reader.json_values(json, events, found))
        cells.faults.update(dict.fromkeys(deep.tolist(), too_deep(self.limits)))
        return cells


def _looks_binary(message: bytes) -> bool:
    start = message[:100].decode(errors="replace")
    return not start.lstrip().startswith(('{"', "[{")) and (
        "\ufffd" in start or not "".join(start.split()).isprintable()
    )
