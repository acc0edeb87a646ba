"""Reads Parquet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.files.arrow import BLOCK_ROWS, is_list, names_in, offsets_of, spelt
from onnstream.stream.files.blocks import Contents, TableBlock
from onnstream.stream.files.opening import OpenFile
from onnstream.stream.files.selection import Selection

MAGIC = b"PAR1"
_NOTHING, _BETWEEN = pa.scalar(b"", pa.large_binary()), pa.scalar(b"\x1f", pa.large_binary())


class ParquetReader:
    """Each member of a struct is a column with a dotted name."""

    def __init__(self, file: OpenFile) -> None:
        if file.is_packed or not file.packed.seekable():
            raise ConfigError(f"{file.name}: Parquet cannot be read from a pipe or an archive. Name the file itself")
        self._name = file.name
        try:
            self._file = pyarrow.parquet.ParquetFile(file.packed, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(error) from None
        self.columns = [name for field in self._file.schema_arrow for name in names_in(field)]

    def blocks(self, places: dict[str, int], selection: Selection) -> Iterator[TableBlock]:
        chosen = {name: self.columns[place] for name, place in places.items()}
        needed = None if selection.with_contents else list(dict.fromkeys(chosen.values()))
        done = 0
        try:
            for batch in self._file.iter_batches(BLOCK_ROWS, columns=needed):
                table = spelt(pa.Table.from_batches([batch]), chosen, selection, self._name, done + 1)
                rows = np.arange(done, done + len(table)) + 1
                done += len(table)
                fraction = done / max(1, done, self._file.metadata.num_rows)  # some writers leave that count at 0
                contents = _contents(batch) if selection.with_contents else None
                yield TableBlock(rows, [], fraction, table, contents=contents)
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> Failure:
        cause = str(error).splitlines()[0]
        return Failure(f"{self._name} cannot be read as Parquet ({cause}). Copy or export it again")


def _contents(batch: pa.RecordBatch) -> Contents:
    """The values, since the bytes change with the codec and when the file is written again with more rows."""
    rows = _joined([*map(_as_bytes, batch.columns), _NOTHING])
    _, offsets, data = rows.buffers()
    ends = np.frombuffer(offsets, np.int64, len(rows) + 1)
    return Contents(data[: ends[-1]].to_pybytes(), ends[1:])


def _joined(parts: list[Any]) -> Any:
    return pc.binary_join_element_wise(*parts, _BETWEEN)


def _as_bytes(values: Any) -> Any:
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _as_bytes(values.storage)
    if pa.types.is_dictionary(kind):
        return _as_bytes(values.dictionary_decode())
    if pa.types.is_struct(kind):
        return _joined([*map(_as_bytes, values.flatten()), _NOTHING])
    if pa.types.is_map(kind):
        return _as_bytes(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_list(kind):
        members = pa.LargeListArray.from_arrays(offsets_of(values), _as_bytes(values.flatten()))
        return pc.binary_join(members, _BETWEEN)
    is_raw = "binary" in str(kind) or "string" in str(kind)
    return (values if is_raw else values.cast(pa.string())).cast(pa.large_binary()).fill_null(_NOTHING)
