"""Hands a table's columns to the encoder as buffers of text, with no Python object for each cell."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.encoding import spans
from onnstream.model.encoding.columns import TextColumn
from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.values import category_text
from onnstream.stream.files.arrow import is_list, offsets_of
from onnstream.stream.files.categories import EXACT_IN_DOUBLE


def text_columns(table: pa.Table, reader: ColumnReader) -> dict[str, TextColumn] | None:
    """None where the rows must be read as records, as when a path leads into a list. Those give the same keys."""
    columns = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        values, lists = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks(), None
        if is_list(values.type) and not pa.types.is_map(values.type) and _is_only_a_bag(name, reader):
            values, lists = values.flatten(), offsets_of(values)
        if values.type == pa.float64():
            values = _as_categories(values)
        if values is None or values.type != pa.string():
            return None
        values = values.fill_null("") if values.null_count else values
        _, offsets, data = values.buffers()
        offsets = np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)
        columns[name] = TextColumn(np.frombuffer(data, np.uint8), offsets, lists)
    return columns


def _is_only_a_bag(name: str, reader: ColumnReader) -> bool:
    users = [column for column in reader.columns if column.name == name or column.name.startswith(f"{name}[")]
    return all(column.name == name and column.kind == spans.BAG for column in users)


def _as_categories(floats: pa.Array) -> pa.Array | None:
    """None where one is infinite, which is a bad value."""
    numbers = floats.to_numpy(zero_copy_only=False)
    if np.isinf(numbers).any():
        return None
    is_odd = (np.abs(numbers) >= EXACT_IN_DOUBLE) | (numbers % 1 > 0) | ((numbers == 0) & np.signbit(numbers))
    if not is_odd.any():
        return floats.cast(pa.int64()).cast(pa.string())
    coded = pc.dictionary_encode(floats)
    return pa.array(map(category_text, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)
