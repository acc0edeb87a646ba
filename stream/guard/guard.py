"""The guard as the loop sees it: it says which events may be learned, and which snapshots may be served."""

from collections.abc import Mapping

import numpy as np

from model.batch import Batch, ScoresToCome
from model.encoding.settings import FeatureSettings
from model.state import State
from stream.guard.breaker import Breaker
from stream.guard.gate import Gate
from stream.guard.rates import Score
from stream.guard.watch import TrafficWatch
from stream.settings import GuardSettings
from stream.status import DataWarning, Suspicions


class Guard:
    def __init__(self, features: FeatureSettings, settings: GuardSettings, recent_events: int, score: Score) -> None:
        """`score` is the live model's."""
        self._has_clicks = features.label is not None  # or else every event is one, and there is no rate to watch
        self.breaker = Breaker(settings if self._has_clicks else settings.model_copy(update={"breaker": False}))
        self.gate = Gate(settings, recent_events)
        self.watch = TrafficWatch(features, settings, score)
        self.is_watching = True
        self.bad_spans: list[tuple[float, float]] = []  # events from the first time until the second are not learned
        self.events_in_bad_spans = 0
        self._hold_on = settings.hold_on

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
        if self.is_watching:
            self.watch.add(good, self._events_read + len(good))
        if self.breaker.passes(good):
            return good
        return self.breaker.judge(good, scores.ctr if is_good is None else scores.ctr[is_good]) or good[:0]

    def trusted(self, batch: Batch) -> np.ndarray:
        """A mask of the events whose clicks may teach the conversion model."""
        is_good = self._outside_bad_spans(batch)
        return np.full(len(batch), not self.breaker.is_open) & (True if is_good is None else is_good)

    def note_quiet(self) -> None:
        """Says that the source has nothing more to read just now."""
        self.breaker.note_quiet()

    def note_end(self) -> None:
        self.breaker.note_end()
        self.watch.finish(self._events_read)

    def warnings(self) -> tuple[DataWarning, ...]:
        return tuple(standing.warning for standing in self.watch.warnings.standing)

    def holding_warning(self) -> DataWarning | None:
        return next((warning for warning in self.warnings() if warning.kind in self._hold_on), None)

    def objection(self, *, changes_are_finite: bool, rejected: Mapping[str, int]) -> str | None:
        """The gate's. `rejected` counts the source's bad events by reason."""
        if self._has_clicks or not (changes_are_finite and self._events_read):
            unlabelled = rejected.get("no_label", 0) + rejected.get("bad_label", 0)
            objection = self.gate.objection(changes_are_finite, unlabelled)
        else:
            objection = None
        if not objection and self.watch.lacks_every_field():
            return "no field has a value in the events. Compare the names under [features] with theirs, letter case too"
        return objection

    def suspicions(self) -> Suspicions:
        raised_at = tuple(warning.events for warning in self.warnings())
        return Suspicions(self.breaker.status().opened_at, self.gate.shut_at, raised_at)

    def accept(self, accepted: Suspicions) -> bool:
        """Takes those of the changes that are still in doubt as real, and says whether there were any."""
        reopened = self.breaker.accept(accepted.opened_at)
        if reopened or (accepted.gate_shut_at is not None and accepted.gate_shut_at == self.gate.shut_at):
            self.gate.accept()  # or it would shut against the change that the breaker now lets through
            reopened = True
        return self.watch.accept(accepted.warnings) or reopened

    def states(self) -> dict[str, State]:
        return {"breaker": self.breaker.state(), "gate": self.gate.state(), "watch": self.watch.state()}

    def restore(self, saved: Mapping[str, State], *, fields_changed: bool) -> None:
        self.breaker.restore(saved["breaker"])
        self.gate.restore(saved["gate"])
        if "watch" in saved:  # format 1 has none
            self.watch.restore(saved["watch"], fields_changed=fields_changed)
        else:
            self.watch.start_at(self._events_read)
        if fields_changed:
            self.breaker.drop_waiting()

    @property
    def _events_read(self) -> int:
        return self.events_in_bad_spans + self.breaker.events

    def _outside_bad_spans(self, batch: Batch) -> np.ndarray | None:
        """A mask, or None where all events are."""
        masks = [(start <= batch.times) & (batch.times < end) for start, end in self.bad_spans]
        return ~np.any(masks, axis=0) if any(mask.any() for mask in masks) else None
