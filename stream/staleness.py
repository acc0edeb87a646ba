"""Shows the learner the counts of `[features] history` as stale as a server had them at each event's time."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.history.counts import Counts
from onnstream.model.history.kernels import Timing
from onnstream.model.state import State
from onnstream.stream.clock import WITNESSES, EventClock, believed

_AT_FIRST = State({"timing": [-math.inf, 0.0], "is_replay": False}, {"witnesses": np.empty(0)})


class Staleness:
    def __init__(self, counts: Counts, reversal_seconds: float, clock: EventClock) -> None:
        """`clock` is the guard's."""
        self.counts, self._reversal_seconds, self._clock = counts, reversal_seconds, clock
        self.restore(_AT_FIRST)

    def attach(self, batch: Batch, delay: float) -> Batch:
        """Once for each batch, in order. `delay` seconds pass from an event until servers may know its label."""
        self._follow(batch.times)
        if not self._is_counting:  # in a replay, the counts may hold these very events
            return replace(batch, history_keys=self.counts.entries.missing_inputs(len(batch)))
        return replace(batch, history_keys=self.counts.read_in_turn(batch, self._timing, delay))

    def count(self, batch: Batch) -> None:
        """Events that the guard has let through."""
        if self._is_counting:
            self.counts.count(batch, self._timing, WITNESSES)

    def mark(self, *, is_empty: bool = False) -> Callable[[], None]:
        """Gives a way back to the counts as they are now, or to none."""
        counts, own = (None, None) if is_empty else (self.counts.state(), self.state())

        def go_back() -> None:
            self.counts.restore(counts or {}, self.counts.entries.names if counts else ())
            self.restore(own or _AT_FIRST)

        return go_back

    def state(self) -> State:
        return State({"timing": list(self._timing), "is_replay": self._is_replay}, {"witnesses": self._witnesses})

    def restore(self, state: State) -> None:
        self._timing, self._is_replay = Timing(*state.values["timing"]), state.values["is_replay"]
        self._witnesses = state.arrays["witnesses"].copy()  # its own, since the clock has not had the batch in hand

    @property
    def _is_counting(self) -> bool:
        return bool(len(self._witnesses)) and not self._is_replay

    def _follow(self, times: np.ndarray) -> None:
        if not len(known := times[~np.isnan(times)]):
            return
        self._witnesses = np.concatenate([self._witnesses, known])[-WITNESSES:]
        now, (reached, shift) = believed(np.sort(self._witnesses)), self._timing
        behind = reached - self._reversal_seconds
        self._is_replay = bool(now < behind and known.max() < behind)
        if self._is_replay and (highest := self._clock.highest) is not None and highest < behind:
            # The guard has taken the earlier time for real. The counts' own time goes on from where it stood.
            self._timing, self._is_replay = Timing(now, shift + reached - now), False
        else:
            self._timing = Timing(max(reached, now), shift)
