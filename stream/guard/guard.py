"""The guard as the loop sees it: it says which events may be learned, and what holds a snapshot back."""

import numpy as np

from model.batch import Batch, ScoresToCome
from model.state import Stateful
from stream.guard.breaker import Breaker
from stream.guard.gate import Gate
from stream.settings import GuardSettings


class Guard:
    def __init__(self, settings: GuardSettings, recent_events: int) -> None:
        self.breaker = Breaker(settings)
        self.gate = Gate(settings, recent_events)
        self.bad_spans: list[tuple[float, float]] = []  # events from the first time until the second are not learned
        self.events_in_bad_spans = 0

    @property
    def skipped_events(self) -> int:
        return self.events_in_bad_spans + self.breaker.skipped_events

    def admit(self, batch: Batch, scores: ScoresToCome) -> Batch:
        """The events, of this batch and earlier ones, to learn now. It looks at the scores only when in doubt."""
        is_good = self._outside_bad_spans(batch)
        good = batch if is_good is None else batch[is_good]
        self.events_in_bad_spans += len(batch) - len(good)
        if not len(good):
            return self.breaker.release_if_quiet() or good
        if self.breaker.passes(good):
            return good
        return self.breaker.judge(good, scores.ctr if is_good is None else scores.ctr[is_good]) or good[:0]

    def parts(self) -> dict[str, Stateful]:
        return {"breaker": self.breaker, "gate": self.gate}

    def _outside_bad_spans(self, batch: Batch) -> np.ndarray | None:
        """A mask, or None where all events are."""
        masks = [(start <= batch.times) & (batch.times < end) for start, end in self.bad_spans]
        return ~np.any(masks, axis=0) if any(mask.any() for mask in masks) else None
