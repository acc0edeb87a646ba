"""Tells the time of a row's conversion from what a database writes where there was none."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from onnstream.model.encoding.values import BadValue, parse_time

_FARTHEST_SECONDS = 1e8  # the longest window. Logs that count from 0 rule out any fixed range of years
_YEAR_1899 = -2_240_524_800
_LONGEST_PLACEHOLDER = 100
_NO_DATE = re.compile(
    r"-[\d.e+]*|[-+]?inf(inity)?|nil|undefined"
    r"|[0\W]*0[0\WTZ]*"  # MySQL's 0000-00-00
    r"|[-+]?\d{5,}-\d\d-\d\d.*|[\d-]{10} -?\d{3,}:.*|<value out of range.*",  # as Arrow spells the ends of its range
    re.IGNORECASE,
).fullmatch


def parse_conversion_time(value: object, time_format: str | None = None) -> float | None:
    """`time_format` is that of the row's own time, which this column may or may not share."""
    return (_parse_remembering if isinstance(value, str) and len(value) < 64 else _parse)(value, time_format)


def _parse(value: Any, time_format: str | None) -> float | None:
    if time_format:
        with suppress(BadValue):
            if (time := parse_time(value, time_format)) is None or time >= _YEAR_1899:
                return time
    try:
        return parse_time(value)
    except BadValue:
        if len(text := str(value).strip()) <= _LONGEST_PLACEHOLDER and _NO_DATE(text):
            return None
        raise


_parse_remembering = lru_cache(maxsize=64)(_parse)  # most rows hold the same placeholder


def without_placeholders(converted_at: np.ndarray, times: np.ndarray) -> np.ndarray:
    """NaN for 0 and -1, and for 1970, 1900, 9999 or any other date that is years from the row's own."""
    return np.where((converted_at > 0) & (np.abs(converted_at - times) <= _FARTHEST_SECONDS), converted_at, np.nan)
