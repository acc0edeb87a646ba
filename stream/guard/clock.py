"""Follows event time, and warns when it runs far backwards.

It goes by the median of each block of events, which a few stray times or a steady disorder don't move.
"""

import numpy as np

from model.state import State
from stream.guard.warnings import Moment, Warnings
from stream.status import spell_time

_BLOCK = 256
_STRAY_SECONDS = 3600.0


class EventClock:
    def __init__(self, warnings: Warnings, tolerance_seconds: float) -> None:
        self._warnings, self._tolerance = warnings, tolerance_seconds
        self._block = np.empty(0)  # the times since the last whole block
        self._latest: float | None = None  # of the whole blocks
        self._highest_median: float | None = None
        self._highest_at = 0  # events by then

    def latest(self, unseen: np.ndarray | None = None) -> float | None:
        """The latest event time so far, strays left out. `unseen` are times that `add` has yet to get."""
        times = self._block if unseen is None else np.concatenate([self._block, unseen[~np.isnan(unseen)]])
        return _later(self._latest, np.sort(times))

    def add(self, times: np.ndarray, events: int) -> None:
        """`events` counts these too."""
        times = np.concatenate([self._block, times[~np.isnan(times)]])
        whole = len(times) - len(times) % _BLOCK
        self._block = times[whole:]
        for block in np.sort(times[:whole].reshape(-1, _BLOCK)):
            self._look_at(block, events)

    def finish(self, events: int) -> None:
        """At the end of a short file, a part of a block must do."""
        if len(self._block) >= _BLOCK // 4:
            self._look_at(np.sort(self._block), events)
            self._block = self._block[:0]

    def start_anew(self) -> None:
        self._latest = self._highest_median = None

    def state(self) -> State:
        values = {"latest": self._latest, "highest_median": self._highest_median, "highest_at": self._highest_at}
        return State(values, {"block": self._block})

    def restore(self, state: State) -> None:
        self._latest, self._highest_median = state.values["latest"], state.values["highest_median"]
        self._highest_at, self._block = state.values["highest_at"], state.arrays["block"]

    def _look_at(self, rising: np.ndarray, events: int) -> None:
        median, highest = float(rising[len(rising) // 2]), self._highest_median
        self._latest = _later(self._latest, rising)
        now, is_behind = Moment(events, self._latest), highest is not None and median < highest - self._tolerance
        if highest is not None and is_behind:
            what = (
                f"Event time went back from {spell_time(highest)} to {spell_time(median)}: "
                "events are being replayed, or are sorted by something other than their time"
            )
            self._warnings.add("time_reversed", what, Moment(self._highest_at, self._latest), now, highest)
        elif highest is None or median >= highest:
            self._highest_median, self._highest_at = median, events
        for standing in self._warnings.of("time_reversed"):
            self._warnings.note(standing, now, recovered=not is_behind, calm_looks=8)


def _later(latest: float | None, rising: np.ndarray) -> float | None:
    if not len(rising):
        return latest
    low, high = rising[len(rising) // 10], rising[(len(rising) - 1) * 9 // 10]
    believed = float(rising[np.searchsorted(rising, high + _STRAY_SECONDS + (high - low), "right") - 1])
    return believed if latest is None else max(latest, believed)
