"""A run of rows from one file, in whichever form its reader gets them."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.encoding.encoder import Encoded, Encoder, Rejection
from onnstream.model.encoding.paths import ABSENT, lookup
from onnstream.stream.files.categories import written_as_floats
from onnstream.stream.files.records import Record, as_json, objects_in
from onnstream.stream.files.texts import text_columns
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat

_FEW = 100
_ROWS_AT_ONCE = 128
# A number or a text that starts as one. The bytes of a message need not be UTF-8.
_FLOAT_IN_JSON = r'[:,\["|]\s*-?(\d\.\d+[eE]\+?\d|\d[eE]\+\d|\d{16,}\.0)'


class Fault(NamedTuple):
    line: int
    reason: str
    detail: str
    field: str = ""


class Contents(NamedTuple):
    """All that a block's rows hold, the bad ones too, whichever columns are configured."""

    data: bytes
    ends: np.ndarray  # of each row

    @classmethod
    def of(cls, rows: Sequence[bytes]) -> Self:
        return cls(b"".join(rows), np.fromiter(map(len, rows), np.int64, len(rows)).cumsum())

    def without_line_end(self) -> Self:
        """As the file has its last row. So the file begins as it did, whatever is appended."""
        if not self.data.endswith(b"\n"):
            return self
        return self._replace(data=self.data[:-1], ends=np.append(self.ends[:-1], len(self.data) - 1))


def too_long(longest: int) -> str:
    return f"the row is longer than [limits] event_bytes, which is {longest}"


@dataclass(frozen=True)
class Block:
    lines: np.ndarray  # for each row, its line in the file, or its place in a Parquet or Avro file; from 1
    faults: Sequence[Fault]  # rows that could not even be split into cells
    fraction_read: float | None
    counted_in: str = field(default="", kw_only=True)  # such as "clicks.csv, line"
    contents: Contents | None = field(default=None, kw_only=True)  # where the selection asks for them

    def encode(self, encoder: Encoder) -> Encoded:
        return encoder.encode_records(self.records())

    def records(self, most: int | None = None) -> list[Record]:
        raise NotImplementedError

    def each_record(self) -> Iterator[Record]:
        """For rows that may be too large to hold all at once as objects."""
        return iter(self.records())

    def events(self) -> list[bytes]:
        """The rows as JSON objects that encode as the rows do."""
        return [as_json(record) for record in self.records()]

    def with_floats(self, names: Collection[str]) -> list[Record]:
        """A few records in which one of these names may hold the likes of 1.2e+18. It is quick where none does."""
        return self.records(_FEW)

    def cells(self, names: Sequence[str], encoded: Encoded) -> list[tuple[str, ...]]:
        """What the file has under these names, for each event and then for each rejection."""
        if not names:
            return [()] * (len(encoded.batch) + len(encoded.rejections))
        places = [*zip(encoded.origins.tolist(), encoded.items.tolist(), strict=True)]
        places += [(bad.origin, bad.item) for bad in encoded.rejections]
        return [_texts(record, names) for record in self._as_written(places, names)]

    def _as_written(self, places: list[tuple[int, int]], names: Sequence[str]) -> list[Any]:
        """The records at these origins and items, with at least the names."""
        records = self.records()
        return [records[origin] for origin, _ in places]

    def unreadable(self) -> Sequence[Fault]:
        """The rows that `records` and `events` leave out."""
        return self.faults

    def faults_with(self, encoded: Encoded) -> list[Fault]:
        """Every bad row in the order of the file, whether the reader or the encoder found it."""
        return sorted([*self.faults, *map(self.fault_of, encoded.rejections)])

    def fault_of(self, bad: Rejection) -> Fault:
        return Fault(int(self.lines[bad.origin]), bad.reason, bad.detail, bad.field)

    def place_of(self, fault: Fault) -> str:
        return f"{self.counted_in} {fault.line}"


@dataclass(frozen=True)
class TableBlock(Block):
    table: pa.Table
    separator: str = ""  # of a CSV or TSV
    written: pa.Table | None = None  # before its numbers, times and categories were rewritten

    def encode(self, encoder: Encoder) -> Encoded:
        columns = text_columns(self.table, encoder.reader)
        return super().encode(encoder) if columns is None else encoder.encode_columns(columns)

    def records(self, most: int | None = None) -> list[Record]:
        return self.table.slice(0, most).to_pylist(maps_as_pydicts="lossy")

    def each_record(self) -> Iterator[Record]:
        for start in range(0, len(self.table), _ROWS_AT_ONCE):
            yield from self.table.slice(start, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts="lossy")

    def with_floats(self, names: Collection[str]) -> list[Record]:
        records: list[Record] = []
        for name, cells in zip(self.table.column_names, self.table.columns, strict=True):
            if cells.type != pa.string() or name in names:
                suspects = written_as_floats(cells) if cells.type == pa.string() else cells.drop_null()
                records += pa.table({name: suspects[:_FEW]}).to_pylist(maps_as_pydicts="lossy")
        return records

    def _as_written(self, places: list[tuple[int, int]], names: Sequence[str]) -> list[Any]:
        table = self.table if self.written is None else self.written
        table = table.select([*{*names}]) if {*names} <= {*table.column_names} else table
        records = table.to_pylist(maps_as_pydicts="lossy")
        return [records[origin] for origin, _ in places]


@dataclass(frozen=True)
class RecordBlock(Block):
    rows: list[Record]

    def records(self, most: int | None = None) -> list[Record]:
        return self.rows[:most]


@dataclass(frozen=True)
class JsonBlock(Block):
    messages: list[bytes]
    longest: int  # a longer message may have been cut short

    def encode(self, encoder: Encoder) -> Encoded:
        return encode_messages(self.messages, JsonFormat(encoder.limits), encoder)

    def records(self, most: int | None = None) -> list[Record]:
        return _records_in(self.messages[:most])[:most]

    def with_floats(self, names: Collection[str]) -> list[Record]:
        messages = pa.array(self.messages, pa.binary())
        return _records_in(messages.filter(pc.match_substring_regex(messages, _FLOAT_IN_JSON))[:_FEW].to_pylist())

    def _as_written(self, places: list[tuple[int, int]], names: Sequence[str]) -> list[Any]:
        @lru_cache(maxsize=1)
        def events_in(origin: int) -> list[Any]:
            try:
                parsed = json.loads(self.messages[origin], parse_float=str, parse_int=str)
            except (ValueError, RecursionError):
                return []
            return parsed if isinstance(parsed, list) else [parsed]

        return [next(iter(events_in(origin)[item : item + 1]), {}) for origin, item in places]

    def unreadable(self) -> Sequence[Fault]:
        return [
            Fault(int(line), "too_large", too_long(self.longest))
            if len(message) > self.longest
            else Fault(int(line), "not_json", "it is neither a JSON object nor an array of them")
            for line, message in zip(self.lines, self.messages, strict=True)
            if objects_in(message) is None
        ]


def _records_in(messages: Iterable[bytes]) -> list[Record]:
    return [record for message in messages for record in objects_in(message) or ()]


def _texts(record: Any, names: Sequence[str]) -> tuple[str, ...]:
    values = (lookup(record, name) for name in names)
    return tuple("" if v is None or v is ABSENT else v if isinstance(v, str) else as_json(v).decode() for v in values)
