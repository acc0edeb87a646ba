"""One name of an event, and the rule by which its value is read."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.encoding import keys, spans, values
from onnstream.model.encoding.conversion_times import parse_conversion_time
from onnstream.model.encoding.settings import FeatureSettings


class TextColumn(NamedTuple):
    """Arrow's layout of strings: cell i is data[offsets[i]:offsets[i + 1]], and a null is empty."""

    data: np.ndarray
    offsets: np.ndarray
    lists: np.ndarray | None = None  # where those are members: row i has the ones from lists[i] until lists[i + 1]

    @property
    def rows(self) -> int:
        return len(self.offsets if self.lists is None else self.lists) - 1


@dataclass(frozen=True)
class Column:
    name: str
    kind: int
    low: float = -math.inf
    high: float = math.inf
    edges: tuple[float, ...] = ()
    default: object = None
    time_format: str | None = None
    spelling: int = values.SPELLING
    is_conversion_time: bool = False

    @cached_property
    def seed(self) -> int:
        return keys.field_seed(self.name)

    def read(self, value: object) -> tuple[int, float | None, Any]:
        """One value's key and number, and its bag of keys or carried text. This is the plain twin of the kernels."""
        match self.kind:
            case spans.CATEGORY | spans.CARRIED:
                text = values.category_text(value, self.spelling) or values.category_text(self.default, self.spelling)
                return (0, None, text) if self.kind == spans.CARRIED else (keys.text_key(text, self.seed), None, None)
            case spans.BAG:
                members = values.category_list(value, self.spelling)
                members = values.category_list(self.default, self.spelling) if members == [""] else members
                return 0, None, [keys.text_key(member, self.seed) for member in members]
            case spans.LABEL:
                return 0, values.parse_label(value, self.default), None
            case spans.TIME if self.is_conversion_time:
                return 0, parse_conversion_time(value, self.time_format), None
            case spans.TIME:
                time = values.parse_time(value, self.time_format)
                return 0, values.parse_time(self.default, self.time_format) if time is None else time, None
        number = values.parse_number_between(value, self.low, self.high)
        if number is None and (number := values.parse_number(self.default)) is None:
            return keys.text_key("", self.seed), None, None
        bucket = keys.SCALED_BUCKET if self.kind == spans.SCALED else keys.bucket_of(number, self.edges)
        return keys.bucket_key(bucket, self.seed), number, None


def column_of(
    features: FeatureSettings | None, name: str, kind: int, low: float = -math.inf, high: float = math.inf
) -> Column:
    if not features:
        return Column(name, kind, low, high, spelling=1)
    time_format = features.time_format_of(name) if kind == spans.TIME else None
    edges, default = features.edges.get(name, ()), features.defaults.get(name)
    if kind == spans.CARRIED and isinstance(default, tuple):
        default = None
    return Column(name, kind, low, high, edges, default, time_format, features.spelling)


def conversion_column_of(features: FeatureSettings | None, name: str) -> Column:
    time_format = features.time_format_of(features.time) if features else None
    return Column(name, spans.TIME, high=values.MAX_TIME, time_format=time_format, is_conversion_time=True)


def field_columns(features: FeatureSettings) -> list[Column]:
    return [
        *(column_of(features, name, spans.CATEGORY) for name in features.categorical),
        *(column_of(features, name, spans.BUCKETED) for name in features.numeric),
        *(column_of(features, name, spans.SCALED, -values.MAX_SCALE, values.MAX_SCALE) for name in features.scaled),
        *(column_of(features, name, spans.BAG) for name in features.multi_valued),
    ]
