"""Reads Parquet."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from model.errors import ConfigError, Failure
from stream.files.blocks import TableBlock
from stream.files.names import choose
from stream.files.opening import OpenFile

MAGIC = b"PAR1"
_BLOCK_ROWS = 16_384


def read_parquet(
    file: OpenFile, names: Sequence[str], numbers: Collection[str], *, with_others: bool
) -> Iterator[TableBlock]:
    if not file.packed.seekable() or not file.packed.peek().startswith(MAGIC):
        raise ConfigError(f"{file.name}: Parquet cannot be read from a pipe or through gzip. Name the file itself")
    try:
        parquet = pyarrow.parquet.ParquetFile(file.packed, buffer_size=1 << 20, pre_buffer=False)
        present = _flatten(parquet.schema_arrow.empty_table()).column_names
        chosen = {n: present[place] for n, place in choose(names, present, file.name, with_others=with_others).items()}
        done = 0
        for batch in parquet.iter_batches(_BLOCK_ROWS, columns=list(dict.fromkeys(chosen.values()))):
            flat = _flatten(pa.Table.from_batches([batch]))
            table = pa.table({name: _as_text(flat[own], name in numbers) for name, own in chosen.items()})
            rows = np.arange(done, done + len(table)) + 1
            done += len(table)
            yield TableBlock(rows, [], done / parquet.metadata.num_rows, table)
    except (pa.ArrowException, OSError) as error:
        cause = str(error).splitlines()[0]
        raise Failure(f"{file.name} cannot be read as Parquet ({cause}). Copy or export it again") from None


def _flatten(table: pa.Table) -> pa.Table:
    """Gives each member of a struct a column with a dotted name."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _as_text(column: pa.ChunkedArray, is_number: bool) -> pa.ChunkedArray:
    """Lists stay as they are, and so do floats used as categories: Arrow spells 1e10 unlike the encoder."""
    if pa.types.is_floating(column.type):
        # Pandas writes a missing number as NaN. Going through text keeps a float32 of 0.1 at 0.1.
        text = pc.if_else(pc.is_nan(column), None, column).cast(pa.string())
        return text if is_number else text.cast(pa.float64())
    return column if pa.types.is_nested(column.type) else column.cast(pa.string())
