"""The formats of a topic that has schemas: framed for a registry, or bare. Either may hold plain JSON too."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import ConfigError
from onnstream.stream.formats.binary.format import BinarySchema, Packed, Workspace
from onnstream.stream.formats.catalog import SchemaCatalog
from onnstream.stream.formats.interface import Decoded, Messages
from onnstream.stream.formats.json import FRAME_BYTES, JsonFormat
from onnstream.stream.formats.schema import BadSchema, Schema, needing_extra
from onnstream.stream.formats.settings import FormatSettings

_UNFRAMED = 1 << 32  # in place of an ID
_RUN = 1024  # messages walked at a time, so that their cells stay in the processor's cache


class _TopicFormat:
    def __init__(self, settings: FormatSettings, limits: LimitSettings) -> None:
        self._settings, self._limits, self._json = settings, limits, JsonFormat(limits)
        self._workspace = Workspace()

    def __reduce__(self) -> tuple[type, tuple[FormatSettings, LimitSettings]]:
        return type(self), (self._settings, self._limits)  # the libraries' schemas can't be pickled

    def _runs(self, messages: Messages) -> Iterator[tuple[Packed, np.ndarray]]:
        """Each with its messages' sizes, which are 0 for those over the limit."""
        for first in range(0, len(messages), _RUN):
            packed = Packed.of(messages[first : first + _RUN], first)
            sizes = packed.ends - packed.starts
            yield packed, np.where(sizes <= self._limits.event_bytes, sizes, 0)

    def _is_within_limits(self, message: bytes | None) -> bool:
        return 0 < len(message or b"") <= self._limits.event_bytes

    def _walk_json(self, messages: Messages, origins: np.ndarray, reader: ColumnReader, skip: int) -> Iterator[Decoded]:
        picked = [message and message[skip:] for message in map(messages.__getitem__, origins.tolist())]
        for run in self._json.walk(picked, reader):
            yield run._replace(origins=origins[run.origins])


class FramedFormat(_TopicFormat):
    def __init__(self, settings: FormatSettings, limits: LimitSettings) -> None:
        super().__init__(settings, limits)
        self._catalog = SchemaCatalog(settings, limits)

    def parse(self, message: bytes | None) -> Any:
        if not (message and self._is_within_limits(message) and len(message) >= FRAME_BYTES and message[0] == 0):
            return self._json.parse(message)
        opened, payload = self._catalog.open(int.from_bytes(message[1:FRAME_BYTES])), message[FRAME_BYTES:]
        if not opened:
            return self._json.parse(payload)
        schema, skip = opened.find(payload)
        return schema.parse(payload[skip:])

    def walk(self, messages: Messages, reader: ColumnReader) -> Iterator[Decoded]:
        for packed, sizes in self._runs(messages):
            for schema_id, group in _by_schema_id(packed, sizes):
                if schema_id == _UNFRAMED:
                    yield from self._walk_json(messages, group.origins, reader, 0)
                    continue
                try:
                    opened = self._catalog.open(schema_id)
                except BadValue:
                    continue
                if opened:
                    for schema, payloads in _by_type(group, opened.find):
                        yield from schema.walk(payloads, reader, self._workspace)
                else:
                    yield from self._walk_json(messages, group.origins, reader, FRAME_BYTES)


class BareFormat(_TopicFormat):
    def __init__(self, settings: FormatSettings, limits: LimitSettings) -> None:
        super().__init__(settings, limits)
        path = Path(str(settings.schema_file))
        try:
            self._schema = _open_schema_file(path, settings, limits)
        except OSError as error:
            raise ConfigError(f"schema_file: cannot read {path}: {error.strerror}") from None
        except BadSchema as error:
            raise ConfigError(f"schema_file: {path} is not a schema that can be used: {error}") from None

    def parse(self, message: bytes | None) -> Any:
        if not (message and self._is_within_limits(message)) or self._is_json(message):
            return self._json.parse(message)
        try:
            return self._schema.parse(message)
        except BadValue as bad:
            if message.startswith(b"\0\0"):
                hint = "If it is framed for a registry, set [kafka] schema_registry in place of schema_file"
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


def _open_schema_file(path: Path, settings: FormatSettings, limits: LimitSettings) -> BinarySchema:
    content = path.read_bytes()
    if path.suffix.lower() in (".avsc", ".json") or content.startswith((b"{", b"[")):
        with needing_extra("avro"):
            from onnstream.stream.formats.avro.messages import AvroMessages
        if settings.schema_message:
            raise BadSchema("schema_message is for Protobuf, and this is Avro")
        return AvroMessages(Schema("AVRO", content.decode(json.detect_encoding(content), "replace"), {}), limits)
    with needing_extra("protobuf"):
        from onnstream.stream.formats.protobuf.messages import open_local
    return open_local(path, settings.schema_message, limits, numbers=settings.protobuf_numbers)


def _by_schema_id(packed: Packed, sizes: np.ndarray) -> Iterator[tuple[int, Packed]]:
    """The most frequent first, since in a flood of unknown IDs not all are asked for."""
    ids = np.where(sizes >= FRAME_BYTES, np.minimum(packed.heads() >> 24, _UNFRAMED), _UNFRAMED)
    distinct = ids[:1]
    if (ids != ids[0]).any():
        distinct, counts = np.unique(ids, return_counts=True)
        distinct = distinct[np.argsort(-counts, kind="stable")]
    for schema_id in distinct.tolist():
        yield schema_id, packed.pick(ids == schema_id, FRAME_BYTES)


def _by_type(rest: Packed, find: Callable[[bytes], tuple[BinarySchema, int]]) -> Iterator[tuple[BinarySchema, Packed]]:
    """Groups the payloads that start with the same message indexes, and leaves out those with bad ones."""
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
