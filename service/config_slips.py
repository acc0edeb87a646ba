"""Slips in typing a configuration: those that TOML refuses without saying why, and those that would pass unnoticed."""

import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr

from onnstream.model.encoding.paths import argument_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.encoding.values import SPACES
from onnstream.service.config_keys import kinds_within
from onnstream.stream.files.names import plain

_QUOTES = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_IN_QUOTES = re.compile(rf"[{_QUOTES}].*[{_QUOTES}]|.*[{_QUOTES}]\s*,\s*[{_QUOTES}].*", re.DOTALL).fullmatch
_UNFILLED = re.compile(r"\$\{\w+(:?-.*)?\}|\$\(\w+\)|\{\{.*\}\}")
_UNFILLED_IN_A_PATH = re.compile(r"\$[A-Za-z_]|%[A-Z_]+%")
_ONE_NAME = r"[\w.*()\[\]-]+"
_SEVERAL_NAMES = re.compile(rf"{_ONE_NAME}((\s*[,;]\s*{_ONE_NAME}){{2,}}|\s*[,;]\s*(?![A-Z]){_ONE_NAME})").fullmatch
_NEARLY_A_CALL = re.compile(r"(hour|weekday)\s*\(\s*(.+?)\s*\)", re.IGNORECASE).fullmatch
_GROUPED_BY_A_POINT = re.compile(r"[1-9]\d{0,2}\.\d\d0").fullmatch  # a fraction would not end in 0
_SINCE_1970 = re.compile(r"0|1\d{9}(\d{3})?(\.\d+)?").fullmatch
_NAMES_OF_COLUMNS = {"id", "time", "column", "fields", "pair_dims"}  # and all of [features]

# What a line that is no TOML looks like. No advice quotes the line, which may hold a secret.
_CAUSES = (
    (r"^\s*(```|~~~)", "Remove the code fence"),
    (r"[\u00a0\u2000-\u200b\u202f\u3000\ufeff]", "It has a no-break or invisible space. Type a plain one"),
    (r"[\u2018\u2019\u201c-\u201e\u00ab\u00bb]", 'It has curly quotes. Type straight ones, as in "text"'),
    (r"[\u2013\u2014\u2212]", "It has a typographic dash. Type a plain one"),
    (r'"[^"]*\\', "A backslash in double quotes starts an escape. Write / in a path, or use 'single quotes'"),
    (r"^\s*(;|//)", "A comment starts with #"),
    (r"^\s*[\w.-]+\s*:", "Write key = value, with no colon"),
    (r"^\s*[{]", "This looks like JSON. Write [section], and under it key = value"),
    (r"=\s*(?i:true|false|yes|no|on|off)\s*(#|$)", "Write true or false, in lower case"),
    (r"=\s*(?i:none|null|nil)?\s*(#|$)", "TOML has no empty value. Leave the key out"),
    (r"=\s*-?\d+([,' ]+\d+)+\s*(#|$)", "Write a number as 1200.5, and a list in square brackets"),
    (r"=\s*-?\d[\d.]* ?[A-Za-z%]+\s*(#|$)", "Write the number with no unit, or text in double quotes"),
    (r"""=\s*["'].*["']\s*,\s*["']""", "Write a list in square brackets"),
)


class Slip(ValueError):
    def __init__(self, place: Sequence[str], problem: str) -> None:
        super().__init__(f"[{place[0]}] {'.'.join(place[1:])} {problem}")
        self.place = tuple(place)


class WrittenFloat(float):
    """A number that remembers how the file wrote it."""

    def __init__(self, text: str) -> None:
        self.text = text


def why_not_toml(text: str, error: str) -> str:
    if re.search("Cannot (overwrite|declare|redefine|mutate)|Duplicate", error):
        return "That key or section is there twice. Keep one"
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    causes = (advice for pattern, advice in _CAUSES if re.search(pattern, line))
    return next(causes, 'Write key = "text", a number or a [list]')


def without_slips(given: Any, annotation: Any, place: tuple[str, ...] = ()) -> Any:
    """What was given for a type, with no space around its texts. Raises Slip where it would be misread."""
    kinds = kinds_within(annotation)
    section = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
    if section and isinstance(given, dict):
        fields = {field.alias or name: field.annotation for name, field in section.model_fields.items()}
        return {key: without_slips(value, fields.get(key), (*place, key)) for key, value in given.items()}
    if section or annotation is None:
        return given
    if isinstance(given, dict):
        return {key: without_slips(value, annotation, (*place, key)) for key, value in given.items()}
    is_of_columns = place[0] == "features" or place[1] in _NAMES_OF_COLUMNS
    if isinstance(given, list):
        if is_of_columns and place[1] not in ("defaults", "history") and holds_several_names(given):
            raise Slip(place, 'has several names in one text. Give each its own quotes, as in ["site", "ad"]')
        return [without_slips(item, annotation, place) for item in given]
    if place[:2] != ("features", "defaults"):  # which are values of the events
        is_path = Path in kinds or place == ("store", "url")
        if problem := _in_a_number(given, kinds, place[1]) or _in_a_text(given, kinds, is_of_columns, is_path):
            raise Slip(place, problem)
        if isinstance(given, str) and SecretStr not in kinds:
            return given.strip(SPACES)
    return float(given) if isinstance(given, WrittenFloat) else given


def holds_several_names(names: Sequence[object]) -> bool:
    """Beside other names, a comma is taken for part of one. So it is in a heading such as "Price, USD"."""
    return len(names) == 1 and isinstance(names[0], str) and bool(_SEVERAL_NAMES(names[0]))


def slip_in_a_name(name: str) -> str | None:
    """A name is hashed with its values and sought in each event as it stands, so none is mended in silence."""
    if name != name.strip(SPACES):
        return "has a space around a name. Remove it"
    return "has quotes inside its quotes. Remove them, and type straight ones" if _IN_QUOTES(name) else None


def refuse_confusable_names(features: FeatureSettings, converted_at: str | None) -> None:
    """A table's columns match in any letter case, so two such names would be one column."""
    outcomes = filter(None, (features.label, features.logged_ctr, features.propensity, converted_at))
    earlier = {plain(name): name for name in outcomes}
    for name in features.fields:
        if (other := earlier.setdefault(plain(name), name)) != name:
            raise ValueError(f'[features] names "{name}" beside "{other}", which differs only in letter case. Keep one')
        if (call := _NEARLY_A_CALL(name)) and not argument_of(name) and call[2] in features.times:
            raise ValueError(f'[features] names "{name}". Write it as "{call[1].lower()}({call[2]})"')


def _in_a_number(given: Any, kinds: set[Any], key: str) -> str | None:
    text = given.text if isinstance(given, WrittenFloat) else str(given).strip()
    if datetime in kinds and text.replace(".", "", 1).isdigit() and not _SINCE_1970(text):
        return f'= {text} would count from 1970. Write a time such as "2025-03-01T00:00:00Z"'
    if not kinds & {int, float} or kinds & {str, bool}:
        return None
    if isinstance(given, bool):
        return f"= {text.lower()} should be a number"
    if _GROUPED_BY_A_POINT(text) and (int in kinds or key.endswith(("_seconds", "_ms"))):
        return f"= {text} could be {float(text):g} or {text.replace('.', '')}. Write one of those"
    return None


def _in_a_text(given: Any, kinds: set[Any], is_of_columns: bool, is_path: bool) -> str | None:
    if not isinstance(given, str):
        return None
    if is_of_columns:
        return slip_in_a_name(given)
    text = given.strip(SPACES)
    find = _UNFILLED.fullmatch if SecretStr in kinds else _UNFILLED.search
    if find(text) or (is_path and _UNFILLED_IN_A_PATH.search(text)):
        return "holds a variable, which nothing fills in. Write its value, or set ONNSTREAM_SECTION__KEY"
    if _IN_QUOTES(text) and SecretStr not in kinds:
        return "has quotes as part of its text. Remove them"
    return _in_a_path(text) if is_path else None


def _in_a_path(text: str) -> str | None:
    if not text:
        return "should not be empty"
    if re.search(r"[\x00-\x1f]", text):
        return "has a control character, which a backslash in double quotes makes of the next letter. Write / instead"
    if os.name != "nt" and re.search(r"^[A-Za-z]:/|\\", text):
        return "is a Windows path, and this is not Windows. Write the path as this machine has it, with /"
    if re.match(r"(?i)(s3a?|gs|file|https?|arn):(?!//)|s3//", text):
        return "is neither a path nor a URL. A URL has ://, as in s3://bucket/prefix"
    return None
