"""What one raw value means. These plain functions are the definition; the kernels only hurry the usual cases."""

import math
import re
import reprlib
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from onnstream.model.encoding.lists import list_in_text, split_list

REASONS = (
    *("empty", "too_large", "too_deep", "not_json", "not_avro", "not_protobuf", "unknown_schema", "bad_schema"),
    *("not_object", "no_label", "bad_label", "bad_value", "bad_time"),
)

# The newest rules for spelling a category. A rule that changes the key of a value needs a new number.
SPELLING = 3
SPACES = " \t\n\v\f\r\u00a0\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200C)))

MAX_SCALE = 1e38  # a scaled value must fit a float32
MIN_WEIGHT, MAX_WEIGHT = 1e-6, 1e6
MAX_IMPRESSIONS = 1e12  # in one row of totals
MAX_SECONDS = 1e11  # the year 5138. A larger number is in milli-, micro- or nanoseconds, and after 1973
MAX_TIME = 1e9 * MAX_SECONDS
COUNTED_TIME = "%s"  # the format of a number that is a count since 1970, though it looks like a date

_LONGEST_RESPELT = 256  # composing takes quadratic time on a long run of accents
_SHOWN_CHARACTERS = 48
# As JSON or a URL's query does, or cells that a stray quote has joined. An email address is another column's too.
_HOLDS_OTHERS = re.compile(r"[{=@\n\r]|^\s*\[").search

_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]++)\.0").fullmatch, re.compile(r"(-?[0-9]++)\.0++").fullmatch
# A spreadsheet's 0,5 is a bidder's 0.5, and a size of 300,250 is sent as it is. One rule serves both. 1,000 is not 1.
_WITH_DECIMAL_COMMA = re.compile(r"-?[0-9]++,(?!000\Z)[0-9]++").fullmatch
_TRUTHS = {"true": 1.0, "false": 0.0}
_LABEL_WORDS = {"t": 1.0, "yes": 1.0, "y": 1.0, "f": 0.0, "no": 0.0, "n": 0.0}
_NO_NUMBER = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"))
# As BigQuery, Go and Java write a time: "… UTC", "… +0100 CET" and "…+01:00[Europe/Berlin]".
_NAMED_ZONE = re.compile(r"(.{10,40}?) ?(?:UTC|GMT|(?:UTC|GMT)?([-+][0-9:]{2,5}|Z)(?: [A-Z]{3,5}|\[[\w/+-]+\])?)")


class BadValue(ValueError):
    """`detail` reaches logs, so it holds nothing of an event but a configured name's own short value."""

    def __init__(self, reason: str, detail: str, field: str = "") -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.field = field  # the configured name whose value is at fault, where one is


class BareNumber(float):
    """A NaN or Infinity that stood in JSON without quotes, as Python writes them."""


def _bad(value: object, cause: str, reason: str = "bad_value") -> BadValue:
    if isinstance(value, BareNumber):
        return BadValue("not_json", "a bare NaN or Infinity is not JSON; write null for a missing value")
    return BadValue(reason, f"{_shown(value)} {cause}")


def _shown(value: object) -> str:
    """Whatever could hold other values, which no configuration names, is only described."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, bytes):
        return f"a value of {len(value):,} bytes"
    if not isinstance(value, str):
        return reprlib.repr(value)
    if len(value) > _SHOWN_CHARACTERS or _HOLDS_OTHERS(value):
        return f"a text of {len(value):,} characters"
    return repr(value)


def category_text(value: object, spelling: int = SPELLING) -> str:
    """The one spelling of a category. The missing value is the empty text."""
    text = value if isinstance(value, str) else _as_text(value, spelling)
    if spelling > 1:
        text = text.strip(SPACES)
        if len(text) <= 5 and text.lower() in _TRUTHS:
            return text.lower()
    if spelling > 2 and len(text) <= _LONGEST_RESPELT:
        text = text.replace(",", ".") if _WITH_DECIMAL_COMMA(text) else unicodedata.normalize("NFC", text)
    return whole[1] if ".0" in text and (whole := _WHOLE_WITH_POINT[spelling > 1](text)) else text


def _as_text(value: object, spelling: int) -> str:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _bad(value, "is not a finite number" + "; so long an ID must be sent as text" * math.isinf(value))
        return str(int(value) if abs(value) >= 1e16 else value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (list, tuple, dict)):
        raise _bad(value, "is not a single value; lists belong under multi_valued, and objects take a dotted name")
    if isinstance(value, Decimal) and spelling > 1:
        nearest = _as_text(float(value), spelling)
        if Decimal(nearest) == value:
            return nearest
        digits = f"{value:f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return str(value)


def category_list(value: object, spelling: int = SPELLING) -> list[str]:
    """The distinct categories of a multi-valued field: the missing value alone where there are none."""
    members = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, str):
        written = list_in_text(value.strip(SPACES)) if spelling > 1 else None
        members = written if written is not None else split_list(value) if spelling > 2 else value.split("|")
    return [text for text in dict.fromkeys([category_text(member, spelling) for member in members]) if text] or [""]


def parse_number(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _NO_NUMBER:
            return None
        if word in _TRUTHS:
            return _TRUTHS[word]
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


def parse_label(value: object, default: object = None) -> float:
    if isinstance(value, str) and (word := _LABEL_WORDS.get(value.strip().lower())) is not None:
        return word
    try:
        number = parse_number(value)
    except BadValue:
        number = math.nan
    if number is None:
        if default is not None:
            return parse_label(default)
        raise BadValue("no_label", "the label is missing. If that means no click, give it a 0 in [features] defaults")
    if not (number >= -1 and number.is_integer()):
        raise _bad(value, "is not a label; use 1/0, 1/-1, true/false, yes/no or a count of clicks", "bad_label")
    return float(number > 0)


def parse_time(value: object, time_format: str | None = None) -> float | None:
    """Seconds since 1970. A value that doesn't fit `time_format` may still be ISO 8601, but not a count of seconds."""
    with suppress(ValueError, OverflowError):
        moment = value
        if time_format and isinstance(value, str | int | float):
            moment = _as_written(category_text(value), time_format)
        elif isinstance(value, str) and ("-" in value or "T" in value) and value.strip().lower() not in _NO_NUMBER:
            moment = _from_iso(value.strip())
        if isinstance(moment, date):
            moment = moment if isinstance(moment, datetime) else datetime(moment.year, moment.month, moment.day)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        number = parse_number_between(moment, 0, MAX_TIME)
        return number and in_seconds(number)
    forms = f"the form {time_format}" if time_format else "seconds, milli-, micro- or nanoseconds since 1970"
    raise _bad(value, f"is not a time; use ISO 8601, or {forms}", "bad_time")


def in_seconds(number: float) -> float:
    if number < MAX_SECONDS:
        return number
    return number / (1e3 if number <= 1e3 * MAX_SECONDS else 1e6 if number <= 1e6 * MAX_SECONDS else 1e9)


def _from_iso(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not (named := _NAMED_ZONE.fullmatch(text)):
            raise
        return datetime.fromisoformat(named[1] + (named[2] or ""))


def _as_written(text: str, time_format: str) -> datetime | None:
    if text.lower() in _NO_NUMBER:
        return None
    if len(text) <= 100 and (moment := _in_format(text, time_format)):
        return moment
    if "-" not in text:
        raise ValueError(text)
    return _from_iso(text)


@lru_cache(maxsize=4096)
def _in_format(text: str, time_format: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(text, time_format)
    return None
