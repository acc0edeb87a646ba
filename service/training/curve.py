"""Rates and loss along a stream, and whether two such streams truly differ."""

from typing import NamedTuple

import numpy as np

from onnstream.model.validation.stretches import MOST_STRETCHES, Interval, StretchSums, interval_of_ratio

_EVENTS_IN_A_POINT = 5000  # with fewer, a drawn loss is mostly noise
_EPSILON = 1e-7


class Course(NamedTuple):
    """For each stretch of a stream. A figure is NaN where the stretch has no scored event."""

    ends: np.ndarray  # the events by then
    weight: np.ndarray
    clicks: np.ndarray
    predicted_clicks: np.ndarray
    loss: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.append(0, self.ends)[:-1]

    @property
    def observed(self) -> np.ndarray:
        return self._mean(self.clicks)

    @property
    def predicted(self) -> np.ndarray:
        return self._mean(self.predicted_clicks)

    @property
    def logloss(self) -> np.ndarray:
        return self._mean(self.loss)

    @property
    def constant_logloss(self) -> np.ndarray:
        """Of each stretch's own rate. One rate for the whole stream would flatter a model wherever the rate moves."""
        rate = self.observed.clip(_EPSILON, 1 - _EPSILON)
        return -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)

    def _mean(self, sums: np.ndarray) -> np.ndarray:
        return sums / np.where(self.weight > 0, self.weight, np.nan)


class Curve:
    def __init__(self) -> None:
        self.clicks = self.non_clicks = 0  # whatever their weights
        self._stretches = StretchSums(len(Course._fields) - 1)

    @property
    def events(self) -> int:
        return self._stretches.events

    @property
    def click_weight(self) -> float:
        """Divides a weighted count to give the number of real observations behind it."""
        return float(self.course(1).clicks[0] / self.clicks) if self.clicks else 1.0

    def record(
        self, labels: np.ndarray, weights: np.ndarray, ctr: np.ndarray, impressions: np.ndarray | None = None
    ) -> None:
        """An event whose `ctr` is NaN keeps its place and adds nothing. Rows of totals have `impressions`."""
        is_scored = ~np.isnan(ctr)
        weights = np.where(is_scored, weights, 0).astype(np.float64)
        ctr = np.nan_to_num(ctr.astype(np.float64)).clip(_EPSILON, 1 - _EPSILON)
        losses = -(labels * np.log(ctr) + (1 - labels) * np.log(1 - ctr))
        self._stretches.add(len(labels), np.array([weights, weights * labels, weights * ctr, weights * losses]))
        shown = is_scored * (1.0 if impressions is None else impressions)
        clicks = round(shown @ labels)
        self.clicks, self.non_clicks = self.clicks + clicks, self.non_clicks + round(shown.sum()) - clicks

    def course(self, most: int = MOST_STRETCHES, until: int | None = None) -> Course:
        """In at most so many stretches, of which none reaches past the event `until`."""
        ends, sums = self._stretches.merged(most, until)
        return Course(ends, *sums)

    def losses(self, until: int | None = None) -> Course:
        """In stretches that are long enough to draw their logloss."""
        return self.course(min(max(self.events // _EVENTS_IN_A_POINT, 8), 32), until)

    def excess_over(self, other: "Curve") -> Interval | None:
        """A 95 % interval for this logloss minus the other's, if both cover the same events."""
        ours, theirs = self.course(), other.course()
        if self.events != other.events or not np.allclose(ours.weight, theirs.weight):
            return None
        return interval_of_ratio(ours.loss - theirs.loss, ours.weight)
