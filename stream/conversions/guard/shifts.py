"""Notices when the same clicks suddenly convert much more or less.

Each click is expected to convert as the model said when it came. The counts are kept by the time of the click, which
shows both a feed that loses conversions from some moment on, and one that loses those of the clicks from then on.
"""

import math
from typing import NamedTuple

import numpy as np

from model.conversions.learner import SPANS
from model.state import State
from stream.conversions.guard.concern import Concern
from stream.conversions.outages import RHYTHM, Outages
from stream.warnings import Moment

# The changes that are looked for. They fit better than none does below 0.63 of the expected, and above 1.64.
_RATIOS = 0.36, 2.5
_DOUBT_NATS, _SURE_NATS = 4.0, 12.0
_NEXT_TO_NONE = 0.05
_MOST_ROWS = 1 << 14
_EXPECTED, _OBSERVED = range(2)


class _Change(NamedTuple):
    nats: float
    row: int  # from which it fits best


class ShiftWatch:
    """It has a row for each first span's length of time in which there were clicks."""

    def __init__(self, concern: Concern, span_ends: np.ndarray, outages: Outages, patience_seconds: float) -> None:
        self.concern = concern
        self.since: float | None = None  # of the change that is doubted or sure
        self._span_ends, self._outages, self._patience = span_ends, outages, patience_seconds
        self._ratio = 1.0  # that a sure change was taken for
        self._numbers = np.empty(0)
        self._counts = np.empty((2, 0, SPANS))

    def expect(self, times: np.ndarray, by_span: np.ndarray) -> None:
        numbers = times // self._span_ends[0]
        if len(new := np.setdiff1d(numbers, self._numbers)):
            places = np.searchsorted(self._numbers, new)
            self._numbers, self._counts = np.insert(self._numbers, places, new), np.insert(self._counts, places, 0, 1)
        np.add.at(self._counts[_EXPECTED], np.searchsorted(self._numbers, numbers), by_span)

    def observe(self, times: np.ndarray, spans: np.ndarray, weight: float) -> None:
        numbers = times // self._span_ends[0]
        has_row = np.isin(numbers, self._numbers)
        np.add.at(self._counts[_OBSERVED], (np.searchsorted(self._numbers, numbers[has_row]), spans[has_row]), weight)

    def look(self, until: float, share: float, now: Moment) -> None:
        """At the spans that have closed. `share` of the clicks are kept, and the counts stand for all."""
        starts = self._numbers[:, None] * self._span_ends[0]
        ends = starts + self._span_ends[0] + self._span_ends
        is_closed = ends <= until + self._span_ends[0] / 2
        is_counted = is_closed & ~self._outages.spoils(starts, starts + np.r_[0, self._span_ends[:-1]], ends)
        counts = share * (self._counts * is_counted).sum(axis=2)
        expected, observed = np.cumsum(counts[:, ::-1], axis=1)[:, ::-1]  # from each row on
        if not len(expected):
            return

        def change(ratio: float, sign: int = 1) -> _Change:
            nats = sign * (observed * math.log(ratio) - (ratio - 1) * expected)
            row = len(nats) - 1 - int(nats[::-1].argmax())
            return _Change(float(nats[row]), row)

        if self.concern.course == "sound":
            changes = {ratio: change(ratio) for ratio in _RATIOS}
            self._ratio = max(changes, key=changes.__getitem__)
            nats, row = changes[self._ratio]
            # Of a feed that gives only dates, the last day's spans that have closed are those with no midnight in them.
            nats -= expected[starts[:, 0] >= until - self._outages.usual_silence][:1].sum() * (self._ratio < 1)
            self.since = starts.item(row) if nats >= _DOUBT_NATS else None
            if self.since is not None and nats >= _SURE_NATS:
                self._warn_if_lasting(self.since, until, expected[row], observed[row], now)
            needed = min(each.row for each in changes.values())
        else:
            nats, needed = change(self._ratio, -1)
            if nats >= _SURE_NATS and until - starts.item(needed) >= self._patience / 3:
                self.concern.end(now)
                self.since, needed = None, len(starts)
                is_closed[:] = starts < until
        self._drop(max(min(needed, np.count_nonzero(is_closed[:, -1])), len(starts) - _MOST_ROWS))

    def start_anew(self) -> None:
        self._drop(len(self._numbers))

    def state(self) -> State:
        values = {"since": self.since, "ratio": self._ratio}
        return State(values, {"numbers": self._numbers, "counts": self._counts.copy()})

    def restore(self, state: State) -> None:
        self.since, self._ratio = state.values["since"], state.values["ratio"]
        self._numbers, self._counts = state.arrays["numbers"].copy(), state.arrays["counts"].copy()

    def _warn_if_lasting(self, since: float, until: float, expected: float, observed: float, now: Moment) -> None:
        patience = self._patience / 3 if observed < _NEXT_TO_NONE * expected else self._patience
        if until - since >= max(patience, RHYTHM * self._outages.usual_silence):
            what = f"Clicks like earlier ones brought {observed:,.0f} conversions, where {expected:,.0f} were expected"
            self.concern.warn(what, since, now)

    def _drop(self, rows: int) -> None:
        self._numbers, self._counts = self._numbers[rows:], self._counts[:, rows:]
