"""A model's loss by event time, so that two models can be compared on the traffic that both have scored.

Learners don't know of each other, and either may lag by any amount. So each keeps its latest sums on many scales,
from a millisecond to days, and a comparison takes the scale on which the two overlap best.
"""

import math

import numpy as np
from msgspec import Struct

from onnstream.model.validation.metrics import Sums

# A slot's row. Sums are whole numbers of UNIT, so that the order in which they are added up changes nothing.
SLOT, TOUCHED, EVENTS, WEIGHT, CLICKS, PREDICTED, LOSS = range(COLUMNS := 7)
UNIT = 2.0**-16

_BLOCKS, _STUDENT_T = 10, 2.262  # neighbouring events are alike, so the interval counts long blocks and not events
_FEWEST_EVENTS, _FEWEST_CLICKS, _MOST_EVENTS = 1000, 30, 1_000_000
_SAME_TRAFFIC = 0.2  # the most by which the weights of a slot may differ, as they do where one model samples


class LedgerPage(Struct, frozen=True):
    """A ledger as it is stored. Where events have no time, their count stands in for milliseconds."""

    is_timed: bool = True
    scales: list[list[list[int]]] = []
    cvr: "LedgerPage | None" = None  # beside that of `ctr`. Its events are clicks, and its clicks are conversions


class HeadToHead(Struct, frozen=True):
    """One model against another, on the latest traffic that both have scored."""

    events: int
    logloss_difference: float  # this model's less the other's: under 0 is better
    interval: tuple[float, float]  # 95 %
    calibration: float | None
    other_calibration: float | None
    other_logloss: float
    constant_difference: float  # the same for a constant. It is 0 where both were given the same clicks

    @property
    def is_of_other_clicks(self) -> bool:
        """Fewer clicks give any model a lower logloss. True where that is no small part of a clear difference."""
        own, of_clicks = abs(self.logloss_difference), abs(self.constant_difference)
        return of_clicks > own / 2 and max(own, of_clicks) > (self.interval[1] - self.interval[0]) / 2


def compare(ours: LedgerPage, theirs: LedgerPage) -> HeadToHead | None:
    """On the later half of what they share, so that a young model's start is left out. None if that is too little."""
    if ours.is_timed != theirs.is_timed:
        return None
    shared = [_shared(*scales, ours.is_timed) for scales in zip(ours.scales, theirs.scales, strict=False)]
    wanted = min(max((pair[0, :, EVENTS].sum() for pair in shared), default=0) / 2, _MOST_EVENTS)
    latest = [pair[:, np.cumsum(pair[0, ::-1, EVENTS])[::-1] - pair[0, :, EVENTS] < wanted] for pair in shared]
    usable = [pair for pair in latest if pair.shape[1] >= _BLOCKS]
    if not usable:
        return None
    pair = max(usable, key=lambda pair: min(pair[0, :, EVENTS].sum(), wanted))  # on a tie, the finest scale
    totals = pair.sum(axis=1)
    if totals[0, EVENTS] < _FEWEST_EVENTS or totals[0, CLICKS] * UNIT < _FEWEST_CLICKS:
        return None
    weights = pair[0, :, WEIGHT]
    excess = pair[0, :, LOSS] - weights * pair[1, :, LOSS] / pair[1, :, WEIGHT]
    mean = float(excess.sum() / weights.sum())
    residuals = np.array([block.sum() for block in np.array_split(excess - mean * weights, _BLOCKS)])
    error = math.sqrt(np.square(residuals).sum() * _BLOCKS / (_BLOCKS - 1)) / float(weights.sum())
    calibration, other = (float(each[PREDICTED] / each[CLICKS]) if each[CLICKS] else None for each in totals)
    interval = mean - _STUDENT_T * error, mean + _STUDENT_T * error
    other_logloss = float(totals[1, LOSS] / totals[1, WEIGHT])
    own, rival = (Sums(weight=float(each[WEIGHT]), clicks=float(each[CLICKS])).constant_logloss for each in totals)
    of_constants = (own or 0.0) - (rival or 0.0)
    return HeadToHead(int(totals[0, EVENTS]), mean, interval, calibration, other, other_logloss, of_constants)


def _shared(ours: list[list[int]], theirs: list[list[int]], is_timed: bool) -> np.ndarray:
    """[2, slots, 7]: the slots in which both have scored the same traffic, oldest first."""
    first, second = (np.array(rows, np.float64).reshape(-1, COLUMNS) for rows in (ours, theirs))
    _, in_first, in_second = np.intersect1d(first[:, SLOT], second[:, SLOT], return_indices=True)
    first, second = first[in_first], second[in_second]
    is_same = (first[:, WEIGHT] == second[:, WEIGHT]) & (first[:, CLICKS] == second[:, CLICKS])
    if is_timed:  # but at the two ends, one of them may have read only a part of a slot
        is_near = abs(first[:, WEIGHT] - second[:, WEIGHT]) <= _SAME_TRAFFIC * first[:, WEIGHT]
        is_same[1:-1] |= is_near[1:-1]
    elif is_same.sum() < 0.8 * len(is_same):  # other files, in which a few slots agree by chance
        is_same[:] = False
    is_same &= second[:, WEIGHT] > 0
    return np.stack([first[is_same], second[is_same]])
