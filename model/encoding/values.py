"""What one raw value means. These plain functions are the definition; the text kernels only hurry the usual cases."""

import math
import re
import reprlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

REASONS = ("empty", "too_large", "too_deep", "not_json", "not_object", "no_label", "bad_label", "bad_value", "bad_time")
ABSENT: Any = object()

MAX_SCALE = 1e38  # a scaled value must fit a float32
MIN_WEIGHT, MAX_WEIGHT = 1e-6, 1e6
MILLISECONDS_FROM = 1e11  # the year 5138 in seconds, and 1973 in milliseconds
MAX_TIME = 1000 * MILLISECONDS_FROM

_INTEGER_AS_FLOAT = re.compile(r"-?[0-9]+\.0")
_LABEL_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class BadValue(ValueError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


def _bad(value: object, cause: str, reason: str = "bad_value") -> BadValue:
    return BadValue(reason, f"{reprlib.repr(value)} {cause}")


def lookup(record: Mapping[str, Any], name: str) -> Any:
    """The value under a flat key or, failing that, at the end of a dotted path."""
    if name in record:
        return record[name]
    dot = -1
    while (dot := name.find(".", dot + 1)) >= 0:
        inner = record.get(name[:dot])
        if isinstance(inner, dict) and (value := lookup(inner, name[dot + 1 :])) is not ABSENT:
            return value
    return ABSENT


def category_text(value: object) -> str:
    """The one spelling of a category. The missing value is the empty text."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple | dict):
        raise _bad(value, "is not a single value; lists belong under multi_valued, and objects take a dotted name")
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _bad(value, "is not a finite number")
        if abs(value) >= 1e16:
            return str(int(value))
    text = str(value)
    return text[:-2] if text.endswith(".0") and _INTEGER_AS_FLOAT.fullmatch(text) else text


def category_list(value: object) -> list[str]:
    """The distinct categories of a multi-valued field: the missing value alone where there are none."""
    members = value.split("|") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    return [text for text in dict.fromkeys(map(category_text, members)) if text] or [""]


def parse_number(value: Any) -> float | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (isinstance(value, str) and "_" in value):
        raise _bad(value, "is not a finite number")
    return number


def parse_number_between(value: object, low: float, high: float) -> float | None:
    number = parse_number(value)
    if number is not None and not low <= number <= high:
        raise _bad(value, f"is not between {low:g} and {high:g}")
    return number


def parse_label(value: object) -> float:
    if isinstance(value, str) and (word := _LABEL_WORDS.get(value.strip().lower())) is not None:
        return word
    try:
        number = parse_number(value)
    except BadValue:
        number = math.nan
    if number is None:
        raise BadValue("no_label", "the label is missing")
    if number not in (1, 0, -1):
        raise _bad(value, "is not a label; use 1/0, 1/-1, true/false or yes/no", "bad_label")
    return float(number == 1)


def parse_time(value: object) -> float | None:
    """Seconds since 1970."""
    try:
        if isinstance(value, str) and ("-" in value or "T" in value):
            value = datetime.fromisoformat(value.strip())
        if isinstance(value, datetime):
            return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
        number = parse_number_between(value, 0, MAX_TIME)
    except ValueError:
        raise _bad(value, "is not a time; use ISO 8601, or seconds or milliseconds since 1970", "bad_time") from None
    return number / 1000 if number is not None and number >= MILLISECONDS_FROM else number
