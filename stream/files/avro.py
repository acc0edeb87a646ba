"""Reads Avro's container files. Importing this needs no extra."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from onnstream.model.encoding.encoder import not_an_object
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import Failure
from onnstream.stream.files.blocks import Contents, Fault, RecordBlock
from onnstream.stream.files.opening import CutOff, OpenFile
from onnstream.stream.files.records import Record, as_json
from onnstream.stream.formats.schema import BadSchema, Schema, needing_extra

MAGIC = b"Obj\x01"
_BLOCK_ROWS = 4096


def read_avro(
    file: OpenFile, limits: LimitSettings, constants: Mapping[str, str], with_contents: bool
) -> Iterator[RecordBlock]:
    """`constants` are added to each event that has no such key of its own."""
    numbered = enumerate(_rows_in(file, limits), 1)
    while rows := dict(islice(numbered, _BLOCK_ROWS)):
        good = {number: {**constants, **row} for number, row in rows.items() if not isinstance(row, BadValue)}
        faults = [Fault(number, row.reason, row.detail) for number, row in rows.items() if isinstance(row, BadValue)]
        contents = Contents.of(list(map(_as_bytes, rows.values()))) if with_contents else None
        lines = np.array(list(good), np.int64)
        yield RecordBlock(lines, faults, file.fraction_read, list(good.values()), contents=contents)


def _rows_in(file: OpenFile, limits: LimitSettings) -> Iterator[Record | BadValue]:
    """fastavro unpacks the blocks. Their rows are read as a topic's messages are, so that both get the same keys."""
    with needing_extra("avro"):
        import fastavro

        from onnstream.stream.formats.avro.messages import AvroMessages

    try:
        # Given any reader's schema, fastavro forgives the wrong defaults that Java's writers let through.
        blocks = fastavro.block_reader(file.bytes, reader_schema="null")
        messages = AvroMessages(Schema("AVRO", blocks.metadata["avro.schema"], {}), limits)
        end = file.bytes.tell()
        for block in blocks:
            end, unpacked = file.bytes.tell(), block.bytes_.getvalue()  # type: ignore[attr-defined]
            for row in messages.parse_block(unpacked, block.num_records):
                yield row if isinstance(row, dict | BadValue) else BadValue(*not_an_object(0, 0, row)[2:4])
        if file.bytes.tell() > end:  # fastavro takes half of a block's count for the file's end
            raise EOFError
    except BadSchema as error:
        raise Failure(f"{file.name}: its Avro schema cannot be used: {error}") from None
    except Failure:
        raise
    except Exception as error:  # each codec has its own class
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise CutOff(
            f"{file.name} is cut off or damaged: it cannot be read as Avro ({cause}). Copy or export it again"
        ) from None


def _as_bytes(row: Record | BadValue) -> bytes:
    return row.reason.encode() if isinstance(row, BadValue) else as_json(row)
