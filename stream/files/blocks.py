"""A run of rows from one file, in whichever form its reader gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from model.encoding.columns import TextColumn
from model.encoding.encoder import Encoded, Encoder
from stream.files.records import objects_in, records_in
from stream.formats.interface import encode_messages
from stream.formats.json import JsonFormat


class Fault(NamedTuple):
    line: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Block:
    lines: np.ndarray  # for each row, its line in the file, or its place in a Parquet file; from 1
    faults: Sequence[Fault]  # rows that could not even be split into cells
    fraction_read: float | None

    def encode(self, encoder: Encoder) -> Encoded:
        raise NotImplementedError

    def records(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def undecodable(self) -> list[Fault]:
        """The rows that `records` leaves out."""
        return []

    def faults_with(self, encoded: Encoded) -> list[Fault]:
        """Every bad row in the order of the file, whether the reader or the encoder found it."""
        rejected = (Fault(int(self.lines[bad.origin]), bad.reason, bad.detail) for bad in encoded.rejections)
        return sorted([*self.faults, *rejected])


@dataclass(frozen=True)
class TableBlock(Block):
    table: pa.Table

    def encode(self, encoder: Encoder) -> Encoded:
        if any(kind != pa.string() for kind in self.table.schema.types):
            return encoder.encode_records(self.records())
        return encoder.encode_columns({name: _text_column(self.table[name]) for name in encoder.names})

    def records(self) -> list[dict[str, Any]]:
        return self.table.to_pylist(maps_as_pydicts="lossy")


@dataclass(frozen=True)
class JsonBlock(Block):
    messages: list[bytes]

    def encode(self, encoder: Encoder) -> Encoded:
        return encode_messages(self.messages, JsonFormat(encoder.limits), encoder)

    def records(self) -> list[dict[str, Any]]:
        return records_in(self.messages)

    def undecodable(self) -> list[Fault]:
        return [
            Fault(int(line), "not_json", "it is neither a JSON object nor an array of them")
            for line, message in zip(self.lines, self.messages, strict=True)
            if objects_in(message) is None
        ]


def _text_column(column: pa.ChunkedArray) -> TextColumn:
    array = (column.fill_null("") if column.null_count else column).combine_chunks()
    _, offsets, data = array.buffers()
    return TextColumn(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset))
