"""How a message names its schema: in bytes before its payload, or in a Kafka header."""

import zlib
from enum import Enum
from typing import NamedTuple
from uuid import UUID

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue

_CONFLUENT_HEADER = "__value_schema_id"  # holds what would have stood before the payload
_TYPE_HEADER = "apicurio.protobuf.type"
_ID_BYTE, _GUID_BYTE, _GLUE_BYTE = 0, 1, 3
_GLUE_PLAIN, _GLUE_ZLIB = b"\3\0", b"\3\5"
ID_BYTES = 5  # of the usual frame: a zero, and an ID of four bytes
LONGER_FRAMES = (_GUID_BYTE, _GLUE_BYTE)  # by their first bytes


class IdKind(Enum):
    ID = "schema"
    GUID = "schema GUID"
    GLUE = "schema version"
    GLOBAL_ID = "global ID"
    CONTENT_ID = "content ID"


_APICURIO_HEADERS = {"apicurio.value.globalId": IdKind.GLOBAL_ID, "apicurio.value.contentId": IdKind.CONTENT_ID}
SCHEMA_HEADERS = (_CONFLUENT_HEADER, *_APICURIO_HEADERS, _TYPE_HEADER)


class SchemaId(NamedTuple):
    kind: IdKind
    number: int

    @property
    def text(self) -> str:
        """As its registry writes it."""
        return str(UUID(int=self.number) if self.kind in (IdKind.GUID, IdKind.GLUE) else self.number)

    def __str__(self) -> str:
        return f"{self.kind.value} {self.text}"


class Headed(bytes):
    """A message's value, with those of its Kafka headers that are among SCHEMA_HEADERS."""

    headers: dict[str, bytes]


class Frame(NamedTuple):
    schema_id: SchemaId
    payload: bytes  # for Protobuf, it starts with what names the message's type
    is_compressed: bool = False

    def contents(self, limits: LimitSettings) -> bytes:
        """Raises BadValue."""
        if not self.is_compressed:
            return self.payload
        inflater = zlib.decompressobj()
        try:
            inflated = inflater.decompress(self.payload, limits.event_bytes + 1)
        except zlib.error:
            inflated = b""
        if len(inflated) > limits.event_bytes:
            raise BadValue("too_large", f"it inflates to over [limits] event_bytes, which is {limits.event_bytes}")
        if not inflater.eof or inflater.unused_data:
            raise BadValue("not_json", "its frame says that it is compressed, and zlib cannot read it")
        return inflated


def frame_of(message: bytes | None) -> Frame | None:
    """None where it names no schema. As in the registries' own clients, a header comes first."""
    if isinstance(message, Headed) and (frame := _from_headers(message)):
        return frame
    if not message:
        return None
    if len(message) >= 18 and message.startswith((_GLUE_PLAIN, _GLUE_ZLIB)):
        return Frame(SchemaId(IdKind.GLUE, int.from_bytes(message[2:18])), message[18:], message[:2] == _GLUE_ZLIB)
    return _confluents(message)


def _confluents(framed: bytes) -> Frame | None:
    if len(framed) >= ID_BYTES and framed[0] == _ID_BYTE:
        return Frame(SchemaId(IdKind.ID, int.from_bytes(framed[1:ID_BYTES])), framed[ID_BYTES:])
    if len(framed) >= 17 and framed[0] == _GUID_BYTE:
        return Frame(SchemaId(IdKind.GUID, int.from_bytes(framed[1:17])), framed[17:])
    return None


def _from_headers(message: Headed) -> Frame | None:
    headers = message.headers
    if head := _confluents(headers.get(_CONFLUENT_HEADER, b"")):
        return Frame(head.schema_id, head.payload + message)
    for name, kind in _APICURIO_HEADERS.items():
        if len(number := headers.get(name, b"")) == 8:
            type_name = headers.get(_TYPE_HEADER)
            payload = named_type(type_name) + message if type_name else bytes(message)
            return Frame(SchemaId(kind, int.from_bytes(number)), payload)
    return None


def named_type(name: bytes) -> bytes:
    """What Apicurio's serializers write before Protobuf when they use no headers: the type's name, as a message."""
    name = name[:125]  # so that each length takes one byte
    return bytes([len(name) + 2, 1 << 3 | 2, len(name)]) + name
