"""Measures how long after their own time a feed still delivers conversions. Until then, no silence is a "no"."""

import numpy as np

from onnstream.model.state import State
from onnstream.stream.clock import FAR_SECONDS

_DAY = 86400.0
LONGEST_SECONDS = 8 * _DAY  # no feed is waited for longer than a weekly one
_BOUNDS = np.r_[0, np.geomspace(0.001, LONGEST_SECONDS, 240)]
_DAYS = 7
_STRAGGLING_SHARE, _STRAGGLERS = 0.01, 4  # so many of a day's are not waited for
_MARGIN = 1.05
_FEWEST, _PRESUMED_SECONDS = 20, 2 * _DAY  # a daily feed sends the first day's on the second


class Lateness:
    def __init__(self) -> None:
        self._counts = np.zeros(len(_BOUNDS))  # of the latest day with deliveries
        self._day = 0
        self._days_before: list[float] = []  # that had deliveries
        self._measured = 0

    @property
    def is_known(self) -> bool:
        return self._measured >= _FEWEST

    @property
    def seconds(self) -> float:
        """One late day, such as the catching up after a pause, counts until the end of the next."""
        if not self.is_known:
            return _PRESUMED_SECONDS
        return _MARGIN * max([self._of_latest_day(), *self._days_before[-1:], *sorted(self._days_before)[-2:-1]])

    def add(self, seconds: np.ndarray, now: float) -> None:
        """Of conversions that fit their clicks, so that no stray time counts."""
        if not len(seconds := seconds[seconds < FAR_SECONDS]):
            return
        if (day := int(now // _DAY)) != self._day:
            self._days_before = [*self._days_before, self._of_latest_day()][-_DAYS:] if self._measured else []
            self._counts, self._day = np.zeros(len(_BOUNDS)), day
        self._counts += np.bincount(np.searchsorted(_BOUNDS[:-1], seconds), minlength=len(_BOUNDS))
        self._measured += len(seconds)

    def state(self) -> State:
        values = {"day": self._day, "days_before": list(self._days_before), "measured": self._measured}
        return State(values, {"counts": self._counts.copy()})

    def restore(self, state: State) -> None:
        self._day, self._days_before, self._measured = (state.values[key] for key in ("day", "days_before", "measured"))
        self._counts = state.arrays["counts"].copy()

    def _of_latest_day(self) -> float:
        at_least = np.cumsum(self._counts[::-1])[::-1]
        stragglers = max(_STRAGGLING_SHARE * at_least[0], min(_STRAGGLERS, at_least[0] // 4))
        return float(_BOUNDS[max(0, np.count_nonzero(at_least > stragglers) - 1)])
