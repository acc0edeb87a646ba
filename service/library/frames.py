"""Reads a frame's rows as batches: a table as a Parquet file is read, and a list of dicts as JSON events are."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.encoding.values import BadValue, category_text
from onnstream.model.errors import Failure, FrameError
from onnstream.service.library.objects import as_in_json
from onnstream.service.library.tables import Taken, take_columns
from onnstream.stream.files.arrow import BLOCK_ROWS, names_in, spelt
from onnstream.stream.files.blocks import Block, RecordBlock, TableBlock
from onnstream.stream.files.doubts import Doubts
from onnstream.stream.files.names import counts_impressions, plain
from onnstream.stream.files.reading import finished
from onnstream.stream.files.records import Record, as_json
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import DateOrder

NAME = "the frame"
_ROW = f"{NAME}, row"


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class LazyFrame(Protocol):
    def collect_schema(self) -> Any: ...


Frame = ArrowStream | LazyFrame | Sequence[Mapping[str, Any]]


class FrameReader:
    """Several threads may share one. Whatever is wrong with a frame is a FrameError, which counts rows from 0."""

    def __init__(self, encoder: Encoder, selection: Selection, dates: DateOrder | None = None) -> None:
        self.encoder, self._selection, self._dates = encoder, selection, dates
        self._sources = selection.sources
        self._plain_sources = set(map(plain, self._sources))
        self._single = {plain(name) for name in selection.names if name not in selection.lists}
        self._told: set[str] = set()

    @classmethod
    def for_scoring(cls, features: FeatureSettings, limits: LimitSettings, dates: DateOrder | None = None) -> Self:
        """A row with no time for `hour()` is scored at the present one, as a request is."""
        return cls(Encoder(features, limits, scoring=True, clock=time.time), Selection.for_scoring(features), dates)

    def batches(self, frame: Frame) -> Iterator[Batch]:
        """All the rows in their order, and no batch that is empty. A fault is raised when its block is reached."""
        return map(self.encode, self.blocks(frame))

    def blocks(self, frame: Frame, each: Callable[..., Iterator[Any]] = map) -> Iterator[Block]:
        """`each` may be a pool's `map`."""
        doubts = Doubts(NAME, self._selection, self._told, quiet=False)
        with as_frame_errors():
            if isinstance(frame, Sequence) and not isinstance(frame, str | bytes):
                # A request may lack any field.
                blocks, is_watched = self._record_blocks(frame), self._selection.label is not None
            elif taken := take_columns(frame, self._is_wanted, self._from_objects):
                blocks, is_watched = self._table_blocks(taken, each), True
            else:
                advice = ". Put a single row in a list" * isinstance(frame, Mapping)
                raise FrameError(
                    f"give a pandas, Polars or Arrow table, or a list of dicts, not {type(frame).__name__}{advice}"
                )
            for block in blocks:
                if is_watched:
                    doubts.watch(block)
                yield block

    def encode(self, block: Block) -> Batch:
        encoded = block.encode(self.encoder)
        for fault in block.faults_with(encoded):
            raise FrameError(f"{block.place_of(fault)}: {fault.detail}")
        return encoded.batch

    def _is_wanted(self, column: str) -> bool:
        """A count of showings is read so that rows of totals are not taken for single ones."""
        return plain(column) in self._plain_sources or bool(self._selection.label and counts_impressions(column))

    def _table_blocks(self, taken: Taken, each: Callable[..., Iterator[Any]]) -> Iterator[Block]:
        if not taken.rows and not taken.others and not taken.table.num_columns:
            return iter(())
        own = [name for field in taken.table.schema for name in names_in(field)]
        columns = [*own, *taken.others]
        chosen = self._selection.choose(columns, NAME)
        names = {name: own[place] for name, place in chosen.places.items() if name}

        def block_from(start: int) -> TableBlock:
            rows = np.arange(start, min(start + BLOCK_ROWS, taken.rows))
            if names:
                table = spelt(taken.table.slice(start, len(rows)), names, self._selection, NAME, start)
            else:  # every field has its default
                table = pa.table({"": pa.nulls(len(rows), pa.string())})
            return TableBlock(rows, [], None, table, counted_in=_ROW)

        blocks = each(block_from, range(0, taken.rows, BLOCK_ROWS))
        return finished(blocks, chosen, columns, NAME, self._selection, self._dates)

    def _record_blocks(self, records: Sequence[Any]) -> Iterator[Block]:
        for start in range(0, len(records), BLOCK_ROWS):
            rows = [self._record(each, row) for row, each in enumerate(records[start : start + BLOCK_ROWS], start)]
            yield RecordBlock(np.arange(start, start + len(rows)), [], None, rows, counted_in=_ROW)

    def _record(self, given: Any, row: int) -> Record:
        """The keys that nothing reads stay as they are, and may show that a name is misspelt."""
        if not isinstance(given, Mapping):
            raise FrameError(f"{_ROW} {row}: a row is a dict, not {type(given).__name__}")
        return {
            str(key): self._value(value, key, row) if key in self._sources else value for key, value in given.items()
        }

    def _value(self, value: Any, column: str, row: int) -> Any:
        try:
            return as_in_json(value, self.encoder.limits.nesting - 1)
        except BadValue as bad:
            raise FrameError(f"{_ROW} {row}: {column}: {bad.detail}") from None

    def _from_objects(self, column: str, cells: Sequence[Any]) -> pa.Array:
        """As text, with lists and objects in JSON, which is how a CSV file would have them."""
        is_single = plain(column) in self._single

        def text(row: int, cell: Any) -> str | None:
            value = self._value(cell, column, row)
            if value is None or isinstance(value, str):
                return value
            if isinstance(value, float) or (isinstance(value, list | dict) and not is_single):
                return as_json(value).decode()
            try:
                return category_text(value)
            except BadValue as bad:
                raise FrameError(f"{_ROW} {row}: {column}: {bad.detail}") from None

        return pa.array([text(row, cell) for row, cell in enumerate(cells)], pa.large_string())


@contextmanager
def as_frame_errors() -> Iterator[None]:
    try:
        yield
    except FrameError:
        raise
    except Failure as failure:
        raise FrameError(str(failure)) from None
