"""Reads CSV and TSV.

Arrow parses the runs in which every line is one good row. It cannot say on which line a row stood, so any other run
goes to the standard library's slower parser.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onnstream.stream.files.blocks import Contents, Fault, TableBlock, too_long
from onnstream.stream.files.decimals import Decimals
from onnstream.stream.files.dialect import Dialect
from onnstream.stream.files.doubts import Doubts
from onnstream.stream.files.opening import UNDECODED, WRONG_ENCODING, CutOff, Lines, as_bytes
from onnstream.stream.files.quoting import RARELY_QUOTED, Splitter
from onnstream.stream.files.settings import FileSettings

BACKSLASH_ESCAPES = 'a quote is written as \\", as Spark does. Set [files] quotes = "backslash"'
_UNCLOSED = 'a quote is opened and never closed. If no value in the file is quoted, set [files] quotes = "none"'
_MOST_LINES_IN_A_ROW = 1000


class _Cut(NamedTuple):
    cells: list[str]
    lines: int = 1
    flaw: str | None = None


class DelimitedReader:
    """`chosen` gives the place of each column to read."""

    def __init__(
        self, dialect: Dialect, chosen: dict[str, int], settings: FileSettings, longest: int, doubts: Doubts
    ) -> None:
        selection = doubts.selection
        self._dialect = dialect
        self._width = len(dialect.columns)
        self._chosen = chosen
        self._longest = longest
        self._doubts = doubts
        self._with_contents = selection.with_contents
        self._splitter = Splitter(dialect.separator, settings.quotes)
        self._with_backslashes = Splitter(dialect.separator, "backslash")
        self._decimals = Decimals(doubts.file, dialect.separator, settings.decimal, selection.numbers)
        self._drops_stray_quotes = selection.spelling == 1  # such a model knows `"red" shoes` as `red shoes`
        # Bare separators are a spreadsheet's padding, unless the file holds fields alone, which may all be missing.
        self._keep_empty = selection.label is None and not selection.with_others and len(chosen) == self._width

    def blocks(self, runs: Iterator[Lines]) -> Iterator[TableBlock]:
        unfinished, next_line = "", self._dialect.lines_above + 1
        for run in runs:
            text = unfinished + (run.text.split("\n", next_line - 1)[-1] if run.first == 1 else run.text)
            if (table := self._parse_clean(text)) is not None:
                lines = np.arange(next_line, next_line + len(table))
                block = TableBlock(lines, [], run.fraction_read, table, contents=self._contents_by_line(text))
                unfinished, next_line = "", next_line + len(table)
            else:
                rest = run._replace(text=text, first=next_line)
                block, unfinished = self._parse_by_line(rest, is_last=run.lacks_line_end)
                next_line += text.count("\n") - unfinished.count("\n")
            if run.lacks_line_end and block.contents:
                block = replace(block, contents=block.contents.without_line_end())
            yield self._tidy(block, text)
        if unfinished:
            block, _ = self._parse_by_line(Lines(unfinished, next_line, None), is_last=True)
            yield self._tidy(block, unfinished)

    def _tidy(self, block: TableBlock, text: str) -> TableBlock:
        return replace(block, table=self._decimals.rewrite(block.table, text), separator=self._dialect.separator)

    def _contents_by_line(self, text: str) -> Contents | None:
        if not self._with_contents:
            return None
        data = text.encode()
        return Contents(data, np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1)

    def _has_doubtful_quote(self, text: str) -> bool:
        """Whether Arrow, which forgives any quote, might misread one."""
        last = self._splitter.cells(text[text.rfind("\n", 0, -1) + 1 :])
        return (
            ' "' in text
            or bool(last and last[-1].endswith("\n"))
            or (self._splitter.quotes == "doubled" and '\\"' in text)
            or (
                self._splitter.separator in RARELY_QUOTED
                and self._splitter.has_stray_quote(self._splitter.doubled(text))
            )
        )

    def _parse_clean(self, text: str) -> pa.Table | None:
        separator, has_quotes = self._dialect.separator, self._splitter.quotes != "none" and '"' in text
        if (has_quotes and self._has_doubtful_quote(text)) or (self._dialect.header and self._dialect.header in text):
            return None
        places = [str(place) for place in self._chosen.values()]
        try:
            data = self._splitter.doubled(text).encode()
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=[str(place) for place in range(self._width)]),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, quote_char='"' if has_quotes else False, newlines_in_values=has_quotes
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=places, column_types=dict.fromkeys(places, pa.string()), check_utf8=False
                ),
            )
        except (UnicodeEncodeError, pa.ArrowInvalid):
            return None
        line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if len(line_ends) != len(table) or np.diff(line_ends, prepend=-1).max() > self._longest:
            return None
        columns = table.columns
        if " " in text or (separator != "\t" and "\t" in text):
            columns = [pc.ascii_trim_whitespace(column) for column in columns]
        return None if _has_empty_row(columns) else pa.table(columns, names=list(self._chosen))

    def _parse_by_line(self, run: Lines, *, is_last: bool) -> tuple[TableBlock, str]:
        """Also returns the lines of a last row whose quote may close in the next run."""
        lines = [line + "\n" for line in run.text.split("\n")[:-1]]
        rows, numbers, faults, texts, place = [], [], [], [], 0
        while place < len(lines) and (cut := self._cut(lines, place, run.first + place, is_last=is_last)):
            text = "".join(lines[place : place + cut.lines])
            cells = [cell.strip(" \t\n\v\f") for cell in cut.cells]
            is_row = cut.flaw or any(cells) or (self._keep_empty and text.strip() and len(cells) == self._width)
            if is_row and text.removeprefix("\ufeff") != self._dialect.header:
                texts.append(text)
                if run.lacks_line_end and place + cut.lines == len(lines):
                    self._require_whole(text, cut, run.first + place)
                if fault := self._fault(text, cells, cut.flaw):
                    faults.append(Fault(run.first + place, *fault))
                else:
                    rows.append(cells)
                    numbers.append(run.first + place)
            place += cut.lines
        # A stray quote has good rows after it. One that was cut off has only the rest of its value.
        unclosed = [
            fault.line for fault in faults if fault.detail == _UNCLOSED and fault.line > max(numbers[-1:] or [0])
        ]
        if is_last and unclosed:
            raise CutOff(self._doubts.file, f"the quote in line {unclosed[0]} is still open at its end")
        columns = list(zip(*rows, strict=True)) or [()] * self._width
        table = pa.table({name: pa.array(columns[column], pa.string()) for name, column in self._chosen.items()})
        contents = Contents.of([as_bytes(text)[: self._longest] for text in texts]) if self._with_contents else None
        block = TableBlock(np.array(numbers, np.int64), faults, run.fraction_read, table, contents=contents)
        return block, "".join(lines[place:])

    def _require_whole(self, text: str, cut: _Cut, line: int) -> None:
        """For a last row with no line end."""
        if len(text) > self._longest:  # its end was not kept
            return
        if UNDECODED.match(text[-2]):
            raise CutOff(self._doubts.file, f"line {line} ends inside a character")
        if cut.lines == 1 and self._splitter.cells(text)[-1].endswith("\n"):
            raise CutOff(self._doubts.file, f"the quote in line {line} is still open at its end")
        if len(cut.cells) < self._width:
            raise CutOff(self._doubts.file, f"line {line} ends after {len(cut.cells)} of {self._width} cells")

    def _cut(self, lines: list[str], place: int, number: int, *, is_last: bool) -> _Cut | None:
        """The row that starts at this place, or None if lines that are yet to come will decide it."""
        line, splitter, width = lines[place], self._splitter, self._width
        if '"' not in line or splitter.quotes == "none":
            return _Cut(splitter.cells(line))
        below = range(place + 1, min(len(lines), place + _MOST_LINES_IN_A_ROW))
        flawless, span = splitter.flawless_row(line, (lines[at] for at in below))
        if flawless and len(flawless) == width and span == 1:
            return _Cut(flawless)
        may_close = span == 0 and not is_last and len(below) + 1 < _MOST_LINES_IN_A_ROW
        if may_close and sum(map(len, lines[place:])) <= self._longest:
            return None

        if flawless and len(flawless) == width:
            if any(len(splitter.bare_cells(lines[at])) != width for at in (place, place + span - 1)):
                return _Cut(flawless, span)
            if splitter.separator not in RARELY_QUOTED:
                self._doubts.about_quote(number, span)
                return _Cut(flawless, span)
        forgiving = splitter.cells(line)
        is_open = forgiving[-1].endswith("\n")
        fits = len(forgiving) == width and not is_open
        if fits and self._drops_stray_quotes:
            return _Cut(forgiving)
        if splitter.quotes == "doubled" and any('\\"' in other for other in lines[place : place + max(span, 1)]):
            escaped, span = self._with_backslashes.flawless_row(line, (lines[at] for at in below))
            if escaped and len(escaped) == width and (span == 1 or len(splitter.bare_cells(line)) != width):
                is_harmless = fits and all(escaped[at] == forgiving[at] for at in self._chosen.values())
                return _Cut(escaped, span, None if is_harmless else BACKSLASH_ESCAPES)
        if splitter.separator in RARELY_QUOTED and len(bare := splitter.bare_cells(line)) == width:
            return _Cut(bare)
        return _Cut(forgiving, flaw=_UNCLOSED if is_open else None)

    def _fault(self, text: str, cells: list[str], flaw: str | None) -> tuple[str, str] | None:
        if len(text.encode(errors="replace")) > self._longest:
            return "too_large", too_long(self._longest)
        if flaw:
            return "bad_row", flaw
        if len(cells) != self._width:
            return "bad_row", f"the row has {len(cells)} cells, and the others have {self._width}"
        if not text.isascii() and any(UNDECODED.search(cells[place]) for place in self._chosen.values()):
            return "bad_row", f"the row {WRONG_ENCODING}"
        return None


def _has_empty_row(columns: list[pa.ChunkedArray]) -> bool:
    empty = pa.scalar(True)
    for column in columns:
        empty = pc.and_(empty, pc.equal(column, ""))
        if not pc.any(empty).as_py():
            return False
    return True
