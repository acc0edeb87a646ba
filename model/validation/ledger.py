"""A model's loss by event time, so that two models can be compared on the traffic that both have scored.

Learners don't know of each other, and either may lag by any amount. So each keeps its latest sums on many scales,
from a millisecond to days, and a comparison takes the scale on which the two overlap best.
"""

import math

import numpy as np
from msgspec import Struct

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.model.validation.metrics import Sums

_SCALES, _BITS_PER_SCALE, _SLOTS = 15, 2, 96
# A slot's row. Sums are whole numbers of _UNIT, so that the order in which they are added up changes nothing.
_SLOT, _TOUCHED, _EVENTS, _WEIGHT, _CLICKS, _PREDICTED, _LOSS = range(7)
_UNIT = 2.0**-16
_PIECE_EVENTS = 8192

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


class Ledger:
    def __init__(self) -> None:
        self._scales = [np.zeros((0, 7), np.int64)] * _SCALES
        self._is_timed = True
        self._events = 0
        self._waiting: list[tuple[np.ndarray, ...]] = []
        self._waiting_events = 0

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._waiting.append((batch.times, batch.labels, batch.weights, ctr))
        self._waiting_events += len(batch)
        if self._waiting_events >= _PIECE_EVENTS:
            self._enter()

    def page(self, cvr: LedgerPage | None = None) -> LedgerPage:
        self._enter()
        return LedgerPage(self._is_timed, [scale.tolist() for scale in self._scales], cvr)

    def state(self) -> State:
        self._enter()
        values = {"is_timed": self._is_timed, "events": self._events}
        return State(values, {str(number): scale for number, scale in enumerate(self._scales)})

    def restore(self, state: State) -> None:
        self._is_timed, self._events = state.values["is_timed"], state.values["events"]
        self._scales = [state.arrays[str(number)].copy() for number in range(_SCALES)]

    def _enter(self) -> None:
        if not self._waiting:
            return
        times, labels, weights, ctr = (
            np.concatenate(each, dtype=np.float64) for each in zip(*self._waiting, strict=True)
        )
        counts, self._events = np.arange(self._events, self._events + len(times)), self._events + len(times)
        self._waiting, self._waiting_events = [], 0
        has_time = ~np.isnan(times)
        if has_time.any() != self._is_timed:
            self._scales, self._is_timed = [self._scales[0][:0]] * _SCALES, bool(has_time.any())
        losses = -labels * np.log(ctr.clip(1e-15)) - (1 - labels) * np.log((1 - ctr).clip(1e-15))
        sums = np.rint(np.array([np.ones(len(ctr)), labels, ctr, losses]) * (weights / _UNIT)).astype(np.int64)
        slots = np.where(has_time, 1000 * times, counts).astype(np.int64)
        rows = np.column_stack([slots, counts, np.ones_like(counts), *sums])
        rows = rows if has_time.all() or not self._is_timed else rows[has_time]
        for number, scale in enumerate(self._scales):
            rows = _added_up(rows)
            # The slots that were touched last, and not those with the latest times, which may be strays.
            merged = _added_up(np.concatenate([scale, rows]))
            self._scales[number] = merged[np.sort(np.argsort(merged[:, _TOUCHED])[-_SLOTS:])]
            rows[:, _SLOT] >>= _BITS_PER_SCALE


def _added_up(rows: np.ndarray) -> np.ndarray:
    if (rows[1:, _SLOT] < rows[:-1, _SLOT]).any():
        rows = rows[np.argsort(rows[:, _SLOT], kind="stable")]
    starts = np.flatnonzero(np.r_[True, rows[1:, _SLOT] != rows[:-1, _SLOT]])
    sums = np.add.reduceat(rows, starts)
    sums[:, _SLOT], sums[:, _TOUCHED] = rows[starts, _SLOT], np.maximum.reduceat(rows[:, _TOUCHED], starts)
    return sums


def compare(ours: LedgerPage, theirs: LedgerPage) -> HeadToHead | None:
    """On the later half of what they share, so that a young model's start is left out. None if that is too little."""
    if ours.is_timed != theirs.is_timed:
        return None
    shared = [_shared(*scales, ours.is_timed) for scales in zip(ours.scales, theirs.scales, strict=False)]
    wanted = min(max((pair[0, :, _EVENTS].sum() for pair in shared), default=0) / 2, _MOST_EVENTS)
    latest = [pair[:, np.cumsum(pair[0, ::-1, _EVENTS])[::-1] - pair[0, :, _EVENTS] < wanted] for pair in shared]
    usable = [pair for pair in latest if pair.shape[1] >= _BLOCKS]
    if not usable:
        return None
    pair = max(usable, key=lambda pair: min(pair[0, :, _EVENTS].sum(), wanted))  # on a tie, the finest scale
    totals = pair.sum(axis=1)
    if totals[0, _EVENTS] < _FEWEST_EVENTS or totals[0, _CLICKS] * _UNIT < _FEWEST_CLICKS:
        return None
    weights = pair[0, :, _WEIGHT]
    excess = pair[0, :, _LOSS] - weights * pair[1, :, _LOSS] / pair[1, :, _WEIGHT]
    mean = float(excess.sum() / weights.sum())
    residuals = np.array([block.sum() for block in np.array_split(excess - mean * weights, _BLOCKS)])
    error = math.sqrt(np.square(residuals).sum() * _BLOCKS / (_BLOCKS - 1)) / float(weights.sum())
    calibration, other = (float(each[_PREDICTED] / each[_CLICKS]) if each[_CLICKS] else None for each in totals)
    interval = mean - _STUDENT_T * error, mean + _STUDENT_T * error
    other_logloss = float(totals[1, _LOSS] / totals[1, _WEIGHT])
    own, rival = (Sums(weight=float(each[_WEIGHT]), clicks=float(each[_CLICKS])).constant_logloss for each in totals)
    of_constants = (own or 0.0) - (rival or 0.0)
    return HeadToHead(int(totals[0, _EVENTS]), mean, interval, calibration, other, other_logloss, of_constants)


def _shared(ours: list[list[int]], theirs: list[list[int]], is_timed: bool) -> np.ndarray:
    """[2, slots, 7]: the slots in which both have scored the same traffic, oldest first."""
    first, second = (np.array(rows, np.float64).reshape(-1, 7) for rows in (ours, theirs))
    _, in_first, in_second = np.intersect1d(first[:, _SLOT], second[:, _SLOT], return_indices=True)
    first, second = first[in_first], second[in_second]
    is_same = (first[:, _WEIGHT] == second[:, _WEIGHT]) & (first[:, _CLICKS] == second[:, _CLICKS])
    if is_timed:  # but at the two ends, one of them may have read only a part of a slot
        is_near = abs(first[:, _WEIGHT] - second[:, _WEIGHT]) <= _SAME_TRAFFIC * first[:, _WEIGHT]
        is_same[1:-1] |= is_near[1:-1]
    elif is_same.sum() < 0.8 * len(is_same):  # other files, in which a few slots agree by chance
        is_same[:] = False
    is_same &= second[:, _WEIGHT] > 0
    return np.stack([first[is_same], second[is_same]])
