"""The lines of a CSV of scores, each after the cells that `--keep` names."""

import re
from collections.abc import Iterable, Sequence

_NEEDS_QUOTES = re.compile(r'[",\r\n]|^\s|\s$').search
# An ID such as -Mx_9 stays as it is, or it would no longer match. A spreadsheet can run nothing so plain.
_MAY_BE_FORMULA = re.compile(r"\s*(=|[-+@](?![\w.-]*\Z))").match
EMPTY = '""'  # a blank line would be no row at all to most readers of CSV


def line_of(kept: Iterable[str], scores: Sequence[str]) -> str:
    return ",".join([*map(_as_cell, kept), *scores]) + "\n"


def _as_cell(text: str) -> str:
    text = "'" + text if _MAY_BE_FORMULA(text) else text
    text = text if text.isascii() else text.encode(errors="replace").decode()  # JSON may hold half a character
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES(text) else text
