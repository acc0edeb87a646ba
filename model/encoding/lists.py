"""Lists that a tool has written into one cell of text, with bare separators or in some language's brackets."""

import re
from contextlib import suppress
from typing import Any

import msgspec

_BRACKETS = re.compile(r"""\[(.*)\]|\{(.*)\}|c?\((['"].*|[^,]*+,.*|)\)""", re.DOTALL)
_QUOTED = r""""(?>[^"\\]++|\\.)*+"|'(?>[^'\\]++|\\.)*+'"""
_NUMBER = r"-?[0-9]++(?>\.[0-9]*+)?+"
_ITEM = rf"""\s*+((?>(?:{_QUOTED})(?=\s*+(?:,|\Z))|[^,\[\]{{}}"]*+))\s*+"""
_WITH_COMMAS = re.compile(rf"(?>{_ITEM},)*+{_ITEM}", re.DOTALL)
_WITH_SPACES = re.compile(rf"\s*+(?>(?:{_QUOTED}|{_NUMBER})(?:\s++|\Z))*+", re.DOTALL)
_ITEMS, _SPACED_ITEMS = re.compile(rf"{_ITEM}(?:,|\Z)", re.DOTALL), re.compile(f"{_QUOTED}|{_NUMBER}", re.DOTALL)
_IS_QUOTED = re.compile(_QUOTED, re.DOTALL).fullmatch
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U(?:000[1-9a-f]|0010)[0-9a-f]{4}|.)", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_has_digit = re.compile("[0-9]").search
_NULLS = frozenset(("null", "NULL", "None", "nan"))

_from_json = msgspec.json.Decoder(list[str | int | float | bool | None]).decode


def split_list(text: str) -> list[str]:
    """At the first kind of separator that the text has. Spaces count only between IDs, so New York stays whole."""
    if separator := next((mark for mark in "|,;" if mark in text), None):
        return text.split(separator)
    words = text.split(" ")
    return words if all(map(_has_digit, filter(None, words))) else [text]


def list_in_text(text: str) -> list[Any] | None:
    """The members, perhaps without their repeats, or None if the text is not a list of single values."""
    if not (brackets := _BRACKETS.fullmatch(text)):
        return None
    inside = brackets[brackets.lastindex or 0]
    if text[0] == "[":
        with suppress(msgspec.DecodeError):
            return _from_json(text)
        if _WITH_SPACES.fullmatch(inside):
            return [_member(item.removesuffix(".")) for item in dict.fromkeys(_SPACED_ITEMS.findall(inside))]
    if _WITH_COMMAS.fullmatch(inside):
        return [_member(item.rstrip()) for item in dict.fromkeys(_ITEMS.findall(inside))]
    return None


def _member(item: str) -> str | None:
    if item.endswith(("'", '"')) and _IS_QUOTED(item):
        return _ESCAPE.sub(_unescaped, item[1:-1])
    return None if item in _NULLS else item


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)
