"""Reads Avro's container files. Importing this needs no extra."""

import io
import json
import lzma
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from onnstream.model.encoding.encoder import not_an_object
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import Failure
from onnstream.stream.formats.schema import BadSchema, Schema, needing_extra

MAGIC = b"Obj\x01"

_SYNC_BYTES = 16
_MOST_BLOCK_BYTES = 128 << 20
_RUN = 4096  # rows
_CODECS = ("null", "deflate", "snappy", "zstandard", "bzip2", "xz")


class _Damaged(Exception):
    """The argument says how."""


def read_container(stream: BinaryIO, name: str, limits: LimitSettings) -> Iterator[list[dict[str, Any] | BadValue]]:
    """Runs of rows, in order. A row is a record with JSON's types only, or why it is rejected."""
    with needing_extra("avro"):
        from onnstream.stream.formats.avro.messages import AvroMessages

    rows: list[dict[str, Any] | BadValue] = []
    done = 0
    try:
        header, sync = _read_header(stream)
        codec = header.get(b"avro.codec", b"null").decode(errors="replace")
        if codec not in _CODECS:
            raise Failure(f"{name} has the codec {json.dumps(codec[:40])}. Export it with one of {', '.join(_CODECS)}")
        schema = AvroMessages(Schema("AVRO", header.get(b"avro.schema", b"").decode(errors="replace"), {}), limits)
        while first := stream.read(1):
            count, packed = _read_count(stream, first), _read_bytes(stream, _read_count(stream))
            if _read_bytes(stream, _SYNC_BYTES) != sync:
                raise _Damaged("a block does not end with the file's marker")
            for row in schema.parse_block(_unpack(packed, codec), count):
                rows.append(row if isinstance(row, dict | BadValue) else BadValue(*not_an_object(0, 0, row)[2:4]))
                if len(rows) == _RUN:
                    yield rows
                    rows, done = [], done + _RUN
    except BadSchema as error:
        raise Failure(f"{name}: its Avro schema cannot be used: {error}") from None
    except (_Damaged, BadValue) as error:
        if rows:
            yield rows
        after = f"after {done + len(rows):,} rows"
        raise Failure(f"{name} cannot be read as Avro {after} ({error}). Copy or export it again") from None
    if rows:
        yield rows


# fastavro's own reader of these files allocates whatever size a block claims, before and after unpacking it.


def _read_header(stream: BinaryIO) -> tuple[dict[bytes, bytes], bytes]:
    if _read_bytes(stream, len(MAGIC)) != MAGIC:
        raise _Damaged("it does not start as one")
    header = {}
    while count := _read_long(stream):
        if count < 0:
            _read_long(stream)  # the entries' size
        for _ in range(abs(count)):
            key = _read_bytes(stream, _read_count(stream))
            header[key] = _read_bytes(stream, _read_count(stream))
    return header, _read_bytes(stream, _SYNC_BYTES)


def _read_varint(stream: BinaryIO, first: bytes = b"") -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = first if first and not shift else _read_bytes(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise _Damaged("a number is too long")


def _read_long(stream: BinaryIO, first: bytes = b"") -> int:
    value = _read_varint(stream, first)
    return (value >> 1) ^ -(value & 1)


def _read_count(stream: BinaryIO, first: bytes = b"") -> int:
    if (count := _read_long(stream, first)) < 0:
        raise _Damaged("a size is negative")
    return count


def _read_bytes(stream: BinaryIO, size: int) -> bytes:
    _check_size(size)
    if len(found := _read_up_to(stream, size)) < size:
        raise _Damaged("it is cut short")
    return found


def _read_up_to(stream: BinaryIO, size: int) -> bytes:
    """In pieces, since a stream allocates all that it is asked for."""
    pieces = []
    while size and (piece := stream.read(min(size, 1 << 20))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _check_size(size: int) -> None:
    if size > _MOST_BLOCK_BYTES:
        raise _Damaged(f"a block is larger than {_MOST_BLOCK_BYTES >> 20} MiB")


def _unpack(packed: bytes, codec: str) -> bytes:
    try:
        match codec:
            case "deflate":
                block = zlib.decompressobj(-15).decompress(packed, _MOST_BLOCK_BYTES + 1)
            case "xz":
                block = lzma.LZMADecompressor(memlimit=2 * _MOST_BLOCK_BYTES).decompress(packed, _MOST_BLOCK_BYTES + 1)
            case "zstandard" | "bzip2":
                stream = pa.CompressedInputStream(pa.BufferReader(packed), "bz2" if codec == "bzip2" else "zstd")
                block = _read_up_to(stream, _MOST_BLOCK_BYTES + 1)
            case "snappy":
                block = _unpack_snappy(packed)
            case _:
                block = packed
    except (zlib.error, lzma.LZMAError, pa.ArrowException, OSError):
        raise _Damaged(f"a block is not {codec}") from None
    _check_size(len(block))
    return block


def _unpack_snappy(packed: bytes) -> bytes:
    size = _read_varint(io.BytesIO(packed))
    _check_size(size)
    if size > 32 * len(packed):  # Snappy's best is 64 bytes from 3
        raise _Damaged("a block claims more than it can hold")
    block: bytes = pa.decompress(packed[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(block).to_bytes(4) != packed[-4:]:
        raise _Damaged("a block's checksum is wrong")
    return block
