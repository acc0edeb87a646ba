"""Takes the wanted columns out of a pandas, Polars or Arrow table, and imports none but Arrow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

# Gives the column of this name, whose cells Arrow cannot take as they are.
FromObjects = Callable[[str, Sequence[Any]], pa.Array]

_ARROW_REFUSES = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)


class Taken(NamedTuple):
    table: pa.Table
    others: list[str]  # the names of the columns that were left behind
    rows: int


def take_columns(frame: Any, is_wanted: Callable[[str], bool], from_objects: FromObjects) -> Taken | None:
    """None if it is no table. pandas and Polars would convert every column, and fail at one that is not even used."""
    kind = type(frame)  # a pandas frame has an attribute for each of its columns
    if hasattr(kind, "iloc") and hasattr(kind, "columns"):
        return _from_pandas(frame, is_wanted, from_objects)
    if hasattr(kind, "collect_schema") and (hasattr(kind, "get_columns") or hasattr(kind, "collect")):
        return _from_polars(frame, is_wanted, from_objects)
    if isinstance(frame, pa.Table):
        table = frame
    elif hasattr(kind, "__arrow_c_stream__"):
        try:
            reader = pa.RecordBatchReader.from_stream(frame)
        except pa.ArrowInvalid:  # a single column
            return None
        table = reader.read_all()
    else:
        return None
    names = table.column_names
    wanted = [place for place, name in enumerate(names) if is_wanted(name)]
    return Taken(table.select(wanted), [name for name in names if not is_wanted(name)], len(table))


def _from_pandas(frame: Any, is_wanted: Callable[[str], bool], from_objects: FromObjects) -> Taken:
    def converted(name: str, cells: Any) -> Any:
        kinds = set(map(type, cells.to_numpy())) if cells.dtype == object else set()
        # Arrow would read True as 1.0 beside a float, and give dicts the keys of whichever rows the frame has.
        if len(kinds - {type(None), float}) < 2 and kinds.isdisjoint([dict, bool, np.bool_]):
            with suppress(*_ARROW_REFUSES):
                return pa.array(cells, from_pandas=True)
        return from_objects(name, cells.tolist())

    labels = [(str(label), place) for place, label in enumerate(frame.columns)]
    columns = [(name, frame.iloc[:, place]) for name, place in labels if is_wanted(name)]
    names = [name for name, _ in labels]
    for level, label in enumerate(frame.index.names):
        if label is not None and (name := str(label)) not in names:
            names.append(name)
            columns += [(name, frame.index.get_level_values(level))] * is_wanted(name)
    table = pa.table([converted(*column) for column in columns], [name for name, _ in columns])
    return Taken(table, [name for name in names if not is_wanted(name)], len(frame))


def _from_polars(frame: Any, is_wanted: Callable[[str], bool], from_objects: FromObjects) -> Taken:
    def converted(cells: Any) -> Any:
        if not cells.dtype.is_object():  # those would come as their addresses
            with suppress(*_ARROW_REFUSES):
                return pa.chunked_array(cells)
        return from_objects(cells.name, cells.to_list())

    names = frame.collect_schema().names()
    wanted = list(filter(is_wanted, names))
    if hasattr(frame, "collect"):
        frame = frame.select(wanted or names[:1]).collect()
    table = pa.table([converted(frame.get_column(name)) for name in wanted], wanted)
    return Taken(table, [name for name in names if not is_wanted(name)], len(frame))
