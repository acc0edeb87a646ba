"""Finds where a rate leaves its level at a stroke.

The guard must judge as the events come, and needs hundreds of clicks first. With the whole run in hand, fewer will do.
"""

import math
from typing import NamedTuple

import numpy as np

from onnstream.service.training.curve import Course
from onnstream.service.training.report.places import EventSpan

_LEAST_RATIO = 1.7  # of the rates. Losing half the clicks gives 2
_STANDARD_ERRORS = 5.5  # high, since the best of some thousand spans is taken
_NATS_OVER_DRIFT = 2.0
_NATS_FOR_AN_END = 8.0  # or a low start, by chance, would turn a later fall into a rise that ends
_FEWEST_BEFORE, _FEWEST_WITHIN = 6, 2  # stretches
_NEAR, _NEAR_CLICKS = 4, 40  # at least so many stretches and clicks on either side show that it was sudden
_SUDDEN = 0.65  # of the step


class RateStep(NamedTuple):
    span: EventSpan
    before: float
    within: float


def find_step(course: Course, click_weight: float) -> RateStep | None:
    """The span whose rate differs most surely from the rest, if by more than chance, drift or the usual swings."""
    course = Course(*(each[course.weight > 0] for each in course))
    shown, clicks = course.weight / click_weight, course.clicks / click_weight
    if len(shown) < 2 * _FEWEST_BEFORE or not 0 < clicks.sum() < shown.sum():
        return None
    start, end = _likeliest_span(shown, clicks)
    is_within = np.zeros(len(shown), bool)
    is_within[start:end] = True

    def rate(part: slice | np.ndarray) -> float:
        return float(clicks[part].sum() / shown[part].sum())

    fitted, mean = np.where(is_within, rate(is_within), rate(~is_within)), rate(slice(None))
    drifting = np.polynomial.Polynomial.fit(course.ends, clicks / shown, 1, w=np.sqrt(shown))(course.ends)
    stepped, level, drifted = (_fit(shown, clicks, rates).sum() for rates in (fitted, mean, drifting))
    # In longer pieces, since a swing lasts for several stretches.
    pieces = np.arange(0, len(shown), _NEAR)
    misses, sizes = np.add.reduceat(clicks - fitted * shown, pieces), np.add.reduceat(shown, pieces)
    swings = max(1.0, float(np.mean(misses**2 / (sizes * mean * (1 - mean)))))

    near = max(_NEAR, math.ceil(_NEAR_CLICKS * len(shown) / min(clicks.sum(), shown.sum() - clicks.sum())))
    before, within = rate(slice(start)), rate(is_within)
    sudden = rate(slice(start, min(end, start + near))) - rate(slice(max(0, start - near), start))
    is_large = max(before, within) > _LEAST_RATIO * min(before, within)
    is_sure = 2 * (stepped - level) / swings >= _STANDARD_ERRORS**2 and stepped - drifted >= _NATS_OVER_DRIFT
    if not (is_sure and is_large and sudden / (within - before) >= _SUDDEN):
        return None
    return RateStep(EventSpan(int(course.starts[start]), int(course.ends[end - 1])), before, within)


def _likeliest_span(shown: np.ndarray, clicks: np.ndarray) -> tuple[int, int]:
    starts, ends = np.triu_indices(len(shown) + 1, _FEWEST_WITHIN)
    starts, ends = starts[starts >= _FEWEST_BEFORE], ends[starts >= _FEWEST_BEFORE]
    own_shown, own_clicks = (sums[ends] - sums[starts] for sums in (np.r_[0, x.cumsum()] for x in (shown, clicks)))
    fits = _fit(own_shown, own_clicks) + _fit(shown.sum() - own_shown, clicks.sum() - own_clicks)
    best = np.argmax(fits - _NATS_FOR_AN_END * (ends < len(shown)))
    return int(starts[best]), int(ends[best])


def _fit(shown: np.ndarray, clicks: np.ndarray, rate: np.ndarray | float | None = None) -> np.ndarray:
    """The log likelihood at that rate, or else at their own."""
    rate = np.clip(clicks / shown if rate is None else rate, 1e-12, 1 - 1e-12)
    return clicks * np.log(rate) + (shown - clicks) * np.log1p(-rate)
