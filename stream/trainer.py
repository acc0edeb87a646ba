"""What happens to each batch: it is scored, measured, and then learned unless the guard objects."""

from collections import deque
from collections.abc import Callable

import numpy as np

from model.batch import Batch
from model.learner import Learner
from model.runners import Scores
from model.settings import FeatureSettings
from model.state import State
from model.state_tree import Stateful, gather, scatter
from model.validation import Validation
from stream.guard.breaker import Breaker
from stream.guard.gate import Gate
from stream.sampling import Sampler
from stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from stream.stopwatch import Stopwatch

OnScored = Callable[[Batch, np.ndarray], None]


class Trainer:
    def __init__(
        self,
        learner: Learner,
        features: FeatureSettings,
        sampling: SamplingSettings,
        guard: GuardSettings,
        monitor: MonitorSettings,
        on_scored: OnScored | None,
    ) -> None:
        self.learner = learner
        self.validation = Validation(monitor.recent_events, monitor.fields)
        self.breaker = Breaker(guard)
        self.gate = Gate(guard, monitor.recent_events)
        self.stopwatch = Stopwatch()
        self.events = 0  # learned in all; a non-click that sampling dropped counts, as another carries its weight
        self.fields_changed = False  # since the checkpoint that was restored
        self._sampler = Sampler(sampling)
        self._fields = features.model_dump(mode="json", include={"categorical", "numeric", "scaled", "multi_valued"})
        self._on_scored = on_scored
        self._bad_spans: list[tuple[float, float]] = []
        self._events_in_bad_spans = 0
        self._in_flight: deque[tuple[Batch, Scores, bool]] = deque()  # and whether validation has yet to see it

    @property
    def skipped_events(self) -> int:
        return self._events_in_bad_spans + self.breaker.skipped_events

    def next_batch_size(self) -> int:
        return self._sampler.events_to_fill(self.learner.next_batch_size())

    def step(self, batch: Batch) -> None:
        batch = self._sampler.weigh(batch)
        if (bad := self._in_bad_span(batch)) is not None:
            self._step_around(batch, bad)
        elif not self.breaker.passes(batch):
            self._learn_scored(self.breaker.judge(batch, self._score(batch)))
        elif self._sampler.keeps_all:
            self._learn(batch, validate=True)  # the usual way: one pass scores and then learns
        else:
            self._score(batch)
            self._learn(batch, validate=False)

    def note_quiet(self) -> None:
        """Says that the source has nothing more to read just now."""
        self._learn_scored(self.breaker.note_quiet())

    def finish(self) -> None:
        """At the end of the stream, no event is left waiting."""
        self._learn_scored(self.breaker.release())
        self.settle()

    def settle(self, steps_left: int = 0) -> None:
        """Waits for the scores of steps that are still on the device, and records them."""
        while len(self._in_flight) > steps_left:
            batch, scores, validate = self._in_flight.popleft()
            ctr = scores.ctr
            self.stopwatch.lap("learn")
            self.gate.record(batch, ctr)
            if validate:
                self._validate(batch, ctr)

    def skip_span(self, start: float, end: float) -> None:
        """Events with a time from `start` until `end` will be scored, and not learned."""
        self._bad_spans.append((start, end))

    def state(self) -> State:
        """All but the model's. Call `settle` first."""
        own = {
            "events": self.events,
            "fields": self._fields,
            "bad_spans": list(self._bad_spans),
            "events_in_bad_spans": self._events_in_bad_spans,
        }
        return gather({"progress": State(own)} | {name: part.state() for name, part in self._parts().items()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        for name, part in self._parts().items():
            part.restore(saved[name])
        own = saved["progress"].values
        self.events, self._events_in_bad_spans = own["events"], own["events_in_bad_spans"]
        self._bad_spans = [(start, end) for start, end in own["bad_spans"]]
        self.fields_changed = own["fields"] != self._fields
        if self.fields_changed:
            self.breaker.drop_waiting()

    def _parts(self) -> dict[str, Stateful]:
        return {"validation": self.validation, "sampler": self._sampler, "breaker": self.breaker, "gate": self.gate}

    def _in_bad_span(self, batch: Batch) -> np.ndarray | None:
        """A mask, or None where no event is."""
        masks = [(start <= batch.times) & (batch.times < end) for start, end in self._bad_spans]
        return np.any(masks, axis=0) if any(mask.any() for mask in masks) else None

    def _step_around(self, batch: Batch, bad: np.ndarray) -> None:
        ctr, good = self._score(batch), batch[~bad]
        self._events_in_bad_spans += len(batch) - len(good)
        if len(good):
            self._learn_scored(good if self.breaker.passes(good) else self.breaker.judge(good, ctr[~bad]))

    def _score(self, batch: Batch) -> np.ndarray:
        self.settle()  # keeps the records in order
        ctr = self.learner.score(batch)
        self.stopwatch.lap("learn")
        self._validate(batch, ctr)
        return ctr

    def _validate(self, batch: Batch, ctr: np.ndarray) -> None:
        self.validation.record(batch, ctr)
        if self._on_scored:
            self._on_scored(batch, ctr)
        self.stopwatch.lap("validate")

    def _learn_scored(self, events: Batch | None) -> None:
        """Learns any number of events that validation has seen already."""
        start = 0
        while events is not None and start < len(events):
            end = start + self.next_batch_size()
            self._learn(events[start:end], validate=False)
            start = end

    def _learn(self, batch: Batch, *, validate: bool) -> None:
        self.events += len(batch)
        if len(sample := self._sampler.sample(batch)):
            self._in_flight.append((sample, self.learner.learn(sample), validate))
        self.stopwatch.lap("learn")
        self.settle(self.learner.steps_in_flight)
