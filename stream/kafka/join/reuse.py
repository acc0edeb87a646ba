"""Finds the IDs that stand on many impressions, some thousands of impressions before their turn."""

from collections.abc import Sequence

import numpy as np

from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays, State
from onnstream.stream.ids import id_keys
from onnstream.stream.kafka.ordering.merge import Run
from onnstream.stream.kafka.ordering.queues import PartitionQueue

_AHEAD = 8192  # impressions, shared out among the partitions
_SLOTS = 1 << 15
# Copies of a message, and the slots of one request, tend to have one time. So 20 times make an ID reused, or 80 copies.
_NEW_TIME, _SAME_TIME, _MANY, _MOST = 4, 1, 80, 1000
_NO_KEYS = np.empty(0, np.uint64)


class ReusedIds:
    def __init__(self) -> None:
        # Each slot holds the key that outnumbers the others in it, as in Boyer and Moore's majority vote.
        self._keys, self._times = np.zeros(_SLOTS, np.uint64), np.zeros(_SLOTS)
        self._votes = np.zeros(_SLOTS, np.int16)
        self._queues: list[PartitionQueue] = []
        self._ahead: list[np.ndarray] = []  # for each queue, the keys of its first events
        self._counted: list[int] = []  # how many of those have voted. After a restart they are yet to be fetched

    def look_past(self, run: Run) -> bool:
        """Counts the IDs up to a fixed distance past the run. Says whether all those had been fetched."""
        self._follow(run.queues)
        reach, due, starved = max(_AHEAD // len(run.queues), 64), [], False
        for number, taken in enumerate(np.bincount(run.owners, minlength=len(run.queues)).tolist()):
            queue, until = run.queues[number], self._counted[number]
            queue.looks_ahead = reach + reach // 4
            until = taken + queue.looks_ahead if until < taken + reach else until
            if len(queue) < until and not queue.at_end:
                queue.starving = starved = True
            elif len(self._ahead[number]) < min(until, len(queue)):
                due.append((number, until))
        for number, until in [] if starved else due:  # all or none, so that their order depends on no timing
            events, known = run.queues[number].events, self._ahead[number]
            assert events.join_ids is not None
            keys = self._ahead[number] = np.concatenate([known, id_keys(events.join_ids[len(known) : until])])
            new = slice(self._counted[number], len(keys))
            _vote(self._keys, self._times, self._votes, keys[new], events.times[new])
            self._counted[number] = len(keys)
        return not starved

    def take_keys(self, run: Run) -> np.ndarray:
        """Those of a run that has been looked past, and is now taken."""
        keys = np.empty(len(run), np.uint64)
        for number, taken in enumerate(np.bincount(run.owners).tolist()):
            if taken:
                keys[run.owners == number] = self._ahead[number][:taken]
                self._ahead[number] = self._ahead[number][taken:]
                self._counted[number] -= taken
        return keys

    def waiting(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys and times of the impressions that it has looked at, without those of reused IDs."""
        times = [queue.events.times[: len(keys)] for queue, keys in zip(self._queues, self._ahead, strict=True)]
        is_own = ~self.are_reused(keys := np.concatenate(self._ahead))
        return keys[is_own], np.concatenate(times)[is_own]

    def are_reused(self, keys: np.ndarray) -> np.ndarray:
        slots = (keys & np.uint64(_SLOTS - 1)).view(np.int64)
        return (self._votes[slots] >= _MANY) & (self._keys[slots] == keys)

    def state(self) -> State:
        slots = np.flatnonzero(self._votes)
        arrays: Arrays = {"keys": self._keys[slots], "times": self._times[slots], "votes": self._votes[slots]}
        return State({"counted": list(self._counted)}, arrays)

    def restore(self, state: State) -> None:
        self._counted, slots = list(state.values["counted"]), state.arrays["keys"] % _SLOTS
        self._keys[slots], self._times[slots] = state.arrays["keys"], state.arrays["times"]
        self._votes[slots] = state.arrays["votes"]

    def _follow(self, queues: Sequence[PartitionQueue]) -> None:
        """A topic gains partitions, and one whose offsets are lost gets a new queue."""
        for number, queue in enumerate(queues):
            if number == len(self._queues):
                self._queues.append(queue)
                self._ahead.append(_NO_KEYS)
                self._counted += [0] * (number == len(self._counted))
            elif queue is not self._queues[number]:
                self._queues[number], self._ahead[number], self._counted[number] = queue, _NO_KEYS, 0


@kernel
def _vote(leaders: np.ndarray, last_times: np.ndarray, votes: np.ndarray, keys: np.ndarray, times: np.ndarray) -> None:
    for index, key in enumerate(keys):
        slot = key & np.uint64(_SLOTS - 1)
        if leaders[slot] == key:
            votes[slot] = min(votes[slot] + (_SAME_TIME if times[index] == last_times[slot] else _NEW_TIME), _MOST)
            last_times[slot] = times[index]
        elif votes[slot] > _NEW_TIME:
            votes[slot] -= _NEW_TIME
        else:
            leaders[slot], last_times[slot], votes[slot] = key, times[index], _NEW_TIME
