"""Reads Parquet, and spells each of its types as the same event would have it in JSON."""

import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from onnstream.model.encoding.values import category_text
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.files.blocks import Contents, TableBlock
from onnstream.stream.files.categories import EXACT_IN_FLOAT
from onnstream.stream.files.opening import OpenFile
from onnstream.stream.files.selection import Selection
from onnstream.stream.formats.binary.spelling import bytes_text

MAGIC = b"PAR1"
_BLOCK_ROWS = 16_384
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
        self.columns = [name for field in self._file.schema_arrow for name in _names_in(field)]

    def blocks(self, places: dict[str, int], selection: Selection) -> Iterator[TableBlock]:
        chosen = {name: self.columns[place] for name, place in places.items()}
        needed = None if selection.with_contents else list(dict.fromkeys(chosen.values()))
        numbers, spelling, done = selection.numbers, selection.spelling, 0
        try:
            for batch in self._file.iter_batches(_BLOCK_ROWS, columns=needed):
                flat = pa.Table.from_batches([batch])
                while any(map(pa.types.is_struct, flat.schema.types)):
                    flat = flat.flatten()
                for name in chosen.keys() & set(selection.categories):
                    self._require_exact(name, flat[chosen[name]])
                table = pa.table(
                    {name: _column(flat[own].chunk(0), name in numbers, spelling) for name, own in chosen.items()}
                )
                rows = np.arange(done, done + len(table)) + 1
                done += len(table)
                fraction = done / max(1, done, self._file.metadata.num_rows)  # some writers leave that count at 0
                contents = _contents(batch) if selection.with_contents else None
                yield TableBlock(rows, [], fraction, table, contents=contents)
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(error) from None

    def _require_exact(self, name: str, cells: pa.ChunkedArray) -> None:
        """Doubles are judged with those of other formats. Only Parquet says that a number has 32 bits."""
        if pa.types.is_float32(cells.type) and (pc.max(pc.abs(cells)).as_py() or 0) > EXACT_IN_FLOAT:
            raise Failure(
                f'{self._name}: "{name}" holds IDs as 32-bit floats, which round those above {EXACT_IN_FLOAT:,}. '
                "Export the column as text or as integers"
            )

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
    if _is_list(kind):
        members = pa.LargeListArray.from_arrays(_offsets(values), _as_bytes(values.flatten()))
        return pc.binary_join(members, _BETWEEN)
    is_raw = "binary" in str(kind) or "string" in str(kind)
    return (values if is_raw else values.cast(pa.string())).cast(pa.large_binary()).fill_null(_NOTHING)


def _offsets(lists: Any) -> np.ndarray:
    return np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0)))


def _names_in(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [name for member in field.flatten() for name in _names_in(member)]


def _column(values: pa.Array, is_number: bool, spelling: int) -> pa.Array:
    """The first rules of spelling took decimals and the members of a list as they came."""
    kind = values.type
    if spelling == 1 and not is_number:
        if pa.types.is_decimal(kind):
            return values.cast(pa.string())
        if _is_list(kind) and not pa.types.is_nested(kind.value_type):
            return values
    plain = _plain(values)
    return plain.cast(pa.string()) if is_number and pa.types.is_floating(plain.type) else plain


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _plain(values: Any) -> pa.Array:
    """Text, in lists and objects where the column has them. Floats stay: Arrow spells 1e10 unlike the encoder."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return _each(values.storage, lambda raw: str(uuid.UUID(bytes=raw)))
        return _plain(values.storage)
    if pa.types.is_dictionary(kind):
        return _plain(values.dictionary_decode())
    if pa.types.is_struct(kind):
        members = [_plain(member) for member in values.flatten()]
        return pa.StructArray.from_arrays(members, [field.name for field in kind], mask=values.is_null())
    if pa.types.is_map(kind):
        keys = _plain(values.keys).cast(pa.string())
        return pa.MapArray.from_arrays(values.offsets, keys, _plain(values.items), mask=values.is_null())
    if _is_list(kind):
        return pa.LargeListArray.from_arrays(_offsets(values), _plain(values.flatten()), mask=values.is_null())
    if pa.types.is_floating(kind):
        # Pandas writes a missing number as NaN. Going through text keeps a float32 of 0.1 at 0.1.
        values = values.cast(pa.float32()) if pa.types.is_float16(kind) else values
        return pc.if_else(pc.is_nan(values), None, values).cast(pa.string()).cast(pa.float64())
    if pa.types.is_decimal(kind):
        return _decimal_text(values)
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        if not pa.types.is_binary(kind) and not pa.types.is_large_binary(kind) and kind.id != pa.binary(1).id:
            raise
        return _each(values, bytes_text)


def _decimal_text(values: pa.Array) -> pa.Array:
    """Without the zeros that the column's scale adds, so that 100000.000 is the ID 100000."""
    text = values.cast(pa.string())
    if pc.any(pc.match_substring_regex(text, r"E|^-?0\.0000")).as_py():  # Arrow writes zero as 0E-9
        return _each(values, category_text)
    return pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0+$", r"\1")


def _each(values: pa.Array, as_text: Any) -> pa.Array:
    return pa.array([None if value is None else as_text(value) for value in values.to_pylist()], pa.string())
