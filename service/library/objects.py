"""Turns the objects that a dict or a column of mixed types holds into those that JSON would."""

import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np

from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.binary.spelling import bytes_text

_AS_THEY_ARE = (int, bool, type(None))
_MISSING_IN_PANDAS = ("NAType", "NaTType")


def as_in_json(value: Any, levels: int) -> Any:
    """Every way to say "missing" becomes None. `levels` is how deep lists and objects may nest."""
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is str and value.isascii()):
        return value
    if isinstance(value, Enum):
        return as_in_json(value.value, levels)
    if isinstance(value, str):
        return _whole_text(value)
    if isinstance(value, float | np.floating):
        return None if math.isnan(value) else float(value if isinstance(value, float) else str(value))
    if isinstance(value, np.generic):
        return as_in_json(value.item(), levels)
    if kind.__name__ in _MISSING_IN_PANDAS or (isinstance(value, Decimal) and value.is_nan()):
        return None
    if isinstance(value, int | Decimal):
        return value
    if isinstance(value, date | time | UUID):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return bytes_text(bytes(value))
    if not isinstance(value, Mapping | list | tuple | set | frozenset | np.ndarray):
        raise BadValue("bad_value", f"{kind.__name__} is no type that can be read. Give text or a number")
    if not levels:
        raise BadValue("too_deep", "it is nested deeper than [limits] nesting")
    if isinstance(value, Mapping):
        return {str(key): as_in_json(member, levels - 1) for key, member in value.items()}
    if isinstance(value, np.ndarray) and not value.ndim:
        return as_in_json(value[()], levels)
    members = sorted(value, key=str) if isinstance(value, set | frozenset) else value  # the same in every process
    return [as_in_json(member, levels - 1) for member in members]


def _whole_text(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeEncodeError:
        raise BadValue("bad_value", "the text has half of a surrogate pair, so it is not Unicode") from None
