"""Notices conversions that name their clicks but are dated by another clock, so that many don't count."""

import numpy as np

from model.state import State
from stream.conversions.guard.concern import Concern
from stream.warnings import Moment

_LATEST, _FEWEST = 400, 100  # conversions
_OFF_SHARE, _CALM_SHARE = 0.15, 0.05
_WIDEST_SECONDS = 26 * 3600.0  # between two zones
_PAST_THE_WINDOW = 1.5  # delays that are merely long begin right at its end


class OffsetWatch:
    def __init__(self, concern: Concern, window_seconds: float) -> None:
        self.concern = concern
        self.since: float | None = None
        self._window = window_seconds
        self._latest = np.empty((0, 3))  # the time of each one's click, its delay, and whether it counted

    def add(self, clicked: np.ndarray, delays: np.ndarray, counts: np.ndarray, now: Moment) -> None:
        """Of each click's first conversion."""
        if not len(new := np.column_stack([clicked, delays, counts])[counts | (abs(delays) <= _WIDEST_SECONDS)]):
            return
        self._latest = np.concatenate([self._latest, new])[-_LATEST:]
        if len(self._latest) < _FEWEST:
            return
        clicked, delays, counted = self._latest.T
        is_off = (counted == 0) & (delays < 0)
        if (is_late := delays > self._window).any():
            is_piled = np.quantile(delays[is_late], 0.1) > _PAST_THE_WINDOW * self._window
            if is_piled or np.quantile(delays, 0.05) > self._window / 2:
                is_off = max(is_off, is_late, key=np.count_nonzero)
        if is_off.mean() >= _OFF_SHARE and self.concern.course == "sound":
            self.since, hours = float(clicked[is_off].min()), float(np.median(delays[is_off])) / 3600
            side = "before their clicks" if hours < 0 else "after their clicks, and so after the window"
            what = f"{is_off.mean():.0%} of the latest conversions are dated about {abs(hours):.1f} hours {side}"
            self.concern.warn(what, self.since, now)
        elif is_off.mean() < _CALM_SHARE:
            self.since = None
            self.concern.end(now)

    def state(self) -> State:
        return State({"since": self.since}, {"latest": self._latest})

    def restore(self, state: State) -> None:
        self.since, self._latest = state.values["since"], state.arrays["latest"].copy()
