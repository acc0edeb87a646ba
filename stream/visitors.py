"""Keeps new visitors on their field's shared row for as long as the servers cannot know them.

While a visitor's first clicks wait in the join, the servers score the whole visit with that row. If it had learned only
from first sightings, they would price every showing like a first one. New ads are spared, since waiting would cost
them more than it gains. The two are told apart by how often a field brings an ID that it has never had.
"""

from collections import deque

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import State
from onnstream.model.table.ids import NO_PATIENCE, Patience

_NEW_IDS = 0.02  # for each event, from which on a field's IDs are taken for visitors
_FEWEST_EVENTS = 10_000  # before that, the ads are mostly new too
_MARKS_IN_A_DELAY = 32
_REGISTERS, _BIAS = 256, 0.718  # of a HyperLogLog, which counts distinct IDs to within 7 % and holds none of them


class Visitors:
    def __init__(self, features: FeatureSettings) -> None:
        self._fields, self._inputs = features.categorical, len(features.inputs)
        self._registers = np.zeros((len(self._fields), _REGISTERS), np.uint8)
        self._events = np.zeros(len(self._fields))  # that each field has been read in
        self._marks: deque[tuple[float, int]] = deque()  # a time, and the events that were learned by then

    def follow(self, batch: Batch, now: float | None, learned: int, delay: float) -> Patience:
        """For a batch that is about to be learned, and is counted in `learned`."""
        self._events += len(batch)
        is_of_visitors = np.zeros(self._inputs, np.bool_)
        has_many = _count_ids(batch.keys, self._registers) > _NEW_IDS * self._events
        is_of_visitors[: len(self._fields)] = has_many & (self._events >= _FEWEST_EVENTS)
        served = None if now is None else self._learned_before(now, learned, delay)
        return NO_PATIENCE if served is None else Patience(learned - served, is_of_visitors)

    def state(self) -> State:
        values = {"fields": list(self._fields), "marks": [list(mark) for mark in self._marks]}
        return State(values, {"registers": self._registers.copy(), "events": self._events.copy()})

    def restore(self, state: State) -> None:
        """Fields may have been added or retired since."""
        self._marks = deque((time, events) for time, events in state.values["marks"])
        for field, *counts in zip(
            state.values["fields"], state.arrays["registers"], state.arrays["events"], strict=True
        ):
            if field in self._fields:
                place = self._fields.index(field)
                self._registers[place], self._events[place] = counts

    def _learned_before(self, now: float, learned: int, delay: float) -> int | None:
        """By the model that serves now. None while there is none, and all IDs are new."""
        marks = self._marks
        if marks and now < marks[-1][0] - delay:  # the clock was set back
            marks.clear()
        while len(marks) > 1 and marks[1][0] < now - delay:
            marks.popleft()
        if not marks or now >= marks[-1][0] + delay / _MARKS_IN_A_DELAY:
            marks.append((now, learned))
        return marks[0][1] if marks[0][0] < now - delay else None


@kernel
def _count_ids(keys: np.ndarray, registers: np.ndarray) -> np.ndarray:
    """Adds the keys, and gives each field's distinct ones so far."""
    counts = np.empty(len(registers))
    for field in range(len(registers)):
        for event in range(len(keys)):
            register, rest = keys[event, field] % np.uint64(_REGISTERS), keys[event, field] >> np.uint64(11)
            rank = 1023 + 53 - (np.float64(rest | np.uint64(1)).view(np.int64) >> 52)  # its leading zeros, and 1
            registers[field, register] = max(registers[field, register], rank)
        total = empty = 0.0
        for rank in registers[field]:
            total, empty = total + 1 / (1 << rank), empty + (rank == 0)
        counts[field] = _BIAS * _REGISTERS**2 / total
        if empty and counts[field] < 2.5 * _REGISTERS:
            counts[field] = _REGISTERS * np.log(_REGISTERS / empty)
    return counts
