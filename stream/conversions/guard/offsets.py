"""Notices conversions that name their clicks but are dated by another clock, so that many don't count."""

import numpy as np

from onnstream.model.state import State
from onnstream.stream.conversions.guard.concern import Concern
from onnstream.stream.warnings import Moment

_LATEST, _FEWEST = 400, 100  # conversions
OFF_SHARE, _CALM_SHARE = 0.15, 0.05
_WIDEST_SECONDS = 26 * 3600.0  # between two zones


def by_another_clock(delays: np.ndarray, counts: np.ndarray, window_seconds: float) -> np.ndarray:
    """A mask: of those that are dated too early to count, or of the late ones where they follow a gap."""
    is_missed = ~counts & (abs(delays) <= _WIDEST_SECONDS)
    is_early, is_late = is_missed & (delays < 0), is_missed & (delays > 0)
    if is_late.any() and (
        _has_gap(delays[is_late] - window_seconds, window_seconds) or _has_gap(delays, window_seconds)
    ):
        return max(is_early, is_late, key=np.count_nonzero)
    return is_early


def _has_gap(seconds: np.ndarray, window_seconds: float) -> bool:
    """Delays that are merely long begin at once, and thin out."""
    first, middle = np.quantile(seconds, [0.05, 0.5])
    return bool(first > max(window_seconds / 2, middle - first))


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
        is_off = by_another_clock(delays, counted > 0, self._window)
        if is_off.mean() >= OFF_SHARE and self.concern.course == "sound":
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
