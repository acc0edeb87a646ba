"""Looks into and rewrites one column of text, with Python's work spent only on the distinct cells that need it."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc


def holds(cells: pa.ChunkedArray, *texts: bytes) -> bool:
    """Any of them. Many times quicker than a pattern, and also true of one that runs from a cell into the next."""
    for index in range(cells.num_chunks):
        if (data := cells.chunk(index).buffers()[2]) is not None and any(map(data.to_pybytes().__contains__, texts)):
            return True
    return False


def matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def respelt(cells: pa.ChunkedArray, chosen: pa.ChunkedArray, respell: Callable[[str], str | None]) -> pa.ChunkedArray:
    """A cell stays as it is unless it is among the `chosen`, and `respell` gives a text for it."""
    distinct = pc.unique(chosen)
    texts = pa.array(map(respell, distinct.to_pylist()), pa.string(), size=len(distinct))
    return pc.coalesce(texts.take(pc.index_in(cells, distinct)), cells)


def with_column(table: pa.Table, name: str, cells: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, cells)
