"""Enters a learner's scores in its ledger. It is apart from ledger.py, which the store reads without any kernel."""

import numpy as np
from numba import uint64

from onnstream.model.batch import Batch
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.state import State
from onnstream.model.validation.deferred import PIECE_EVENTS, Deferred
from onnstream.model.validation.ledger import (
    CLICKS,
    COLUMNS,
    EVENTS,
    LOSS,
    PREDICTED,
    SLOT,
    TOUCHED,
    UNIT,
    WEIGHT,
    LedgerPage,
)

SCALES, BITS_PER_SCALE, SLOTS = 15, 2, 96
_PLACE_BITS, _SPREAD = 11, 0x9E3779B97F4A7C15  # of the hash table that finds a slot's row


class Ledger:
    def __init__(self) -> None:
        self._scales = np.zeros((SCALES, SLOTS, COLUMNS), np.int64)  # each has the row that was touched last first
        self._sizes = np.zeros(SCALES, np.int64)
        self._is_timed = True
        self._events = 0
        self._deferred = Deferred()

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._deferred.add(batch.times, batch.labels, batch.weights, ctr)
        if self._deferred.events >= PIECE_EVENTS:
            self._enter()

    def page(self, cvr: LedgerPage | None = None) -> LedgerPage:
        self._enter()
        return LedgerPage(self._is_timed, [scale.tolist() for scale in self._by_slot()], cvr)

    def state(self) -> State:
        self._enter()
        values = {"is_timed": self._is_timed, "events": self._events}
        return State(values, {str(number): scale for number, scale in enumerate(self._by_slot())})

    def restore(self, state: State) -> None:
        self._is_timed, self._events = state.values["is_timed"], state.values["events"]
        for number in range(SCALES):
            rows = state.arrays[str(number)]
            self._scales[number, : len(rows)], self._sizes[number] = rows[np.argsort(-rows[:, TOUCHED])], len(rows)

    def _by_slot(self) -> list[np.ndarray]:
        scales = (scale[:size] for scale, size in zip(self._scales, self._sizes, strict=True))
        return [rows[np.argsort(rows[:, SLOT])] for rows in scales]

    def _enter(self) -> None:
        if not self._deferred.events:
            return
        times, *scored = self._deferred.take(np.float64)
        if (is_timed := not np.isnan(times).all()) != self._is_timed:
            self._sizes[:], self._is_timed = 0, is_timed
        _add_events(times, *scored, self._events, is_timed, self._scales, self._sizes)
        self._events += len(times)


@kernel
def _add_events(
    times: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    ctrs: np.ndarray,
    first: int,
    is_timed: bool,
    scales: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Each scale keeps the slots that were touched last, and not those with the latest times, which may be strays."""
    rows, count = np.empty((len(times), COLUMNS), np.int64), 0  # the latest first
    for event in range(len(times) - 1, -1, -1):
        if is_timed and np.isnan(times[event]):
            continue
        label, ctr, units, row = labels[event], ctrs[event], weights[event] / UNIT, uint64(count)
        # One logarithm is enough for a whole label.
        loss = -max(label, 1 - label) * np.log(max(ctr if label > 0.5 else 1 - ctr, 1e-15))
        if 0 < label < 1:
            loss -= (1 - label if label > 0.5 else label) * np.log(max(1 - ctr if label > 0.5 else ctr, 1e-15))
        rows[row, SLOT] = np.int64(1000 * times[event]) if is_timed else first + event
        rows[row, TOUCHED], rows[row, EVENTS] = first + event, 1
        rows[row, WEIGHT], rows[row, CLICKS] = np.rint(units), np.rint(label * units)
        rows[row, PREDICTED], rows[row, LOSS] = np.rint(ctr * units), np.rint(loss * units)
        count += 1
    merged, places = np.empty((SLOTS, COLUMNS), np.int64), np.empty(1 << _PLACE_BITS, np.uint8)
    for scale in range(SCALES):
        for place in range(len(places)):
            places[place] = SLOTS
        size = _merge(rows, count, merged, 0, places)
        sizes[scale] = _merge(scales[scale], sizes[scale], merged, size, places)
        for row in range(sizes[scale]):
            for column in range(COLUMNS):
                scales[scale, row, column] = merged[row, column]
        count = _coarsen(rows, count)


@part
def _merge(rows: np.ndarray, count: int, merged: np.ndarray, size: int, places: np.ndarray) -> int:
    """Adds earlier rows to their slots' rows in `merged`, or as new ones while it has room. Gives its size."""
    for row in range(uint64(count)):
        place = uint64(rows[row, SLOT]) * uint64(_SPREAD) >> uint64(64 - _PLACE_BITS)
        while places[place] < SLOTS and merged[places[place], SLOT] != rows[row, SLOT]:
            place = (place + uint64(1)) % uint64(1 << _PLACE_BITS)
        if places[place] < SLOTS:
            for column in range(EVENTS, COLUMNS):
                merged[places[place], column] += rows[row, column]
        elif size < SLOTS:
            for column in range(COLUMNS):
                merged[size, column] = rows[row, column]
            places[place], size = size, size + 1
    return size


@part
def _coarsen(rows: np.ndarray, count: int) -> int:
    """Turns them into the next scale's, adds up neighbours that share a slot, and says how many are left."""
    last = -1
    for row in range(uint64(count)):
        slot = rows[row, SLOT] >> BITS_PER_SCALE
        if last >= 0 and rows[uint64(last), SLOT] == slot:
            for column in range(EVENTS, COLUMNS):
                rows[uint64(last), column] += rows[row, column]
        else:
            last += 1
            for column in range(COLUMNS):
                rows[uint64(last), column] = rows[row, column]
            rows[uint64(last), SLOT] = slot
    return last + 1
