"""Expected and observed conversions, by the time of their clicks and by span.

Counting by the click's time shows both a feed that loses conversions from some moment on, and one that loses those of
the clicks from then on.
"""

import numpy as np

from onnstream.model.conversions.weights import SPANS
from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import State, gather, scatter
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.conversions.guard.segments import Segments
from onnstream.stream.conversions.outages import Outages

EXPECTED, OBSERVED = range(2)
ALL, SETTLED_ONLY, FIRST_SEGMENT = range(3)  # the groups of clicks
_MOST_ROWS = 1 << 13


class Cohorts:
    """It has a row for each first span's length of time in which there were clicks."""

    def __init__(self, span_ends: np.ndarray, segments: Segments) -> None:
        self.segments = segments
        self._span_ends, self._step = span_ends, float(span_ends[0])
        self._rows = np.empty(0)
        self._counts = np.empty((2, FIRST_SEGMENT, 0, SPANS), np.float32)

    @property
    def starts(self) -> np.ndarray:
        return self._rows * self._step

    @property
    def segment_starts(self) -> np.ndarray:
        return self.segments.from_rows * self._step

    def count_apart(self, keys: np.ndarray, now: float) -> None:
        """From the next row on. No click of that row has been counted yet, unless it was a stray."""
        if new := self.segments.add(keys, now // self._step + 1):
            self._counts = np.pad(self._counts, ((0, 0), (0, new), (0, 0), (0, 0)))

    def expect(self, times: np.ndarray, keys: np.ndarray, is_settled: np.ndarray, by_span: np.ndarray) -> None:
        rows = np.unique(times // self._step)
        if len(new := rows[~self._find(rows)[1]]):
            places = np.searchsorted(self._rows, new)
            self._rows, self._counts = np.insert(self._rows, places, new), np.insert(self._counts, places, 0, axis=2)
        clicks, groups, rows = self._cells(times, keys, is_settled)
        _add(self._counts[EXPECTED], groups, rows, clicks, by_span.astype(np.float32))

    def observe(
        self, times: np.ndarray, keys: np.ndarray, is_settled: np.ndarray, spans: np.ndarray, weight: float
    ) -> None:
        clicks, groups, rows = self._cells(times, keys, is_settled)
        np.add.at(self._counts[OBSERVED], (groups, rows, spans[clicks]), np.float32(weight))

    def sums(self, until: float, outages: Outages) -> np.ndarray:
        """[expected or observed, group, row]: over the spans that have closed, from each row on."""
        starts = self.starts[:, None]
        ends = starts + self._step + self._span_ends
        is_lost = outages.spoils(starts, starts + np.r_[0, self._span_ends[:-1]], ends)
        is_counted = ((ends <= until + self._step / 2) & ~is_lost).astype(np.float32)
        return np.einsum("kgrs,rs->kgr", self._counts, is_counted)[..., ::-1].cumsum(axis=2, dtype=float)[..., ::-1]

    def drop(self, rows: int) -> None:
        """The oldest, and the segments that then have no click left."""
        if rows := max(rows, len(self._rows) - _MOST_ROWS):
            last, self._rows, self._counts = self._rows[rows - 1], self._rows[rows:], self._counts[:, :, rows:].copy()
            is_gone = ~self._counts[EXPECTED, FIRST_SEGMENT:].any(axis=(1, 2)) & (self.segments.from_rows < last)
            if is_gone.any():
                self._drop_segments(is_gone)

    def forget(self, values: ForgottenValues) -> None:
        self._drop_segments(values.among(self.segments.keys))
        self.segments.unname(values)

    def state(self) -> State:
        own = State({}, {"rows": self._rows, "counts": self._counts.copy()})
        return gather({"own": own, "segments": self.segments.state()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        self._rows, self._counts = saved["own"].arrays["rows"].copy(), saved["own"].arrays["counts"].copy()
        self.segments.restore(saved["segments"])

    def _drop_segments(self, is_gone: np.ndarray) -> None:
        self.segments.keep(~is_gone)
        self._counts = np.delete(self._counts, FIRST_SEGMENT + np.flatnonzero(is_gone), axis=1)

    def _cells(self, times: np.ndarray, keys: np.ndarray, is_settled: np.ndarray) -> tuple[np.ndarray, ...]:
        """A click, a group and a row for each count that these clicks belong to."""
        rows, settled = times // self._step, np.flatnonzero(is_settled)
        members, segments = self.segments.of(keys, rows)
        clicks = np.concatenate([np.arange(len(rows)), settled, members])
        groups = np.concatenate([np.repeat([ALL, SETTLED_ONLY], [len(rows), len(settled)]), FIRST_SEGMENT + segments])
        places, has_row = self._find(rows)
        counted = has_row[clicks]
        return clicks[counted], groups[counted], places[clicks[counted]]

    def _find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their places, and whether they are there."""
        places = self._rows.searchsorted(rows)
        return places, places < self._rows.searchsorted(rows, "right")


@kernel
def _add(counts: np.ndarray, groups: np.ndarray, rows: np.ndarray, clicks: np.ndarray, by_span: np.ndarray) -> None:
    for at in range(len(clicks)):
        for span in range(by_span.shape[1]):
            counts[groups[at], rows[at], span] += by_span[clicks[at], span]
