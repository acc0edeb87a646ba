"""Reads the values that are to be forgotten. No error shows one, since it may be someone's ID."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from onnstream.model.encoding.values import SPACES
from onnstream.model.errors import ConfigError
from onnstream.stream.files.names import letters
from onnstream.stream.files.opening import OpenFile, require_files

MOST_VALUES = 5_000_000
_LONGEST_LINE, _RUN = 1 << 16, 1 << 20
_SEPARATORS = ",;\t|"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_QUOTED = re.compile(r"""=?"((?>[^"]|"")*+)"|'([^']*)'|“([^”]*)”""")
_HAS_COLUMNS = re.compile(r'[,;\t]|^\[|^\{\s*"|^"')
_ROUNDED = re.compile(r"-?[0-9][.,][0-9]+E\+[0-9]{2}")

Line = tuple[int, str]


def read_values(field: str, given: Sequence[str], files: Sequence[Path]) -> list[str]:
    require_files(files)
    for number, value in enumerate(given, 1):
        if value == "-" or value.startswith("--"):
            raise ConfigError(f"value {number} looks like an option. See --help, or give it in a --file")
        if _NOT_TEXT.search(value) or not value.strip(SPACES):
            raise ConfigError(f"value {number} is empty, or is not UTF-8 text. Give it as the events have it")
    values = list(islice(chain(given, *(_values_in(path, field) for path in files)), MOST_VALUES + 1))
    if len(values) > MOST_VALUES:
        raise ConfigError(f"one command takes up to {MOST_VALUES:,} values. Split the file, and run it for each part")
    if not values:
        raise ConfigError("there is no value to forget. Give some after the field, or a --file that has one a line")
    return values


def _values_in(path: Path, field: str) -> Iterator[str]:
    with (file := OpenFile(path)):
        lines = _lines_of(file)
        if not (first := next(lines, None)):
            return
        header = _column_named(field, first[1])
        for number, line in lines if header else chain([first], lines):
            value = _cell(line, *header) if header and header[2] > 1 else _whole(line)
            if value is None:
                raise ConfigError(
                    f"{file.name}, line {number:,}: it does not hold one value. Put a value that has a comma in "
                    "quotes. For a table, name the field in its first line, and give each line as many cells"
                )
            if _ROUNDED.fullmatch(value):
                raise ConfigError(
                    f"{file.name}, line {number:,}: a spreadsheet has rounded this value. Export the column as text"
                )
            if value:
                yield value


def _lines_of(file: OpenFile) -> Iterator[Line]:
    """Those that hold anything."""
    for run in file.lines("utf-8", _RUN, _LONGEST_LINE):
        if _NOT_TEXT.search(run.text):
            raise ConfigError(f"{file.name} is not UTF-8 text. Save it as UTF-8, with one value a line")
        for number, line in enumerate(run.text.split("\n"), run.first):
            if len(line) > _LONGEST_LINE:
                raise ConfigError(
                    f"{file.name}, line {number:,}: it has over {_LONGEST_LINE:,} characters. Give one value a line"
                )
            if line.strip(SPACES + _SEPARATORS + '"') and not (number == 1 and line.startswith("sep=")):
                yield number, line


def _column_named(field: str, line: str) -> tuple[str, int, int] | None:
    """Where the line is a header: its separator, the field's place, and the count of columns."""
    tables = {separator: _cells(line, separator) for separator in _SEPARATORS}
    for separator in sorted(tables, key=lambda separator: -len(tables[separator])):
        cells = tables[separator]
        places = [at for at, cell in enumerate(cells) if cell == field]
        if places := places or [at for at, cell in enumerate(cells) if letters(cell) == letters(field)]:
            return separator, places[0], len(cells)
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip(SPACES) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _cell(line: str, separator: str, place: int, columns: int) -> str | None:
    cells = _cells(line, separator)
    return _unquoted(cells[place]) if place < len(cells) and not any(cells[columns:]) else None


def _whole(line: str) -> str | None:
    """A spreadsheet may have written empty cells around it."""
    text = line.strip(SPACES + ",;")
    return None if _HAS_COLUMNS.search(text) and not _QUOTED.fullmatch(text) else _unquoted(text)


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[quoted.lastindex or 0].replace('""', '"').strip(SPACES) if quoted else text
