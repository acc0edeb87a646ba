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

# The changes that are looked for. They fit better than none does below 0.32 and 0.65 of the expected, and above 1.56.
# Only the first is looked for among clicks whose scores have yet to settle.
_COLLAPSE = 0.05
_RATIOS = _COLLAPSE, 0.4, 2.3
_LEFT_OF_IT = 0.6  # in logs. A feed has recovered when no change fits better than this much of one
_CALM_NATS, _DOUBT_NATS, _SURE_NATS = 1.5, 3.0, 12.0
_MOST_ROWS = 1 << 14
_EXPECTED, _OBSERVED = range(2)


class _Change(NamedTuple):
    nats: float
    row: int  # from which it fits best
    expected: float  # from there on
    observed: float


class ShiftWatch:
    """It has a row for each first span's length of time in which there were clicks."""

    def __init__(self, concern: Concern, span_ends: np.ndarray, outages: Outages, patience_seconds: float) -> None:
        self.concern = concern
        self.since: float | None = None  # of the change that is doubted or sure
        self._span_ends, self._outages, self._patience = span_ends, outages, patience_seconds
        self._ratio = 1.0  # that a sure change was taken for
        self._numbers = np.empty(0)
        self._counts = np.empty((2, 2, 0, SPANS))  # expected and observed, by whether the score had settled

    def expect(self, times: np.ndarray, is_settled: np.ndarray, by_span: np.ndarray) -> None:
        numbers = times // self._span_ends[0]
        if len(new := np.setdiff1d(numbers, self._numbers)):
            places = np.searchsorted(self._numbers, new)
            self._numbers, self._counts = np.insert(self._numbers, places, new), np.insert(self._counts, places, 0, 2)
        np.add.at(self._counts[_EXPECTED], (is_settled.astype(int), np.searchsorted(self._numbers, numbers)), by_span)

    def observe(self, times: np.ndarray, is_settled: np.ndarray, spans: np.ndarray, weight: float) -> None:
        has_row = np.isin(numbers := times // self._span_ends[0], self._numbers)
        cells = is_settled[has_row].astype(int), np.searchsorted(self._numbers, numbers[has_row]), spans[has_row]
        np.add.at(self._counts[_OBSERVED], cells, weight)

    def look(self, until: float, share: float, now: Moment) -> None:
        """At the spans that have closed. `share` of the clicks are kept, and the counts stand for all."""
        if not len(self._numbers):
            return
        step = self._span_ends[0]
        starts = self._numbers[:, None] * step
        is_closed = (ends := starts + step + self._span_ends) <= until + step / 2
        is_counted = is_closed & ~self._outages.spoils(starts, starts + np.r_[0, self._span_ends[:-1]], ends)
        from_each_row = np.cumsum(share * (self._counts * is_counted).sum(axis=3)[..., ::-1], axis=2)[..., ::-1]
        look = self._look_for_change if self.concern.course == "sound" else self._look_for_recovery
        done = look(from_each_row, starts[:, 0], until, int(is_closed[:, -1].sum()), now)
        self._drop(max(done, len(starts) - _MOST_ROWS))

    def start_anew(self) -> None:
        self._drop(len(self._numbers))

    def state(self) -> State:
        values = {"since": self.since, "ratio": self._ratio}
        return State(values, {"numbers": self._numbers, "counts": self._counts.copy()})

    def restore(self, state: State) -> None:
        self.since, self._ratio = state.values["since"], state.values["ratio"]
        self._numbers, self._counts = state.arrays["numbers"].copy(), state.arrays["counts"].copy()

    def _look_for_change(self, sums: np.ndarray, starts: np.ndarray, until: float, closed: int, now: Moment) -> int:
        """Returns how many of the oldest rows are of no more use, as the next does. `closed` of them are whole."""
        changes = {ratio: _best_fit(_counts_for(ratio, sums), ratio) for ratio in _RATIOS}
        self._ratio = max(changes, key=changes.__getitem__)
        nats, row, expected, observed = changes[self._ratio]
        if self._ratio < 1:  # of a feed that gives only dates, the last day's closed spans are those with no midnight
            nats -= _counts_for(self._ratio, sums)[_EXPECTED, starts >= until - self._outages.usual_silence][:1].sum()
        is_doubted = nats >= (_DOUBT_NATS if self.since is None else _CALM_NATS)
        self.since = starts.item(row) if is_doubted else None
        patience = self._patience / 3 if observed < _COLLAPSE * expected else self._patience
        if nats < _SURE_NATS or until - starts[row] < max(patience, RHYTHM * self._outages.usual_silence):
            return min(closed, *(change.row for change in changes.values()))
        what = f"Clicks like earlier ones brought {observed:,.0f} conversions, where {expected:,.0f} were expected"
        self.concern.warn(what, starts.item(row), now)
        return row  # the clicks from before would speak for a recovery

    def _look_for_recovery(self, sums: np.ndarray, starts: np.ndarray, until: float, closed: int, now: Moment) -> int:
        nats, row, *_ = _best_fit(_counts_for(self._ratio, sums), self._ratio**_LEFT_OF_IT, sign=-1)
        if nats < _SURE_NATS or until - starts[row] < self._patience / 3:
            return min(closed, row)
        self.concern.end(now)
        self.since = None
        return len(starts)

    def _drop(self, rows: int) -> None:
        self._numbers, self._counts = self._numbers[rows:], self._counts[:, :, rows:]


def _counts_for(ratio: float, sums: np.ndarray) -> np.ndarray:
    return sums.sum(axis=1) if ratio == _COLLAPSE else sums[:, 1]


def _best_fit(counts: np.ndarray, ratio: float, sign: int = 1) -> _Change:
    """By the likelihood of Poisson counts. With a `sign` of -1, of no change against this one."""
    expected, observed = counts
    nats = sign * (observed * math.log(ratio) - (ratio - 1) * expected)
    row = len(nats) - 1 - int(nats[::-1].argmax())
    return _Change(float(nats[row]), row, float(expected[row]), float(observed[row]))
