"""The latest scored events, kept whole so that recent metrics cover an exact count."""

import numpy as np

from model.state import State
from model.validation.metrics import CalibrationBin, Metrics, Sums
from model.validation.tally import Outcomes, Tally, sums_by_group

_CALIBRATION_EDGES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)


class Window:
    def __init__(self, size: int) -> None:
        self._ring = np.full((len(Outcomes._fields), size), np.nan, np.float32)
        self._next = 0

    def add(self, scored: Outcomes) -> None:
        size = self._ring.shape[1]
        count = min(len(scored.ctr), size)
        before_end = min(count, size - self._next)
        for row, column in zip(self._ring, scored, strict=True):
            latest = column[len(column) - count :]
            row[self._next : self._next + before_end] = latest[:before_end]
            if before_end < count:
                row[: count - before_end] = latest[before_end:]
        self._next = (self._next + count) % size

    def metrics(self) -> Metrics:
        tally = Tally()
        tally.add(Outcomes(*self._oldest_first()))
        return tally.metrics()

    def calibration_curve(self) -> tuple[CalibrationBin, ...]:
        scored = Outcomes(*self._oldest_first())
        bins = np.searchsorted(_CALIBRATION_EDGES[:-1], scored.ctr)
        sums = sums_by_group(scored, bins, len(_CALIBRATION_EDGES)).tolist()
        return tuple(CalibrationBin(upper, Sums(*row)) for upper, row in zip(_CALIBRATION_EDGES, sums, strict=True))

    def state(self) -> State:
        return State(arrays={"events": self._oldest_first()})

    def restore(self, state: State) -> None:
        """The saved window may have had another size."""
        self._ring.fill(np.nan)
        self.add(Outcomes(*state.arrays["events"]))

    def _oldest_first(self) -> np.ndarray:
        return np.roll(self._ring, -self._next, axis=1)
