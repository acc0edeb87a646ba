"""Reads text as databases export it: \\N or NULL for nothing, and a backslash before a tab, a line break or a quote."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from onnstream.model.errors import Failure
from onnstream.stream.files.columns import holds, matching, respelt
from onnstream.stream.files.opening import Lines
from onnstream.stream.files.settings import FileSettings

_NULLS = ("\\N", "NULL")
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}
_ESCAPE = re.compile(r"\\(x[0-7][0-9a-f]|.)", re.DOTALL)
_ROW = re.compile(r"(?>[^\\\n]++|\\.)*+\n", re.DOTALL)
# ClickHouse writes a list with the escapes of its members alone, and the list's own reader takes those.
_AS_IT_STANDS = r"^\\N$|^\['"


class UnclearEscapes(Failure):
    def __init__(self, file: str, sign: str, likely: str) -> None:
        super().__init__(f'{file}: {sign}. Set [files] escapes = "backslash" if a database wrote it, or "none"')
        self.likely = likely


class Escapes:
    """Unless the settings say, a file with tabs or bars shows it: C:\\dir has no escapes, and Macy\\'s has one."""

    def __init__(self, file: str, separator: str, settings: FileSettings, spelling: int) -> None:
        self._file, self._separator = file, separator
        self._has_nulls = spelling > 2 or settings.escapes == "backslash"  # an older model knows \N as a category
        may_have = spelling > 2 and separator in "\t|" and settings.quotes != "backslash"
        self._is_stated = settings.escapes is not None or not may_have
        self._are_used: bool | None = settings.escapes == "backslash" if self._is_stated else None
        self._has_changed_values = self._has_seen_null = False
        self._after_backslash = re.compile(rf"(?<![^{separator}\n])\\N(?![^{separator}\n])|\\(.)", re.DOTALL)

    def plain_rows(self, runs: Iterator[Lines], longest: int) -> Iterator[Lines]:
        """The same lines, in which every separator, quote and line end is one."""
        unfinished = ""
        for run in runs:
            text, unfinished = unfinished + run.text, ""
            if "\\" in text:
                self._judge(text)
            if self._are_used and any(f"\\{mark}" in text for mark in (self._separator, "\n", '"')):
                text, unfinished = self._with_codes(text)
                if run.lacks_line_end or len(unfinished) > longest:
                    text, unfinished = text + unfinished, ""
            yield run._replace(text=text)
        if unfinished:
            yield Lines(unfinished, 0, None)

    def rewrite(self, table: pa.Table) -> pa.Table:
        return pa.table({name: self._values_of(name, table[name]) for name in table.column_names})

    def _values_of(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        if self._are_used is not False and holds(cells, b"\\"):
            escaped = matching(cells, r"\\")
            if len(escaped := escaped.filter(pc.invert(pc.match_substring_regex(escaped, _AS_IT_STANDS)))):
                if self._are_used is None:
                    sign = f'the backslashes in "{name}" may be text, or escapes such as \\t for a tab'
                    raise UnclearEscapes(self._file, sign, "backslash" if self._has_seen_null else "none")
                self._has_changed_values = True
                cells = respelt(cells, escaped, lambda text: _ESCAPE.sub(_unescaped, text))
        if self._has_nulls and holds(cells, *map(str.encode, _NULLS)):
            return pc.if_else(pc.is_in(cells, pa.array(_NULLS)), "", cells)
        return cells

    def _judge(self, text: str) -> None:
        if self._is_stated or self._are_used is False:
            return
        found = set(self._after_backslash.findall(text))  # "" for a null
        self._has_seen_null |= "" in found
        if found.difference(_CONTROLS, ("", "\\", "'", "\n", self._separator)):
            if self._has_changed_values:
                raise UnclearEscapes(self._file, "some backslashes are written as escapes, and some as text", "none")
            self._are_used = False
        elif found & {"\\", "'"} or ("" in found and found & {"\n", self._separator}):  # Hive has nulls, and no escapes
            self._are_used = True

    def _with_codes(self, text: str) -> tuple[str, str]:
        """Also returns the start of a row that goes on in the next run. Blank lines keep the later rows' numbers."""

        def as_code(escape: re.Match[str]) -> str:
            return f"\\x{ord(escape[1]):02x}" if escape[1] in (self._separator, "\n", '"') else escape[0]

        rows, start = [], 0
        while row := _ROW.match(text, start):
            rows.append(_ESCAPE.sub(as_code, row[0]) + "\n" * (row[0].count("\n") - 1))
            start = row.end()
        return "".join(rows), text[start:]


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)
