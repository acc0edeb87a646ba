"""Finds where a row of CSV or TSV ends, and has Arrow parse the rows.

Arrow cannot say on which line a row stood, and lets a stray quote swallow the rows below it. So it gets only whole rows
in the standard spelling, which has no space before an opening quote, and doubles each quote inside a value.
"""

import codecs
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onnstream.stream.files.opening import as_bytes
from onnstream.stream.files.settings import Quotes

_INSIDE_QUOTES = {"doubled": r'(?>[^"]++|"")*+', "backslash": r'(?>[^"\\]++|\\.|"")*+', "none": "(?!)"}
_STANDARD_CELL = {"doubled": r'|"([^"\n]|"")*"', "backslash": r'|"[^"\\\n]*"', "none": ""}
_LEAST_SPLIT = 2 << 20  # bytes. Arrow's threads take 1 MiB each, and their pieces must be joined afterwards
_ESCAPED = re.compile(r'\\(["\\])')


class RowText(NamedTuple):
    written: str  # as the file has it, with its line end
    standard: str
    width: int
    has_open_quote: bool = False

    @property
    def lines(self) -> int:
        return self.written.count("\n")


def parse(
    standard: bytes, separator: str, width: int, places: Iterable[int], *, in_threads: bool = False
) -> list[pa.ChunkedArray]:
    """The columns at these places. `in_threads` suits only short rows of one line each."""
    names, wanted = list(map(str, range(width))), list(map(str, places))
    if not standard:
        return [pa.chunked_array([], pa.string())] * len(wanted)
    data = codecs.BOM_UTF8 + standard  # Arrow drops one, which must not be a row's own
    is_split = in_threads and len(data) >= _LEAST_SPLIT
    return pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(use_threads=is_split, column_names=names, block_size=None if is_split else len(data)),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=not in_threads, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string()), check_utf8=False
        ),
    ).columns


class Quoting:
    """Every text given to it ends in \\n."""

    def __init__(self, separator: str, quotes: Quotes) -> None:
        self.separator, self.quotes = separator, quotes
        # Programs choose a tab or a bar because no value holds one, and most then write a value's quotes as they are.
        self.is_rarely_used = separator in "\t|"
        inside, end = _INSIDE_QUOTES[quotes], rf"{separator}\n"
        cell = rf'(?: *"{inside}" *|(?! *")[^{end}]*+)'
        self._row = re.compile(rf"(?>{cell}[{separator}])*+{cell}\n", re.DOTALL)
        self._open_row = re.compile(rf'(?>{cell}[{separator}])*+ *"{inside}\Z', re.DOTALL)
        self._quoted = re.compile(rf'(?<![^{end}]) *"({inside})(?:"|\Z)', re.DOTALL)
        self._quoted_or_separator = re.compile(rf'(?<![^{end}])("{_INSIDE_QUOTES["doubled"]}")|[{separator}]')
        self._tolerant_cells = re.compile(rf'( *"{inside}" *(?=[{end}])|[^{end}]*+)[{end}]').findall
        self._standard_lines = rf'^(( *([^ "{end}][^{end}]*)?{_STANDARD_CELL[quotes]})[{end}])*$'

    def is_standard(self, data: bytes) -> bool:
        """Whether each line is a row in the standard spelling. Arrow's patterns are many times quicker than `re`."""
        return b'"' not in data or pc.match_substring_regex(pa.scalar(data), self._standard_lines).as_py()

    def row_at(self, text: str, start: int) -> RowText | None:
        """A row whose quotes all enclose whole cells, and perhaps line breaks."""
        return self.forgiving(row[0]) if (row := self._row.match(text, start)) else None

    def is_open_to_the_end(self, text: str, start: int) -> bool:
        return bool(self._open_row.match(text, start))

    def forgiving(self, text: str) -> RowText:
        """As a spreadsheet reads one row: `"red" shoes` is `red shoes`."""
        if self.quotes == "none" or '"' not in text:
            return self.bare(text)
        is_standard = ' "' not in text and (self.quotes == "doubled" or "\\" not in text)
        standard = text if is_standard else self._quoted.sub(self._respelt, text)
        outside = self._quoted.sub("", text)
        return RowText(text, standard, outside.count(self.separator) + 1, not outside.endswith("\n"))

    def bare(self, line: str) -> RowText:
        """Every separator ends a cell. Only quotes that enclose a whole cell are no part of its value."""
        standard = line
        if '"' in line:
            standard = self.separator.join(map(self._enclosed, line[:-1].split(self.separator))) + "\n"
        return RowText(line, standard, line.count(self.separator) + 1)

    def tolerant(self, line: str) -> RowText:
        """Quotes that enclose a whole cell may hold separators. Every other quote is text."""
        cells = self._tolerant_cells(line)
        return RowText(line, self.separator.join(map(self._enclosed, cells)) + "\n", len(cells))

    def looks_like_several(self, row: RowText) -> bool:
        """Whether the first and the last of its lines would be rows of its width if quotes were only text."""
        first, *others = row.written[:-1].split("\n")
        return bool(others) and first.count(self.separator) == others[-1].count(self.separator) == row.width - 1

    def outline(self, row: RowText) -> list[str]:
        """The cells with their quotes still on, to see quickly which of them a flaw lies in."""
        marked = self._quoted_or_separator.sub(lambda found: found[1] or "\r", row.standard)  # no text holds a \r
        return marked.split("\r")

    def cells_of(self, rows: Sequence[RowText]) -> list[list[str]]:
        """For a few rows of any widths, which Arrow takes as one column."""
        text = "".join("\n".join(self.outline(row)) for row in rows)
        (column,) = parse(as_bytes(text), self.separator, 1, [0])
        cells = (cell.decode(errors="surrogateescape").strip() for cell in column.cast(pa.binary()).to_pylist())
        return [list(islice(cells, row.width)) for row in rows]

    def _respelt(self, quoted: re.Match[str]) -> str:
        return f'"{_ESCAPED.sub(_unescaped, quoted[1]) if self.quotes == "backslash" else quoted[1]}"'

    def _enclosed(self, cell: str) -> str:
        if '"' not in cell:
            return cell
        if self._row.fullmatch(cell + "\n") and (quoted := self._quoted.match(cell)):
            return self._respelt(quoted)
        return '"' + cell.replace('"', '""') + '"'


def _unescaped(escape: re.Match[str]) -> str:
    return '""' if escape[1] == '"' else "\\"
