"""Reads CSV and TSV. A run in which every line is a good row is parsed as it stands. Any other is sorted out first."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.encoding.values import BadValue, parse_label
from onnstream.model.errors import Failure
from onnstream.stream.files.blocks import Contents, Fault, TableBlock, too_long
from onnstream.stream.files.decimals import Decimals
from onnstream.stream.files.dialect import Dialect
from onnstream.stream.files.doubts import BACKSLASH_ESCAPES, Doubts
from onnstream.stream.files.escapes import Escapes
from onnstream.stream.files.opening import UNDECODED, WRONG_ENCODING, CutOff, Lines, as_bytes
from onnstream.stream.files.quoting import Quoting, RowText, parse
from onnstream.stream.files.settings import FileSettings

_UNCLOSED = 'a quote is opened and never closed. If no value in the file is quoted, set [files] quotes = "none"'
_MOST_LINES_IN_A_ROW = 1000
_TELLING_SEPARATORS = 6  # so many, in just the right lines of one value, are no accident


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
        self._quoting = Quoting(dialect.separator, settings.quotes)
        self._with_backslashes = Quoting(dialect.separator, "backslash")
        self._is_blank = re.compile(rf'(?>[\s{dialect.separator}]|"\s*"(?!"))*+', re.ASCII).fullmatch
        self._escapes = Escapes(doubts.file, dialect.separator, settings, selection.spelling)
        # An older model knows 0,5 only as 0.5, and `"red" shoes` as `red shoes`.
        texts = {*selection.kept, *((*selection.categories, *selection.lists) if selection.spelling > 2 else ())}
        self._decimals = Decimals(doubts.file, dialect.separator, settings.decimal, selection.numbers, texts)
        self._drops_stray_quotes = selection.spelling <= (1 if self._quoting.is_rarely_used else 2)
        self._label = chosen.get(selection.label) if selection.label else None
        self._trusts_quotes = "quotes" in settings.model_fields_set
        fields = chosen.keys() - set(selection.kept)
        # Bare separators are a spreadsheet's padding, unless the file holds fields alone, which may all be missing.
        self._keeps_blank_rows = selection.label is None and not selection.with_others and len(fields) == self._width

    def blocks(self, runs: Iterator[Lines]) -> Iterator[TableBlock]:
        unfinished, next_line = "", self._dialect.lines_above + 1
        for run in self._escapes.plain_rows(runs, self._longest):
            text = unfinished + (run.text.split("\n", next_line - 1)[-1] if run.first == 1 else run.text)
            run = run._replace(text=text, first=next_line)
            if block := self._as_it_stands(run):
                unfinished, next_line = "", next_line + len(block.lines)
            else:
                block, unfinished = self._row_by_row(run, is_last=run.lacks_line_end)
                next_line += text.count("\n") - unfinished.count("\n")
            if run.lacks_line_end and block.contents:
                block = replace(block, contents=block.contents.without_line_end())
            yield block
        if unfinished:
            yield self._row_by_row(Lines(unfinished, next_line, None), is_last=True)[0]

    def _as_it_stands(self, run: Lines) -> TableBlock | None:
        try:
            data = run.text.encode()
            if (self._dialect.header and self._dialect.header in run.text) or not self._quoting.is_standard(data):
                return None
            columns = self._parse(data, in_threads=True)
        except (UnicodeEncodeError, pa.ArrowInvalid):
            return None
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        if np.diff(ends, prepend=0).max(initial=0) > self._longest or _has_empty_row(columns):
            return None
        return self._block(run, columns, run.first + np.arange(len(ends)), [], Contents(data, ends))

    def _row_by_row(self, run: Lines, *, is_last: bool) -> tuple[TableBlock, str]:
        """Also returns the lines of a last row whose quote may close in the next run."""
        good, numbers, faults, written = [], [], [], []
        start, number, open_since = 0, run.first, 0
        while start < len(run.text) and (found := self._row_at(run.text, start, number, is_last=is_last)):
            row, flaw = found
            start += len(row.written)
            if flaw or self._is_event(row):
                written.append(as_bytes(row.written))
                if run.lacks_line_end and start == len(run.text):
                    self._require_whole(row, number)
                if len(written[-1]) > self._longest:
                    faults.append(Fault(number, "too_large", too_long(self._longest)))
                elif flaw := flaw or self._flaw_in(row):
                    faults.append(Fault(number, "bad_row", flaw))
                else:
                    good.append(row.standard)
                    numbers.append(number)
                    open_since = open_since if row.has_open_quote else 0
                if row.has_open_quote and not open_since:
                    open_since = number
            number += row.lines
        # A stray quote has good rows after it. One that was cut off has only the rest of its value.
        if is_last and open_since:
            raise CutOff.in_row(self._doubts.file, f"the quote in line {open_since} is still open at its end")
        columns, contents = self._parse(as_bytes("".join(good))), Contents.of([row[: self._longest] for row in written])
        return self._block(run, columns, np.array(numbers, np.int64), faults, contents), run.text[start:]

    def _parse(self, data: bytes, *, in_threads: bool = False) -> list[pa.ChunkedArray]:
        separator = self._dialect.separator
        columns = parse(data, separator, self._width, self._chosen.values(), in_threads=in_threads)
        if b" " in data or b'"' in data or (separator != "\t" and b"\t" in data):
            return [pc.ascii_trim_whitespace(column) for column in columns]
        return columns

    def _block(
        self, run: Lines, columns: list[pa.ChunkedArray], lines: np.ndarray, faults: list[Fault], contents: Contents
    ) -> TableBlock:
        written = pa.table(columns, names=list(self._chosen))
        if "\\" in run.text or "NULL" in run.text:
            written = self._escapes.rewrite(written)
        table = self._decimals.rewrite(written, run.text)
        self._decimals.require_clear(table)
        kept = contents if self._with_contents else None
        return TableBlock(lines, faults, run.fraction_read, table, self._dialect.separator, written, contents=kept)

    def _row_at(self, text: str, start: int, number: int, *, is_last: bool) -> tuple[RowText, str | None] | None:
        """The row that starts here and what is wrong with its quotes, or None if lines yet to come will decide it."""
        quoting, width, line = self._quoting, self._width, text[start : text.index("\n", start) + 1]
        if '"' not in line or quoting.quotes == "none":
            return quoting.bare(line), None
        row = quoting.row_at(text, start)
        if row and row.width == width and row.lines <= _MOST_LINES_IN_A_ROW and not self._is_several(row, number):
            return row, None
        if not row and not is_last and len(text) - start <= self._longest and quoting.is_open_to_the_end(text, start):
            return None

        forgiving, bare = quoting.forgiving(line), quoting.bare(line)
        fits = forgiving.width == width and not forgiving.has_open_quote
        if fits and self._drops_stray_quotes:
            return forgiving, None
        escaped = self._with_backslashes.row_at(text, start) if quoting.quotes == "doubled" else None
        has_escapes = escaped and escaped.width == width and '\\"' in escaped.written
        if escaped and has_escapes and (escaped.lines == 1 or bare.width != width):
            is_harmless = fits and self._chosen_in(escaped) == self._chosen_in(forgiving)
            return escaped, None if is_harmless else BACKSLASH_ESCAPES
        if quoting.is_rarely_used and bare.width == width:
            return bare, None
        if (tolerant := quoting.tolerant(line)).width == width:
            return tolerant._replace(has_open_quote=forgiving.has_open_quote), None
        return forgiving, _UNCLOSED if forgiving.has_open_quote else None

    def _is_several(self, row: RowText, number: int) -> bool:
        """Whether two stray quotes have made one row of several. Their labels tell, where those are read."""
        quoting = self._quoting
        if row.lines == 1:
            return False
        if quoting.is_rarely_used and quoting.looks_like_several(row):
            return True
        if self._label is None and (quoting.is_rarely_used or self._trusts_quotes):
            return False
        lines = [line + "\n" for line in row.written.split("\n") if not self._is_blank(line)]
        whole = sum(map(self._is_whole_row, lines))
        if whole < 2 or 2 * whole < len(lines):
            return False
        is_clear = self._label is not None or (whole - 1) * (self._width - 1) >= _TELLING_SEPARATORS
        if not is_clear and self._doubts.selection.names:
            raise Failure(
                f"{self._doubts.file}: lines {number} to {number + row.lines - 1} may be several rows with stray "
                'quotes, or one whose value has line breaks. Set [files] quotes = "none" for several, or "doubled"'
            )
        return True

    def _is_whole_row(self, line: str) -> bool:
        if (row := self._quoting.tolerant(line)).width != self._width or self._label is None:
            return row.width == self._width
        try:
            parse_label(self._quoting.outline(row)[self._label].strip(' "\n'), default=0)
        except BadValue:
            return False
        return True

    def _chosen_in(self, row: RowText) -> list[str]:
        cells = self._quoting.outline(row)
        return [cells[place] for place in self._chosen.values()]

    def _is_event(self, row: RowText) -> bool:
        if self._is_blank(row.standard):
            return self._keeps_blank_rows and row.width == self._width and bool(row.written.strip())
        return row.written.removeprefix("\ufeff") != self._dialect.header

    def _flaw_in(self, row: RowText) -> str | None:
        if row.width != self._width:
            return f"the row has {row.width} cells, and the others have {self._width}"
        if UNDECODED.search(row.written) and UNDECODED.search("".join(self._chosen_in(row))):
            return f"the row {WRONG_ENCODING}"
        return None

    def _require_whole(self, row: RowText, line: int) -> None:
        """For a last row with no line end."""
        if len(row.written) > self._longest:  # its end was not kept
            return
        if UNDECODED.match(row.written[-2]):
            raise CutOff.in_row(self._doubts.file, f"line {line} ends inside a character")
        if row.lines == 1 and self._quoting.forgiving(row.written).has_open_quote:
            raise CutOff.in_row(self._doubts.file, f"the quote in line {line} is still open at its end")
        if row.width < self._width:
            raise CutOff.in_row(self._doubts.file, f"line {line} ends after {row.width} of {self._width} cells")


def _has_empty_row(columns: list[pa.ChunkedArray]) -> bool:
    empty = pa.scalar(True)
    for column in columns:
        empty = pc.and_(empty, pc.equal(column, ""))
        if not pc.any(empty).as_py():
            return False
    return True
