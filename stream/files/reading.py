"""Tells each file's format from its content, and reads it in blocks."""

import json
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from onnstream.model.encoding.paths import argument_of
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure
from onnstream.stream.files import avro, parquet
from onnstream.stream.files.blocks import Block, Fault, RecordBlock, TableBlock
from onnstream.stream.files.categories import Categories
from onnstream.stream.files.dates import Dates
from onnstream.stream.files.delimited import DelimitedReader
from onnstream.stream.files.dialect import find_dialect
from onnstream.stream.files.doubts import Doubts
from onnstream.stream.files.folders import files_in, partition_of
from onnstream.stream.files.json_text import is_json, read_json
from onnstream.stream.files.names import MissingColumn
from onnstream.stream.files.opening import EmptyFile, Lines, OpenFile, is_rereadable
from onnstream.stream.files.records import NOT_JSON, from_json, is_blank
from onnstream.stream.files.selection import Chosen, Selection
from onnstream.stream.files.settings import DateOrder, FileSettings
from onnstream.stream.files.vowpal import is_vowpal, read_vowpal

BLOCK_CHARACTERS = 1 << 20


class NoHeader(Failure):
    def __init__(self, file: str, width: int) -> None:
        super().__init__(f"{file} has no header. Name its {width} columns under [files] columns")
        self.width = width


class Files:
    """The files that some paths stand for. A wrong name is refused at once, before any is read."""

    def __init__(
        self,
        paths: Sequence[Path],
        settings: FileSettings,
        limits: LimitSettings,
        selection: Selection,
        size: int = BLOCK_CHARACTERS,
        *,
        quiet: bool = False,
    ) -> None:
        self.paths = files_in(paths)
        self._is_one_file = self.paths == list(paths) and len(paths) == 1
        self._settings, self._limits, self._selection = settings, limits, selection
        self._size, self._quiet = size, quiet
        sizes = [path.stat().st_size if is_rereadable(path) else None for path in self.paths]
        self._starts = None if None in sizes or not any(sizes) else [0, *accumulate(size or 0 for size in sizes)]
        self._told: set[str] = set()

    def blocks(self) -> Generator[Block, None, None]:
        for number in range(len(self.paths)):
            yield from self.blocks_of(number)

    def blocks_of(self, number: int) -> Generator[Block, None, None]:
        """Of one file. Their `fraction_read` is of all the files."""
        path = self.paths[number]
        with (file := OpenFile(path)):
            selection = replace(self._selection, partition=partition_of(path))
            doubts = Doubts(file.name, selection, self._told, quiet=self._quiet)
            try:
                for block in _FileReader(file, self._settings, self._limits, doubts, self._size).blocks():
                    doubts.watch(block)
                    yield replace(block, fraction_read=self._share(number, block.fraction_read or 0))
            except EmptyFile:
                if self._is_one_file:
                    raise

    def _share(self, number: int, of_file: float) -> float | None:
        if not (starts := self._starts):
            return None
        return (starts[number] + of_file * (starts[number + 1] - starts[number])) / starts[-1]


def require_whole(
    path: Path, settings: FileSettings, limits: LimitSettings, selection: Selection, stopping: threading.Event
) -> None:
    """Reads to the end once, for a command whose output cannot be taken back. A pipe allows no such look."""
    files = Files([path], settings, limits, selection, quiet=True)
    if all(map(is_rereadable, files.paths)):
        for _ in files.blocks():
            if stopping.is_set():
                return


class _FileReader:
    def __init__(
        self, file: OpenFile, settings: FileSettings, limits: LimitSettings, doubts: Doubts, size: int
    ) -> None:
        self._file, self._settings, self._limits, self._doubts, self._size = file, settings, limits, doubts, size
        self._selection = selection = doubts.selection
        wanted = selection.partition if selection.with_others else selection.sources
        self._constants = {name: value for name, value in selection.partition.items() if name in wanted}

    def blocks(self) -> Iterator[Block]:
        file = self._file
        if file.head.startswith(parquet.MAGIC):
            unit, blocks = "row", self._parquet()
        elif file.head.startswith(avro.MAGIC):
            unit, blocks = "row", avro.read_avro(file, self._limits, self._constants, self._selection.with_contents)
        else:
            unit, blocks = "line", self._text()
        return (replace(block, counted_in=f"{file.name}, {unit}") for block in blocks)

    def _parquet(self) -> Iterator[Block]:
        reader = parquet.ParquetReader(self._file)
        chosen = self._selection.choose(reader.columns, self._file.name)
        return self._finish(reader.blocks(chosen.places, self._selection), chosen, reader.columns)

    def _text(self) -> Iterator[Block]:
        file, longest = self._file, self._limits.event_bytes
        encoding = json.detect_encoding(file.head)  # JSON states its own, whatever the CSV files beside it are in
        head = file.head.decode(encoding, "replace").replace("\r", "\n")
        if is_json(head):
            return read_json(file, head, encoding, self._size, longest, self._constants, self._selection.with_contents)
        return self._delimited(file.lines(self._settings.encoding, self._size, longest))

    def _delimited(self, runs: Iterator[Lines]) -> Iterator[Block]:
        name = self._file.name
        first = next(runs, Lines("", 1, None))
        if "\0" in first.text[: max(16, first.text.find("\n"))]:  # a binary file's first "line" may be very short
            raise Failure(
                f'{name} is not CSV, TSV, JSON Lines or Parquet, nor Avro. If it is "Unicode text" from Windows, set '
                '[files] encoding = "utf-16". Unpack a zip archive, and export a workbook or a database as CSV'
            )
        if not self._settings.columns and is_vowpal(first.text):
            longest, with_contents = self._limits.event_bytes, self._selection.with_contents
            return read_vowpal(chain([first], runs), longest, self._constants, with_contents)
        dialect = find_dialect(first.text, name, self._selection, self._settings)
        if not any(dialect.columns):
            raise NoHeader(name, len(dialect.columns))
        chosen = self._selection.choose(dialect.columns, name, is_text=True)
        reader = DelimitedReader(dialect, chosen.places, self._settings, self._limits.event_bytes, self._doubts)
        return self._finish(reader.blocks(chain([first], runs)), chosen, dialect.columns)

    def _finish(self, blocks: Iterator[TableBlock], chosen: Chosen, columns: Sequence[str]) -> Iterator[Block]:
        return finished(blocks, chosen, columns, self._file.name, self._selection, self._settings.dates)


def finished(
    blocks: Iterable[TableBlock],
    chosen: Chosen,
    columns: Sequence[str],
    source: str,
    selection: Selection,
    dates: DateOrder | None,
) -> Iterator[Block]:
    """Adds the folders' columns, rewrites times and categories, and opens the cells that paths lead into."""
    times = {name: Dates(source, name, dates) for name in selection.times}
    categories = Categories(selection.categories, selection.lists) if selection.spelling > 2 else Categories((), ())
    for number, block in enumerate(blocks):
        table, written = block.table, block.table if block.written is None else block.written
        for name, value in chosen.constants.items():
            table, written = (each.append_column(name, pa.repeat(value, len(each))) for each in (table, written))
        texts = {field.name for field in table.schema if field.type == pa.string()}
        block = replace(block, table=categories.rewrite(table), written=written)
        for name in texts.intersection(times):
            block = times[name].rewrite(block)
        nested = texts.intersection(chosen.nested)
        for column in nested if number == 0 else ():
            if not selection.may_lack(name := chosen.nested[column]):
                _require_nested(table[column].to_pylist(), name, columns, source)
        yield _opened(block, nested) if nested else block


def _require_nested(cells: list[str | None], name: str, columns: Sequence[str], source: str) -> None:
    """With plain text in the column `user`, user.id is simply a column that the file lacks."""
    filled = [cell for cell in cells if not is_blank(cell)]
    if filled and not any(map(_is_nested, filled)):
        raise MissingColumn(argument_of(name) or name, source, columns, name)


def _is_nested(cell: str | None) -> bool:
    return bool(cell and cell.startswith(("{", "[")))


def _opened(block: TableBlock, columns: set[str]) -> RecordBlock:
    rows, faults = {}, list(block.faults)
    for line, record in zip(block.lines.tolist(), block.records(), strict=True):
        inner = {name: from_json(record[name]) for name in columns if _is_nested(record[name])}
        if broken := [name for name, value in inner.items() if value is None]:
            faults.append(Fault(line, "bad_value", f"{broken[0]}: a path leads into it, and it {NOT_JSON}", broken[0]))
        else:
            rows[line] = record | inner
    lines = np.array(list(rows), np.int64)
    return RecordBlock(
        lines,
        sorted(faults),
        block.fraction_read,
        list(rows.values()),
        counted_in=block.counted_in,
        contents=block.contents,
    )
