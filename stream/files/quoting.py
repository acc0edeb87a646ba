"""Splits lines of CSV or TSV into cells, and tells the quotes that enclose a value from those that are part of it."""

import csv
import re
from collections.abc import Iterable
from itertools import chain

from onnstream.stream.files.settings import Quotes

csv.field_size_limit(2**31 - 1)  # [limits] event_bytes is the limit that holds

# Programs choose these separators because no value holds them, and most then write a value's quotes as they are.
RARELY_QUOTED = "\t|"
_ESCAPED = re.compile(r'\\(["\\])')


class Splitter:
    """Every line given to it ends in \\n."""

    def __init__(self, separator: str, quotes: Quotes) -> None:
        self.separator = separator
        self.quotes = quotes
        between = re.escape(separator)
        opening = rf'"(?:(?<![^{between}\n]")|(?<=[{between}] "))'  # the quote comes first, which makes a search fast
        self._escaped_cell = re.compile(opening + r'(?:[^"\\\n]++|\\.|"")*+"?')
        self._stray_quote = re.compile(opening + rf'(?!(?:[^"{between}\n]++|"")*+" *[{between}\n])')

    def doubled(self, text: str) -> str:
        """The text with the quotes inside its quoted cells doubled, which is how the parsers take them."""
        if self.quotes != "backslash" or "\\" not in text:
            return text
        return self._escaped_cell.sub(lambda cell: _ESCAPED.sub(_unescaped, cell[0]), text)

    def has_stray_quote(self, text: str) -> bool:
        """Whether a cell starts with a quote that does not close just before the next separator."""
        return bool(self._stray_quote.search(text))

    def bare_cells(self, line: str) -> list[str]:
        """Splits at every separator. Only quotes that enclose a whole cell are taken off."""
        cells = line[:-1].split(self.separator)
        return cells if self.quotes == "none" else [_unquoted(self.doubled(cell)) for cell in cells]

    def cells(self, line: str) -> list[str]:
        """The last cell ends in \\n if its quote is still open."""
        if self.quotes == "none":
            return self.bare_cells(line)
        return next(csv.reader([self.doubled(line)], delimiter=self.separator, skipinitialspace=True))

    def flawless_row(self, line: str, below: Iterable[str]) -> tuple[list[str] | None, int]:
        """A row that may have line breaks in its values, and how many lines were read to find it.

        The cells are None if a quote closes in the middle of a value. If it never closes, the number is 0 too.
        """
        source = chain([self.doubled(line)], (self.doubled('"' + line)[1:] for line in below), [""])
        reader = csv.reader(source, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return None, 0 if next(source, None) is None else reader.line_num


def _unescaped(escape: re.Match[str]) -> str:
    return '""' if escape[1] == '"' else "\\"


def _unquoted(cell: str) -> str:
    return enclosed[1].replace('""', '"') if (enclosed := re.fullmatch(r' *"((?:[^"]|"")*+)" *', cell)) else cell
