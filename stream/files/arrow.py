"""Spells each of Arrow's types as the same event would have it in JSON, for Parquet files and for frames."""

import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.encoding.values import category_text
from onnstream.model.errors import Failure
from onnstream.stream.files.categories import EXACT_IN_DOUBLE, EXACT_IN_FLOAT
from onnstream.stream.files.selection import Selection
from onnstream.stream.formats.binary.spelling import bytes_text

BLOCK_ROWS = 16_384


def spelt(table: pa.Table, chosen: Mapping[str, str], selection: Selection, source: str, first: int) -> pa.Table:
    """`chosen` gives the table's own dotted name for each column of the result. `first` numbers its first row."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    columns = {}
    for name, own in chosen.items():
        cells = table[own]
        if name in selection.categories:
            _require_exact(name, cells, source, first)
        try:
            chunks = [_column(chunk, name in selection.numbers, selection.spelling) for chunk in cells.chunks]
        except pa.ArrowException:
            raise Failure(f'{source}: "{name}" holds {cells.type}, which cannot be read. Make it text') from None
        columns[name] = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    return pa.table(columns)


def _require_exact(name: str, cells: pa.ChunkedArray, source: str, first: int) -> None:
    """pandas makes floats of a column of integers as soon as one is missing."""
    if pa.types.is_float32(cells.type) or pa.types.is_float64(cells.type):
        bits, sizes = cells.type.bit_width, np.abs(cells.to_numpy())
        most = EXACT_IN_FLOAT if bits == 32 else EXACT_IN_DOUBLE - 1
        if len(rows := np.flatnonzero((sizes > most) & (sizes < np.inf))):
            raise Failure(
                f'{source}, row {first + rows[0]}: "{name}" holds IDs as {bits}-bit floats, which round those above '
                f"{most:,}. Export the column as text or as integers"
            )


def offsets_of(lists: Any) -> np.ndarray:
    return np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0)))


def names_in(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [name for member in field.flatten() for name in names_in(member)]


def _column(values: pa.Array, is_number: bool, spelling: int) -> pa.Array:
    """The first rules of spelling took decimals and the members of a list as they came."""
    kind = values.type
    if spelling == 1 and not is_number:
        if pa.types.is_decimal(kind):
            return values.cast(pa.string())
        if is_list(kind) and not pa.types.is_nested(kind.value_type):
            return values
    plain = _plain(values)
    return plain.cast(pa.string()) if is_number and pa.types.is_floating(plain.type) else plain


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _plain(values: Any) -> pa.Array:
    """Text, in lists and objects where the column has them. Floats stay: Arrow spells 1e10 unlike the encoder."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return _each(values.storage, lambda raw: str(uuid.UUID(bytes=raw)))
        return _plain(values.storage)
    if pa.types.is_dictionary(kind):
        if len(values.dictionary) <= len(values) or pa.types.is_string_view(kind.value_type):  # Arrow can't take views
            return _plain(values.dictionary).take(values.indices)
        return _plain(values.dictionary_decode())
    if pa.types.is_struct(kind):
        members = [_plain(member) for member in values.flatten()]
        return pa.StructArray.from_arrays(members, [field.name for field in kind], mask=values.is_null())
    if pa.types.is_map(kind):
        keys, offsets = _plain(values.keys).cast(pa.string()), values.offsets.to_numpy()  # Arrow refuses a slice
        return pa.MapArray.from_arrays(offsets, keys, _plain(values.items), mask=values.is_null())
    if is_list(kind):
        return pa.LargeListArray.from_arrays(offsets_of(values), _plain(values.flatten()), mask=values.is_null())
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
