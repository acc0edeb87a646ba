"""Warns when event time runs far backwards.

It goes by the median of each block of events, which a few stray times or a steady disorder don't move.
"""

from onnstream.model.state import State
from onnstream.stream.status import spell_time
from onnstream.stream.warnings import Moment, Warnings


class ReversalWatch:
    def __init__(self, warnings: Warnings, tolerance_seconds: float) -> None:
        self._warnings, self._tolerance = warnings, tolerance_seconds
        self._highest_median: float | None = None
        self._highest_at = 0  # events by then

    def add(self, median: float, now: Moment) -> None:
        highest = self._highest_median
        is_behind = highest is not None and median < highest - self._tolerance
        if highest is not None and is_behind:
            what = (
                f"Event time went back from {spell_time(highest)} to {spell_time(median)}: "
                "events are being replayed, or are sorted by something other than their time"
            )
            self._warnings.add("time_reversed", what, Moment(self._highest_at, now.time), now, highest)
        elif highest is None or median >= highest:
            self._highest_median, self._highest_at = median, now.events
        for standing in self._warnings.of("time_reversed"):
            self._warnings.note(standing, now, recovered=not is_behind, calm_looks=8)

    def start_anew(self) -> None:
        self._highest_median = None

    def state(self) -> State:
        return State({"highest_median": self._highest_median, "highest_at": self._highest_at})

    def restore(self, state: State) -> None:
        self._highest_median, self._highest_at = state.values["highest_median"], state.values["highest_at"]
