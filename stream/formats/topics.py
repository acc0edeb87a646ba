"""The formats of a topic: plain JSON, framed for a registry, or bare. The last two may hold plain JSON too."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import ConfigError
from onnstream.stream.formats.binary.format import BinarySchema, Packed, Workspace
from onnstream.stream.formats.buffered import BufferedMessages
from onnstream.stream.formats.catalog import Opened, SchemaCatalog
from onnstream.stream.formats.frames import ID_BYTES, LONGER_FRAMES, Frame, Headed, IdKind, SchemaId, frame_of
from onnstream.stream.formats.interface import Decoded, Messages
from onnstream.stream.formats.json import JsonFormat, NeedsSchema
from onnstream.stream.formats.registries.opening import open_registry
from onnstream.stream.formats.schema import BadSchema, ProtobufRules, Schema, needing_extra
from onnstream.stream.formats.settings import FormatSettings

_UNFRAMED, _OTHERWISE_FRAMED = 1 << 32, 1 << 33  # in place of an ID
_RUN = 1024  # messages walked at a time, so that their cells stay in the processor's cache
_MOST_INFLATED_BYTES = 16 << 20  # at a time


class PlainFormat:
    """JSON. Where a message names a schema, its rejection says which setting reads it."""

    def __init__(self, limits: LimitSettings) -> None:
        self._json = JsonFormat(limits)

    def parse(self, message: bytes | None) -> Any:
        try:
            return self._json.parse(message)
        except BadValue as bad:
            if bad.reason == "not_json" and (frame := frame_of(message)):
                raise BadValue(bad.reason, f"the message is framed for a schema registry; {_advice(frame)}") from None
            raise

    def walk(self, messages: Messages, reader: ColumnReader) -> Iterator[Decoded]:
        return self._json.walk(messages, reader)


class _TopicFormat:
    def __init__(
        self, settings: FormatSettings, limits: LimitSettings, rules: ProtobufRules, topic: str | None
    ) -> None:
        self._arguments = settings, limits, rules, topic
        self._limits, self._json, self._workspace = limits, JsonFormat(limits), Workspace()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._arguments  # the libraries' schemas can't be pickled

    def _runs(self, messages: Messages) -> Iterator[tuple[Packed, np.ndarray]]:
        """Each with its messages' sizes, which are 0 for those over the limit."""
        for first in range(0, len(messages), _RUN):
            packed = Packed.of(messages[first : first + _RUN], first)
            sizes = packed.ends - packed.starts
            yield packed, np.where(sizes <= self._limits.event_bytes, sizes, 0)

    def _walk_json(self, messages: Messages, origins: np.ndarray, reader: ColumnReader, skip: int) -> Iterator[Decoded]:
        if isinstance(messages, BufferedMessages):
            picked: Messages = messages.pick(origins, skip)
        else:
            picked = [message and message[skip:] for message in map(messages.__getitem__, origins.tolist())]
        return _with_origins(self._json.walk(picked, reader), origins)


class FramedFormat(_TopicFormat):
    def __init__(
        self, settings: FormatSettings, limits: LimitSettings, rules: ProtobufRules, topic: str | None
    ) -> None:
        super().__init__(settings, limits, rules, topic)
        self._catalog = SchemaCatalog(open_registry(settings, topic), limits, rules)

    def parse(self, message: bytes | None) -> Any:
        if not (frame := self._frame_of(message)):
            return self._parse_json(message, "nor does it name a schema, in its first bytes or in a header")
        opened, payload = self._catalog.open(frame.schema_id), frame.contents(self._limits)
        if not opened:
            return self._parse_json(payload, f"though {frame.schema_id} is for JSON")
        schema, skip = opened.find(payload)
        return schema.parse(payload[skip:])

    def walk(self, messages: Messages, reader: ColumnReader) -> Iterator[Decoded]:
        for packed, sizes in self._runs(messages):
            for number, group in _by_number(packed, _numbers_of(messages, packed, sizes)):
                if number == _UNFRAMED:
                    yield from self._walk_json(messages, group.origins, reader, 0)
                elif number == _OTHERWISE_FRAMED:
                    yield from self._walk_frames(messages, group.origins, reader)
                else:
                    try:
                        opened = self._catalog.open(SchemaId(IdKind.ID, number))
                    except BadValue:
                        continue
                    if opened:
                        yield from self._walk_binary(opened, group, reader)
                    else:
                        yield from self._walk_json(messages, group.origins, reader, ID_BYTES)

    def _frame_of(self, message: bytes | None) -> Frame | None:
        return frame_of(message) if len(message or b"") <= self._limits.event_bytes else None

    def _parse_json(self, text: bytes | None, remark: str) -> Any:
        try:
            return self._json.parse(text)
        except NeedsSchema as bad:
            raise BadValue(bad.reason, f"the message is not JSON, {remark}") from None

    def _walk_frames(self, messages: Messages, origins: np.ndarray, reader: ColumnReader) -> Iterator[Decoded]:
        """Takes off their frames one at a time."""
        groups: dict[SchemaId, list[tuple[int, Frame]]] = defaultdict(list)
        for origin in origins.tolist():
            if frame := self._frame_of(messages[origin]):
                groups[frame.schema_id].append((origin, frame))
        for schema_id, group in sorted(groups.items(), key=lambda named: -len(named[1])):
            try:
                opened = self._catalog.open(schema_id)
            except BadValue:
                continue
            for kept, payloads in self._contents(group):
                if opened:
                    yield from self._walk_binary(opened, Packed.of(payloads, 0)._replace(origins=kept), reader)
                else:
                    yield from _with_origins(self._json.walk(payloads, reader), kept)

    def _contents(self, group: list[tuple[int, Frame]]) -> Iterator[tuple[np.ndarray, list[bytes]]]:
        """In runs of a bounded size, with their origins, and without those that are broken."""
        origins, payloads, size = [], [], 0
        for origin, frame in group:
            try:
                payloads.append(frame.contents(self._limits))
            except BadValue:
                continue
            origins.append(origin)
            if (size := size + len(payloads[-1])) > _MOST_INFLATED_BYTES:
                yield np.array(origins), payloads
                origins, payloads, size = [], [], 0
        if origins:
            yield np.array(origins), payloads

    def _walk_binary(self, opened: Opened, group: Packed, reader: ColumnReader) -> Iterator[Decoded]:
        for schema, payloads in _by_type(group, opened.find):
            yield from schema.walk(payloads, reader, self._workspace)


class BareFormat(_TopicFormat):
    def __init__(
        self, settings: FormatSettings, limits: LimitSettings, rules: ProtobufRules, topic: str | None
    ) -> None:
        super().__init__(settings, limits, rules, topic)
        path = Path(str(settings.schema_file))
        try:
            self._schema = _open_schema_file(path, settings.schema_message, limits, rules)
        except OSError as error:
            raise ConfigError(f"schema_file: cannot read {path}: {error.strerror}") from None
        except BadSchema as error:
            raise ConfigError(f"schema_file: {path} is not a schema that can be used: {error}") from None

    def parse(self, message: bytes | None) -> Any:
        if not message or len(message) > self._limits.event_bytes or self._is_json(message):
            return self._json.parse(message)
        try:
            return self._schema.parse(message)
        except BadValue as bad:
            # Bare Avro often starts with a zero too, but a real ID adds another.
            frame = frame_of(message)
            if frame and (frame.schema_id.kind is not IdKind.ID or frame.schema_id.number < 1 << 24):
                hint = f"If it is framed for a registry, leave out schema_file and {_advice(frame)}"
                raise BadValue(bad.reason, f"{bad.detail}. {hint}") from None
            raise

    def walk(self, messages: Messages, reader: ColumnReader) -> Iterator[Decoded]:
        is_left = np.ones(len(messages), np.bool_)
        for packed, sizes in self._runs(messages):
            for run in self._schema.walk(packed.pick(sizes > 0), reader, self._workspace):
                is_left[run.origins] = False
                yield run
        in_json = [origin for origin in is_left.nonzero()[0].tolist() if self._is_json(messages[origin])]
        yield from self._walk_json(messages, np.array(in_json, np.int64), reader, 0)

    def _is_json(self, message: bytes | None) -> bool:
        return (message or b"").lstrip().startswith((b"{", b"[")) and self._json.is_valid(message)


def _open_schema_file(path: Path, message: str | None, limits: LimitSettings, rules: ProtobufRules) -> BinarySchema:
    content = path.read_bytes()
    if path.suffix.lower() in (".avsc", ".json") or content.startswith((b"{", b"[")):
        with needing_extra("avro"):
            from onnstream.stream.formats.avro.messages import AvroMessages
        if message:
            raise BadSchema("schema_message is for Protobuf, and this is Avro")
        return AvroMessages(Schema("AVRO", content.decode(json.detect_encoding(content), "replace"), {}), limits)
    with needing_extra("protobuf"):
        from onnstream.stream.formats.protobuf.choosing import open_local
    return open_local(path, message, limits, rules)


def _advice(frame: Frame) -> str:
    return "set [kafka] schema_registry" + ' = "glue://REGION"' * (frame.schema_id.kind is IdKind.GLUE)


def _with_origins(runs: Iterator[Decoded], origins: np.ndarray) -> Iterator[Decoded]:
    return (run._replace(origins=origins[run.origins]) for run in runs)


def _numbers_of(messages: Messages, packed: Packed, sizes: np.ndarray) -> np.ndarray:
    """For each message, the ID of four bytes that it starts with, or what stands in place of one."""
    heads = packed.heads()
    numbers = np.where(sizes >= ID_BYTES, np.minimum(heads >> 24, _UNFRAMED), _UNFRAMED)
    for first_byte in LONGER_FRAMES:
        numbers[heads >> 56 == first_byte] = _OTHERWISE_FRAMED
    run = messages[packed.origins[0] : packed.origins[-1] + 1]
    if not isinstance(run, BufferedMessages) and Headed in set(map(type, run)):
        numbers[[isinstance(message, Headed) for message in run]] = _OTHERWISE_FRAMED
    return numbers


def _by_number(packed: Packed, numbers: np.ndarray) -> Iterator[tuple[int, Packed]]:
    """The most frequent first, since in a flood of unknown IDs not all are asked for."""
    distinct = numbers[:1]
    if (numbers != numbers[0]).any():
        distinct, counts = np.unique(numbers, return_counts=True)
        distinct = distinct[np.argsort(-counts, kind="stable")]
    for number in distinct.tolist():
        yield number, packed.pick(numbers == number, ID_BYTES)


def _by_type(rest: Packed, find: Callable[[bytes], tuple[BinarySchema, int]]) -> Iterator[tuple[BinarySchema, Packed]]:
    """Groups the payloads that name the same type in the same way, and leaves out those that name none."""
    while len(rest.starts):
        try:
            schema, skip = find(rest.data[rest.starts[0] : rest.ends[0]].tobytes())
        except BadValue:
            rest = rest.pick(slice(1, None))
            continue
        is_same = rest.ends - rest.starts >= skip
        for place in range(skip):
            found = rest.data.take(rest.starts + place, mode="clip")
            is_same &= found == found[0]
        yield schema, rest.pick(is_same, skip)
        if is_same.all():
            return
        rest = rest.pick(~is_same)
