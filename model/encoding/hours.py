"""The fields `hour(ts)` and `weekday(ts)`, worked out from a column of times."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from onnstream.model.encoding import keys, paths, spans
from onnstream.model.encoding.columns import Column

_QUARTER_HOUR = 900  # today's zones differ from UTC by whole quarters, and change on one
_FIRST, _LAST = -6e10, 2.5e11  # within the years that Python has
_NO_TIME = 24


def is_worked_out(column: Column) -> bool:
    return column.kind in (spans.CATEGORY, spans.BUCKETED, spans.SCALED, spans.CARRIED) and bool(
        paths.function_of(column.name)
    )


class CalendarColumn:
    """An event that has a key of exactly this name keeps that value. `given` reads it."""

    def __init__(self, column: Column, timezone: str) -> None:
        self.given = replace(column, default=None)
        self._timezone, self._is_hour = timezone, paths.function_of(column.name) == "hour"
        self._has_default = column.default is not None
        self._missing_key = np.uint64(keys.text_key("", column.seed))
        found_keys, numbers, texts = zip(*map(column.read, [*range(_NO_TIME), None]), strict=True)
        self._keys, self._numbers = np.array(found_keys, np.uint64), np.array(numbers, np.float64)
        self._texts = np.array(texts, object)

    def fill(self, cell_keys: np.ndarray, numbers: np.ndarray, times: np.ndarray, clock: np.ndarray | float) -> None:
        lacking = cell_keys == self._missing_key
        found = self._values(times, clock)[lacking]
        cell_keys[lacking], numbers[lacking] = self._keys[found], self._numbers[found]

    def fill_text(self, texts: np.ndarray, times: np.ndarray, clock: np.ndarray | float) -> None:
        lacking = texts == ""
        texts[lacking] = self._texts[self._values(times, clock)[lacking]]

    def _values(self, times: np.ndarray, clock: np.ndarray | float) -> np.ndarray:
        if not self._has_default:
            times = np.where(np.isnan(times), clock, times)
        quarters = np.where(np.isnan(times), np.inf, times.clip(_FIRST, _LAST) // _QUARTER_HOUR)
        places = None
        if len(quarters) > 16:
            quarters, places = np.unique(quarters, return_inverse=True)
        found = np.array([_local(quarter, self._timezone)[self._is_hour] for quarter in quarters.tolist()], np.int64)
        return found if places is None else found[places]


@lru_cache(maxsize=4096)
def _local(quarter: float, timezone: str) -> tuple[int, int]:
    """The weekday, from 0 on Monday, and the hour."""
    if quarter == np.inf:
        return _NO_TIME, _NO_TIME
    moment = datetime.fromtimestamp(quarter * _QUARTER_HOUR, UTC if timezone == "UTC" else ZoneInfo(timezone))
    return moment.weekday(), moment.hour
