"""The points of the page's two charts."""

import numpy as np
from msgspec import Struct

from onnstream.model.validation.metrics import CurvePoint, Quality, Sums

_WINDOWS_IN_A_LIFE = 32  # a long history is averaged over longer windows, or its curve would be a band of noise
_CLICKS_IN_A_FIRST_POINT = 10
_EVENTS_IN_A_BIN, _CLICKS_IN_A_BIN = 100, 3


class LossPoint(Struct):
    """The window of the stream that ends at `events`."""

    events: int
    logloss: float
    constant_logloss: float | None
    logged_logloss: float | None


def loss_curve(quality: Quality) -> list[LossPoint]:
    """Each window is at least as long as that of the recent metrics, so the curve ends where they are.

    The constant is fitted to a whole window. Fitted to a short stretch, it would know where the few clicks fell.
    """
    history = quality.history
    if not history:
        return []
    marks = np.array([0, *(each.events for each in history)])
    totals = np.array([[0] * 5, *map(_sums_of, history)], float).cumsum(axis=0)

    length = max(quality.recent.events, marks[-1] / _WINDOWS_IN_A_LIFE)
    nearest_marks = np.searchsorted((marks[:-1] + marks[1:]) / 2, marks[1:] - length)
    windows = totals[1:] - totals[np.minimum(nearest_marks, np.arange(len(history)))]
    points = []
    for end, (weight, clicks, loss, logged_weight, logged_loss) in zip(history, windows.tolist(), strict=True):
        if end.events < length and clicks < _CLICKS_IN_A_FIRST_POINT and end is not history[-1]:
            continue
        constant = Sums(weight=weight, clicks=clicks).constant_logloss
        points.append(
            LossPoint(end.events, loss / weight, constant, Sums(weight=logged_weight, loss=logged_loss).logloss)
        )
    return points


def _sums_of(stretch: CurvePoint) -> tuple[float, ...]:
    """Its weight, clicks and loss, and then the weight and loss of its logged scores."""
    weight, logged = stretch.weight, stretch.logged_logloss
    return weight, stretch.clicks, weight * stretch.logloss, *((0, 0) if logged is None else (weight, weight * logged))


def calibration_curve(quality: Quality) -> list[tuple[float | None, float | None]]:
    """The predicted and the observed click rate of each bin that holds enough to go by."""
    return [
        (sums.predicted_ctr, sums.observed_ctr)
        for sums in (each.sums for each in quality.calibration_curve)
        if sums.events >= _EVENTS_IN_A_BIN and max(sums.clicks, sums.predicted_clicks) >= _CLICKS_IN_A_BIN
    ]
