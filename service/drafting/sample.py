"""A sample of events by column, read as `train` and `learn` would read them."""

import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnstream.model.encoding.encoder import Rejection
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure
from onnstream.service.config import Config
from onnstream.service.drafting.choices import ChoiceTrimmer
from onnstream.service.drafting.decimals import plain_numbers
from onnstream.service.drafting.vowpal import without_spare_columns
from onnstream.stream.files import parquet
from onnstream.stream.files.blocks import TableBlock
from onnstream.stream.files.doubts import BACKSLASH_ESCAPES, refuse_wrapper
from onnstream.stream.files.escapes import UnclearEscapes
from onnstream.stream.files.opening import STANDARD_INPUT, CutOff, is_rereadable, name_of, open_bytes
from onnstream.stream.files.reading import Files, NoHeader
from onnstream.stream.files.records import NOT_JSON, Record, flatten, from_json
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.formats.interface import events_in
from onnstream.stream.formats.opening import open_format
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.kafka import probe
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.rejections import Rejections

log = logging.getLogger(__name__)

_MOST_CELLS = 1_500_000
_MOST_CANDIDATES = 2_000_000
_PIPE_NAME, _PIPED_BYTES = "standard input", 16 << 20
_TOPIC_MESSAGES = 5_000
_TOPIC_EVENTS = 30_000
_CRITEO_COLUMNS = ("click", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
_HOLDS_OBJECTS = re.compile(r"""\{\s*["'][^"']*["']\s*:|\[\s*\{\s*["']""")


@dataclass(frozen=True)
class Sample:
    origin: str
    columns: dict[str, list[Any]]
    is_topic: bool = False
    is_whole: bool = False  # it is all of a file
    is_table: bool = False  # whose dates may be spelt as a spreadsheet does
    is_vowpal: bool = False  # Vowpal Wabbit's format, which gives `label`, `weight` and `tag` their meanings
    declared: tuple[str, ...] = ()  # the columns of a file with no header
    file_keys: dict[str, tuple[str, str]] = field(default_factory=dict)  # that [files] needs: a value and its reason
    grouped: frozenset[str] = frozenset()  # columns in which the file set thousands apart
    inserts: Sequence[bool] = ()  # for change events: which added a row, and did not copy an older one
    stamps: np.ndarray = field(default_factory=lambda: np.empty(0))  # on a topic, each event's message's timestamp
    choices: ChoiceTrimmer = field(default_factory=ChoiceTrimmer)  # knows what was taken out of logged choices

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def renamed(self, old: str, new: str) -> "Sample":
        columns = {new if name == old else name: cells for name, cells in self.columns.items()}
        return replace(self, columns=columns, declared=tuple(new if name == old else name for name in self.declared))


def sample_topic(kafka: KafkaSettings, topic: str, messages_in: FormatSettings, limits: LimitSettings) -> Sample:
    """The latest events. It has no columns if the topic is empty."""
    probe.reach_broker(kafka)
    probe.find_topic(kafka, topic)
    messages, stamps = probe.stamped_messages(kafka, topic, _TOPIC_MESSAGES)
    choices, rejections = ChoiceTrimmer(), list[Rejection]()
    parsed = events_in(messages, range(len(messages)), open_format(messages_in, limits, topic), rejections)
    events = [(choices.trim(record), stamps[origin]) for record, origin, _ in parsed]
    if len(rejections) > len(events):
        reason, detail = rejections[0].reason, rejections[0].detail
        raise Failure(f"the topic {topic} cannot be read ({reason}): {detail}{_option_for(detail, messages_in)}")
    latest = events[-_TOPIC_EVENTS:]
    columns, stamps = _by_column([record for record, _ in latest]), np.array([stamp for _, stamp in latest])
    return Sample(f"the topic {topic}", columns, is_topic=True, stamps=stamps, choices=choices)


def _option_for(detail: str, messages_in: FormatSettings) -> str:
    """`init` has no configuration yet in which to set the key that a rejection names."""
    if messages_in.schema_registry:
        return ""
    if "schema_registry" in detail:
        instead = " in place of --schema-file" * bool(messages_in.schema_file)
        return f". For `init`, give --schema-registry {'glue://REGION' if 'glue://' in detail else 'URL'}{instead}"
    return "" if messages_in.schema_file else ". If it has a schema, give --schema-file FILE"


def sample_file(path: Path, settings: FileSettings, limits: LimitSettings) -> Sample:
    """The first rows of a file or folder."""
    try:
        with _rereadable(path) as copy:
            return replace(_sample_file(copy, settings, limits), origin=name_of(path))
    except Failure as failure:
        if key := re.search(r"\[files\] (\w+) =", str(failure)):  # there is no configuration yet to set it in
            failure.args = (f"{failure}. For `init`, set the variable ONNSTREAM_FILES__{key[1].upper()}",)
        raise


def obstacle_to_training(path: Path, config: Config) -> str | None:
    """Why `train` would stop at the start of the file. A pipe cannot be read again."""
    converted_at = config.conversions.column if config.conversions else None
    selection = Selection.for_learning(config.features, labelled=not config.join, converted_at=converted_at)
    files = Files([path], config.files, config.limits, selection, quiet=True)
    try:
        if all(map(is_rereadable, files.paths)):
            with closing(files.blocks()) as blocks:
                next(blocks, None)
    except Failure as failure:
        return f"`train` will stop at this: {failure}"
    return None


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The first look at a file may show that it takes other settings, so the start of a pipe is kept."""
    if path != STANDARD_INPUT and not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="onnstream-") as folder, open_bytes(path) as pipe:
        with (copy := Path(folder, _PIPE_NAME)).open("wb") as file:
            if pipe.peek().startswith(parquet.MAGIC):
                shutil.copyfileobj(pipe, file)
            file.write(pipe.read(_PIPED_BYTES) + pipe.readline(_PIPED_BYTES))
        yield copy


def _sample_file(path: Path, settings: FileSettings, limits: LimitSettings) -> Sample:
    """A file with no header gets names by position, or Criteo's usual ones if it is that wide."""
    records: list[Record] = []
    faults, table, width, choices, is_whole = [], None, 0, ChoiceTrimmer(), False
    try:
        as_written = settings.model_copy(update={"decimal": "."})  # the mark is sought later, in the numbers alone
        for block in Files([path], as_written, limits, Selection(with_others=True)).blocks():
            table = block if isinstance(block, TableBlock) else None
            as_read = replace(table, table=table.written) if table and table.written else block
            records += map(choices.trim, as_read.each_record())
            faults += [(block.place_of(fault), fault) for fault in block.unreadable()]
            width = width or len(flatten(records[:10]))
            if len(records) * width + 100 * len(faults) >= _MOST_CELLS or choices.candidates >= _MOST_CANDIDATES:
                break
        else:
            is_whole = path.name != _PIPE_NAME or path.stat().st_size < _PIPED_BYTES
    except CutOff:  # a sample needs only the start, and a pipe's is cut here
        if not records:
            raise
    except UnclearEscapes as unclear:
        sample = _sample_file(path, settings.model_copy(update={"escapes": unclear.likely}), limits)
        reason = 'a guess. With "backslash", \\t in a value is a tab, and with "none" it is text'
        return replace(sample, file_keys=sample.file_keys | {"escapes": (unclear.likely, reason)})
    except NoHeader as headerless:
        numbered = tuple(f"column{n}" for n in range(1, headerless.width + 1))
        names = _CRITEO_COLUMNS if headerless.width == len(_CRITEO_COLUMNS) else numbered
        return _sample_file(path, settings.model_copy(update={"columns": names}), limits)
    if any(fault.detail == BACKSLASH_ESCAPES for _, fault in faults):
        sample = _sample_file(path, settings.model_copy(update={"quotes": "backslash"}), limits)
        return replace(sample, file_keys=sample.file_keys | {"quotes": ("backslash", 'the file writes a quote as \\"')})

    rejections = Rejections()
    for place, fault in faults:
        rejections.add(fault.reason, place, fault.detail)
    if len(records) == 1 and not any(isinstance(value, bool) or value in (0, 1) for value in records[0].values()):
        refuse_wrapper(records[0], name_of(path))
    is_vowpal = not table and all("label" in row and isinstance(row.get("weight"), str) for row in records)
    records = without_spare_columns(records) if is_vowpal else records
    columns = _by_column(_with_cells_opened(records) if table else records)
    sample = Sample(
        name_of(path), columns, is_whole=is_whole, is_table=bool(table), declared=settings.columns, choices=choices
    )
    if not (table and table.separator):
        return replace(sample, is_vowpal=is_vowpal)
    numbers = plain_numbers(columns, sample.origin, table.separator, settings.decimal)
    file_keys = {"decimal": numbers.mark} if numbers.mark else {}
    return replace(sample, columns=columns | numbers.columns, file_keys=file_keys, grouped=numbers.grouped)


def _by_column(records: list[Record]) -> dict[str, list[Any]]:
    return {name: cells for name, cells in flatten(records).items() if name}


def _with_cells_opened(records: list[Record]) -> list[Record]:
    """A warehouse exports a nested column as JSON text."""
    first = (cell for record in records[:1000] for cell in record.items())
    examples = {name: cell for name, cell in first if isinstance(cell, str) and _HOLDS_OBJECTS.match(cell)}
    for name, example in examples.items():
        if from_json(example) is None:
            log.warning('An object in the column "%s" %s', name, NOT_JSON)
        for record in records:
            if isinstance(cell := record.get(name), str):
                record[name] = from_json(cell) if cell.startswith(("{", "[")) else None
    return records
