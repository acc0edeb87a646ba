"""Tells a file's format from its content, and reads it in blocks."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from model.encoding.settings import FeatureSettings, LimitSettings
from model.errors import Failure
from stream.files import parquet
from stream.files.blocks import Block, JsonBlock
from stream.files.dates import Dates
from stream.files.decimals import Decimals
from stream.files.delimited import DelimitedReader
from stream.files.dialect import find_dialect
from stream.files.names import MissingColumn, choose
from stream.files.opening import Lines, OpenFile, name_of, require_files
from stream.files.records import absent_names, flatten, records_in
from stream.files.settings import FileSettings
from stream.rejections import Rejections

log = logging.getLogger(__name__)

BLOCK_CHARACTERS = 1 << 20
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?(.*\n)?\s*(\[\s*)?\{\s*["}]')  # perhaps below a comment
_JSON_SAMPLE = 1000


@dataclass(frozen=True)
class Selection:
    """What to read from a file."""

    names: Sequence[str]  # the columns that it must have
    numbers: Collection[str] = ()  # those of them that hold numbers
    label: str | None = None
    time: str | None = None
    with_others: bool = False


def number_columns(features: FeatureSettings) -> set[str]:
    others = (features.label, features.time, features.weight, features.logged_ctr)
    return {*features.numeric, *features.scaled, *filter(None, others)}


class NoHeader(Failure):
    def __init__(self, file: str, width: int) -> None:
        super().__init__(f"{file} has no header. Name its {width} columns under [files] columns")
        self.width = width


def read_blocks(
    path: Path, settings: FileSettings, limits: LimitSettings, selection: Selection, size: int = BLOCK_CHARACTERS
) -> Iterator[Block]:
    with (file := OpenFile(path)):
        if file.head.startswith(parquet.MAGIC):
            yield from parquet.read_parquet(file, selection.names, selection.numbers, with_others=selection.with_others)
        elif _JSON_START.match(file.head):
            yield from _read_json_lines(file.lines("utf-8", size, limits.event_bytes), file.name, selection)
        else:
            runs = file.lines(settings.encoding, size, limits.event_bytes)
            yield from _read_delimited(runs, file.name, settings, limits, selection)


def read_records(
    path: Path,
    settings: FileSettings,
    names: Sequence[str],
    *,
    numbers: Collection[str] = (),
    time: str | None = None,
    limits: LimitSettings = LimitSettings(),  # noqa: B008 (it is frozen)
) -> Iterator[list[dict[str, Any]]]:
    """Whole rows as JSON objects, with `names` spelt as given. Rows that cannot be read are logged and left out."""
    require_files([path])
    rejections = Rejections()
    for block in read_blocks(path, settings, limits, Selection(names, numbers, time=time, with_others=True)):
        for fault in sorted([*block.faults, *block.undecodable()]):
            rejections.add(fault.reason, place_in(path, fault.line), fault.detail)
        yield block.records()


def place_in(path: Path, line: int) -> str:
    return f"{name_of(path)}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


def _read_delimited(
    runs: Iterator[Lines], file: str, settings: FileSettings, limits: LimitSettings, selection: Selection
) -> Iterator[Block]:
    first = next(runs, Lines("", 1, None))
    dialect = find_dialect(first.text, file, selection.names, settings.columns)
    if not any(dialect.columns):
        raise NoHeader(file, len(dialect.columns))
    chosen = choose(selection.names, dialect.columns, file, with_others=selection.with_others)
    decimals = Decimals(file, dialect.separator, settings.decimal, selection.numbers)
    # Bare separators are a spreadsheet's padding, unless the file holds fields alone, which may all be missing.
    keep_empty = selection.label is None and not selection.with_others and len(chosen) == len(dialect.columns)
    reader = DelimitedReader(dialect, chosen, decimals, limits.event_bytes, keep_empty=keep_empty)
    blocks = reader.blocks(chain([first], runs))
    return map(Dates(file, selection.time, settings.dates).rewrite, blocks) if selection.time else blocks


def _read_json_lines(runs: Iterator[Lines], file: str, selection: Selection) -> Iterator[Block]:
    for run in runs:
        lines = run.text.encode(errors="surrogateescape").split(b"\n")
        kept = [place for place, line in enumerate(lines) if line.strip()]
        messages = [lines[place] for place in kept]
        block = JsonBlock(run.first + np.array(kept, np.int64), [], run.fraction_read, messages)
        if run.first == 1:
            if messages and messages[0].strip() in (b"[", b"{"):
                raise Failure(f"{file} is JSON spread over many lines. Write one event a line, as `jq -c` does")
            _look_for_names(records_in(messages[:_JSON_SAMPLE]), file, selection)
        yield block


def _look_for_names(records: list[dict[str, Any]], file: str, selection: Selection) -> None:
    """An event may lack any field, so one that all the first events lack is only worth a warning."""
    if not records:
        return
    for name in absent_names(records, selection.names):
        missing = MissingColumn(name, file, list(flatten(records)))
        if name == selection.label:
            raise missing
        log.warning("going by the first %d events, %s", len(records), missing)
