"""A sample of events by column, read as `train` and `learn` would read them."""

import logging
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure
from onnstream.service.drafting.lists import are_lists, are_sizes
from onnstream.stream.files import parquet
from onnstream.stream.files.blocks import TableBlock
from onnstream.stream.files.decimals import Decimals
from onnstream.stream.files.delimited import BACKSLASH_ESCAPES
from onnstream.stream.files.doubts import refuse_wrapper
from onnstream.stream.files.opening import STANDARD_INPUT, CutOff, name_of, open_bytes
from onnstream.stream.files.reading import Files, NoHeader
from onnstream.stream.files.records import NOT_JSON, Record, flatten, from_json, is_blank
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.formats.opening import plain_events
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.kafka import probe
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.rejections import Rejections

log = logging.getLogger(__name__)

_MOST_CELLS = 1_500_000
_PIPED_BYTES = 16 << 20
_TOPIC_MESSAGES = 5_000
_TOPIC_EVENTS = 30_000
_CRITEO_COLUMNS = ("click", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
_LOOSE_NUMBER = re.compile(r"[-+]?\d+([.,'\u2019\s]\d{3})*([.,]\d+)?([eE][-+]?\d+)?")
_HOLDS_OBJECTS = re.compile(r"""\{\s*["'][^"']*["']\s*:|\[\s*\{\s*["']""")


@dataclass(frozen=True)
class Sample:
    origin: str
    columns: dict[str, list[Any]]
    is_topic: bool = False
    is_table: bool = False  # whose dates may be spelt as a spreadsheet does
    declared: tuple[str, ...] = ()  # the columns of a file with no header
    file_keys: dict[str, tuple[str, str]] = field(default_factory=dict)  # that [files] needs: a value and its reason
    grouped: frozenset[str] = frozenset()  # columns in which the file set thousands apart
    inserts: Sequence[bool] = ()  # for change events: which added a row, and did not copy an older one

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def renamed(self, old: str, new: str) -> "Sample":
        columns = {new if name == old else name: cells for name, cells in self.columns.items()}
        return replace(self, columns=columns, declared=tuple(new if name == old else name for name in self.declared))


def sample_topic(kafka: KafkaSettings, topic: str, messages_in: FormatSettings, limits: LimitSettings) -> Sample:
    """The latest events. It has no columns if the topic is empty."""
    probe.reach_broker(kafka)
    probe.find_topic(kafka, topic)
    records, rejections = plain_events(probe.sample_messages(kafka, topic, _TOPIC_MESSAGES), messages_in, limits)
    if len(rejections) > len(records):
        framed = "schema_registry" in rejections[0].detail
        advice = (
            ". For `init`, give --schema-registry URL" if framed else ". If it has a schema, give --schema-file FILE"
        )
        raise Failure(f"the topic {topic} cannot be read ({rejections[0].reason}): {rejections[0].detail}{advice}")
    return Sample(f"the topic {topic}", _by_column(records[-_TOPIC_EVENTS:]), is_topic=True)


def sample_file(path: Path, settings: FileSettings, limits: LimitSettings) -> Sample:
    """The first rows of a file or folder."""
    with _rereadable(path) as copy:
        return replace(_sample_file(copy, settings, limits), origin=name_of(path))


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The first look at a file may show that it takes other settings, so the start of a pipe is kept."""
    if path != STANDARD_INPUT and not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="onnstream-") as folder, open_bytes(path) as pipe:
        with (copy := Path(folder, "standard input")).open("wb") as file:
            if pipe.peek().startswith(parquet.MAGIC):
                shutil.copyfileobj(pipe, file)
            file.write(pipe.read(_PIPED_BYTES) + pipe.readline(_PIPED_BYTES))
        yield copy


def _sample_file(path: Path, settings: FileSettings, limits: LimitSettings) -> Sample:
    """A file with no header gets names by position, or Criteo's usual ones if it is that wide."""
    records: list[Record] = []
    faults, table, width = [], None, 0
    try:
        for block in Files([path], settings, limits, Selection(with_others=True)).blocks():
            records += block.records()
            faults += [(block.place_of(fault), fault) for fault in block.unreadable()]
            table = block if isinstance(block, TableBlock) else None
            width = width or len(flatten(records[:10]))
            if len(records) * width + 100 * len(faults) >= _MOST_CELLS:
                break
    except CutOff:  # a sample needs only the start, and a pipe's is cut here
        if not records:
            raise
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
    columns = _by_column(_with_cells_opened(records) if table else records)
    sample = Sample(name_of(path), columns, is_table=bool(table), declared=settings.columns)
    return _with_plain_numbers(sample, table.separator, settings) if table and table.separator else sample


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


def _with_plain_numbers(sample: Sample, separator: str, settings: FileSettings) -> Sample:
    """Rewrites the columns that look like numbers as `train` would if they were listed as such."""
    raw = {name: cells for name, cells in sample.columns.items() if _looks_like_numbers(name, cells)}
    if not raw:
        return sample
    table, file_keys = pa.table({name: pa.array(cells, pa.string()) for name, cells in raw.items()}), {}
    # In a semicolon file the reader has turned 4,5 into 4.5 already, which must not outvote 25.000,5.
    is_european = separator == ";" and any(
        cell and "." in cell and "," in cell[cell.rindex(".") :] for cells in raw.values() for cell in cells
    )
    decimals = Decimals(sample.origin, separator, settings.decimal or ("," if is_european else None), raw)
    plain = decimals.rewrite(table).to_pydict()
    unclear = next((cell for cells in plain.values() for cell in cells if cell and "," in cell), None)
    if unclear and decimals.mark is None:
        mark = "," if separator == ";" else "."
        meaning = unclear.replace(",", "." if mark == "," else "")
        other = "." if mark == "," else ","
        file_keys["decimal"] = (mark, f'a guess, by which {unclear} is {meaning}. If it is not, write "{other}"')
        plain = Decimals(sample.origin, separator, mark, raw).rewrite(table).to_pydict()
    grouped = frozenset(
        name for name in raw if any(a and len(a) > len(b) for a, b in zip(raw[name], plain[name], strict=True))
    )
    return replace(sample, columns=sample.columns | plain, file_keys=file_keys, grouped=grouped)


def _looks_like_numbers(name: str, cells: list[Any]) -> bool:
    """Those with a mark in them, that is. Words such as NA may stand among them."""
    if not set(map(type, cells)) <= {str, type(None)}:
        return False
    counts = Counter(cells)
    numbers = [cell for cell in counts if cell and _LOOSE_NUMBER.fullmatch(cell)]
    if all(map(str.isdigit, numbers)):
        return False
    filled = Counter({cell: count for cell, count in counts.items() if not is_blank(cell)})
    are_numbers = sum(counts[cell] for cell in numbers) >= 0.9 * filled.total()
    return are_numbers and not are_sizes(name, filled) and not are_lists(name, filled)
