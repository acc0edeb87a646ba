"""Loss along a stream in bounded memory, and whether two such streams truly differ."""

import math
from typing import NamedTuple

import numpy as np

_MOST_STRETCHES = 128
_EVENTS_IN_A_POINT = 5000  # with fewer, a drawn curve is mostly noise
_EPSILON = 1e-7


class Interval(NamedTuple):
    low: float
    high: float


class Curve:
    """Sums over stretches of equal length, which doubles as the stream grows. Equal streams are cut alike."""

    def __init__(self) -> None:
        self.events = 0
        self.clicks = self.non_clicks = 0  # whatever their weights
        self._length = 1
        self._sums = np.zeros((3, _MOST_STRETCHES))  # weight, clicks and loss

    def record(
        self, labels: np.ndarray, weights: np.ndarray, ctr: np.ndarray, impressions: np.ndarray | None = None
    ) -> None:
        """An event whose `ctr` is NaN keeps its place and adds nothing. Rows of totals have `impressions`."""
        while self.events + len(labels) > self._length * _MOST_STRETCHES:
            halved = self._sums[:, ::2] + self._sums[:, 1::2]
            self._sums, self._length = np.hstack([halved, np.zeros_like(halved)]), 2 * self._length
        stretches = np.arange(self.events, self.events + len(labels)) // self._length
        weights = np.where(np.isnan(ctr), 0.0, weights)
        ctr = np.nan_to_num(ctr.astype(np.float64)).clip(_EPSILON, 1 - _EPSILON)
        losses = -(labels * np.log(ctr) + (1 - labels) * np.log(1 - ctr))
        for sums, values in zip(self._sums, (weights, weights * labels, weights * losses), strict=True):
            sums += np.bincount(stretches, values, _MOST_STRETCHES)
        self.events += len(labels)
        shown = np.ones(len(labels)) if impressions is None else impressions
        clicks = round(shown @ labels)
        self.clicks, self.non_clicks = self.clicks + clicks, self.non_clicks + round(shown.sum()) - clicks

    def points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each point to draw: the events so far, the logloss since the last point, and that of a constant."""
        count = np.clip(self.events // _EVENTS_IN_A_POINT, 8, 32)
        used = math.ceil(self.events / self._length)
        starts = np.unique(np.linspace(0, used, count, endpoint=False).astype(int))
        weight, clicks, loss = np.add.reduceat(self._sums, starts, axis=1)
        rate = np.clip(clicks.sum() / max(weight.sum(), _EPSILON), _EPSILON, 1 - _EPSILON)
        constant = -clicks * np.log(rate) - (weight - clicks) * np.log(1 - rate)
        weight = np.where(weight > 0, weight, np.nan)
        return np.append(starts[1:] * self._length, self.events), loss / weight, constant / weight

    def excess_over(self, other: "Curve") -> Interval | None:
        """A 95 % interval for this logloss minus the other's, if both cover the same events.

        Whole stretches are paired, because neighbouring events are alike and single ones would overstate the evidence.
        """
        (weight, _, loss), (other_weight, _, other_loss) = self._sums, other._sums
        freedom = np.count_nonzero(weight) - 1
        if freedom < 10 or not np.allclose(weight, other_weight):
            return None
        mean = (loss - other_loss).sum() / weight.sum()
        error = math.sqrt(np.square(loss - other_loss - mean * weight).sum() * (freedom + 1) / freedom) / weight.sum()
        student_t = 1.96 + 2.4 / freedom + 3 / freedom**2  # within 0.001 from 10 degrees of freedom up
        return Interval(float(mean - student_t * error), float(mean + student_t * error))
