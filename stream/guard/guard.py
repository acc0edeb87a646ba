"""The guard as the loop sees it: it says which events may be learned, and which snapshots may be served."""

import math
from collections import deque
from collections.abc import Collection, Mapping

import msgspec
import numpy as np

from onnstream.model.batch import Batch, ScoresToCome
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State, Stateful, restore_parts
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.breaker import Breaker
from onnstream.stream.guard.gate import Gate
from onnstream.stream.guard.hold import Hold
from onnstream.stream.guard.leaps import LeapWatch
from onnstream.stream.guard.level import level_offset
from onnstream.stream.guard.mix import Score
from onnstream.stream.guard.watch import TrafficWatch
from onnstream.stream.settings import GuardSettings
from onnstream.stream.source import Cause, JoinNews
from onnstream.stream.status import Check, DataWarning, Status, Suspicions, WarningSpan
from onnstream.stream.warnings import Moment, Standing

_RATE_SHIFT = "rate_shift", None


class _Again(msgspec.Struct):
    """What was accepted of events that are now read again."""

    warnings: list[tuple[str, str | None]] = []  # each one's kind and field
    until: int = 0  # events read


class Guard:
    def __init__(self, features: FeatureSettings, settings: GuardSettings, recent_events: int, score: Score) -> None:
        """`score` is the live model's."""
        self._has_clicks = features.label is not None  # or else every event is one, and there is no rate to watch
        self._settings, self._score = settings, score
        self.watch = TrafficWatch(features, settings, score)
        self._leaps = LeapWatch(self.watch.shifts, self.watch.mix)
        self.breaker = Breaker(settings, self._leaps, self.watch.shifts)
        self.gate = Gate(settings, recent_events)
        self.hold = Hold()
        self._again = _Again()
        self._ended_by: dict[DataWarning, float | None] = {}  # the event time, of those whose data has recovered
        self._for_gate: deque[tuple[Batch, ScoresToCome]] = deque()
        self.is_watching = True
        self.bad_spans: list[tuple[float, float]] = []  # events from the first time until the second are not learned
        self.events_in_bad_spans = 0

    @property
    def skipped_events(self) -> int:
        return self.events_in_bad_spans + self.breaker.skipped_events

    @property
    def events_read(self) -> int:
        return self.events_in_bad_spans + self.breaker.events

    @property
    def doubted_since(self) -> int | None:
        """While a leap that would hold the model is likely but not sure: the events learned before it."""
        began = self._leaps.serious_since
        if began is None or "rate_shift" not in self._settings.hold_on or self.breaker.has_leapt:
            return None
        return max(0, began - self.skipped_events)

    def admit(
        self,
        batch: Batch,
        scores: ScoresToCome,
        rejected: Mapping[Cause, int],
        join: JoinNews | None = None,
        rows: int | None = None,
    ) -> Batch:
        """The events, of this batch and earlier ones, to learn now. It looks at the scores only when in doubt.

        Where the events were drawn from totals, it is the `rows` that `rejected` is measured against.
        """
        is_good = self._outside_bad_spans(batch)
        good = batch if is_good is None else batch[is_good]
        count = len(good)
        self.events_in_bad_spans += 0 if is_good is None else len(batch) - count
        now = self.events_read + count
        if self.is_watching and is_good is None:  # what is rejected in a bad span is part of its fault
            self.watch.add_rejected(count if rows is None else rows, rejected, now)
        if self.is_watching and count:
            self.watch.add(good, now)
        if self.is_watching and join and is_good is None:
            self.watch.add_joined(good, join, now)
        if not count:
            admitted = self.breaker.release_if_quiet()
        elif self.is_watching and self._has_clicks:
            admitted = self.breaker.admit(
                good, lambda: scores.ctr[is_good] if is_good is not None else scores.ctr, Moment(now, self.watch.time)
            )
        else:
            admitted = self.breaker.let_through(good)
        self._follow_warnings()
        return admitted or good[:0]

    def record(self, batch: Batch, scores: ScoresToCome) -> None:
        """Events that are being learned. Only a hold that may end with them waits for their scores from before."""
        self._for_gate.append((batch, scores))
        if self.hold.is_shedding:
            self.hold.record(batch, scores.ctr)

    def settle(self, steps_left: int = 0) -> None:
        """Gives the gate the scores of all but the latest steps. No verdict depends on when."""
        while len(self._for_gate) > steps_left:
            batch, scores = self._for_gate.popleft()
            self.gate.record(batch, scores.ctr)

    def trusted(self, batch: Batch) -> np.ndarray:
        """A mask of the events whose clicks may teach the conversion model."""
        is_good = self._outside_bad_spans(batch)
        return np.full(len(batch), not self.breaker.is_open) & (True if is_good is None else is_good)

    def note_quiet(self) -> None:
        """Says that the source has nothing more to read just now."""
        self.breaker.note_quiet()
        self.watch.look_at_rejected(self.events_read)

    def note_end(self) -> None:
        self.breaker.note_end()
        self.watch.finish(self.events_read)

    def warnings(self) -> tuple[DataWarning, ...]:
        return tuple(standing.warning for standing in self.watch.warnings.standing)

    def complete(self, status: Status) -> Status:
        """Adds the guard's side to the loop's status."""
        totals = msgspec.structs.replace(
            status.totals,
            skipped_events=self.skipped_events,
            breaker_trips=self.breaker.trips,
            missing_values=self.watch.missing_values(),
            warnings=dict(self.watch.warnings.counts),
        )
        return msgspec.structs.replace(
            status,
            totals=totals,
            breaker=self.breaker.status(),
            event_time=self.watch.event_time(),
            warnings=self.warnings(),
            warning_spans=self._warning_spans(),
            suspicions=self.suspicions(),
            waiting_checks=self.waiting_checks(),
            holds=("breaker",) if self.breaker.is_open else (),
        )

    def holding_warnings(self) -> list[DataWarning]:
        return [standing.warning for standing in self._holding()]

    def level_offset(self) -> float:
        """What a snapshot that is taken now adds to the live model's log odds."""
        return level_offset(self._leaps.spells, self._score)

    def waiting_checks(self) -> tuple[Check, ...]:
        """Those that cannot judge yet."""
        is_young: dict[Check, bool] = {"fields": self.watch.fields.is_young}
        if self._has_clicks:
            is_young |= {"leaps": self._leaps.is_young, "shifts": self.watch.rates.is_young, "gate": self.gate.is_young}
        return tuple(check for check, waits in is_young.items() if waits)

    def objection(self, *, changes_are_finite: bool, rejected: Mapping[str, int]) -> str | None:
        """The gate's. `rejected` counts the source's bad events by reason."""
        if self._has_clicks or not (changes_are_finite and self.events_read):
            unlabelled = rejected.get("no_label", 0) + rejected.get("bad_label", 0)
            objection = self.gate.objection(changes_are_finite, unlabelled)
        else:
            objection = None
        if not objection and self.watch.lacks_every_field():
            return "no field has a value in the events. Compare the names under [features] with theirs, letter case too"
        if "feedback_unmatched" in self._settings.hold_on:
            objection = objection or self.watch.unmatched.objection()
        if "id_reused" in self._settings.hold_on:
            objection = objection or self.watch.placeholders.objection()
        return objection

    def suspicions(self) -> Suspicions:
        raised_at = tuple(warning.events for warning in self.warnings())
        shedding_since = self.hold.since if self.hold.is_shedding else None
        return Suspicions(self.breaker.opened_at, raised_at, shedding_since, self.doubted_since)

    def accept(self, accepted: Suspicions) -> bool:
        """Takes those of the changes that are still in doubt as real, and says whether there were any."""
        now = self.suspicions()
        shifts = {each.warning.events for each in self.watch.warnings.of("rate_shift") if not each.calm}
        raised_at, is_trip = set(accepted.warnings), _is_same(now.opened_at, accepted.opened_at)
        if self.breaker.has_lost_events and not is_trip:  # a new order will have them read again
            raised_at -= shifts
        if is_rate := is_trip or bool(raised_at & shifts) or _is_same(now.doubted_since, accepted.doubted_since):
            self._leaps.settle(is_new_normal=True)
            if self.breaker.is_open:  # then the usual traffic is still that from before the change
                self._leaps.start_anew(keep_counts=False)
            self.breaker.accept()
            self.watch.rates.start_anew()
            self.settle()
            self.gate.accept()
        outputs = self.watch.accept(raised_at | shifts if is_rate else raised_at)
        if not ("ctr" in outputs or is_rate or _is_same(now.shedding_since, accepted.shedding_since)):
            return bool(outputs)
        self.hold.accept(self._holding())
        return True

    def accept_again(self, warnings: Collection[tuple[str, str | None]], until: int) -> None:
        """For a learner that has gone back to a trip, or to before it: the trip and these warnings are real."""
        self._again = _Again([*dict.fromkeys([*warnings, _RATE_SHIFT])], until)
        if self.breaker.is_open:
            self._again.warnings.remove(_RATE_SHIFT)
            self.accept(Suspicions(self.breaker.opened_at))
        self._follow_warnings()

    def forget(self, values: ForgottenValues) -> None:
        """Kept events stay without them, so that no count and no verdict changes."""
        self.watch.forget(values)
        self.breaker.forget(values)
        self._leaps.spells.forget(values)

    def excuse(self, batch: Batch, is_emptied: np.ndarray) -> None:
        """Before `admit`. These cells have lost a value that was forgotten, which is no fault of their field."""
        if self.is_watching:
            is_good = self._outside_bad_spans(batch)
            self.watch.fields.excuse(is_emptied if is_good is None else is_emptied[is_good])

    def states(self) -> dict[str, State]:
        states = {name: part.state() for name, part in self._parts().items()}
        return states | {"watch": self.watch.state(), "again": State(msgspec.to_builtins(self._again))}

    def restore(self, saved: Mapping[str, State], *, fields_changed: bool) -> None:
        restore_parts(self._parts(), saved)
        self._again = msgspec.convert(saved["again"].values, _Again)
        self.watch.restore(saved["watch"], fields_changed=fields_changed)
        if fields_changed:
            self.breaker.drop_waiting()
            self._leaps.start_anew(keep_counts=True)
        if not self._settings.hold_on and self._settings.breaker:
            self.hold.accept(())
        self._follow_warnings()

    def _parts(self) -> dict[str, Stateful]:
        return {"breaker": self.breaker, "leaps": self._leaps, "gate": self.gate, "hold": self.hold}

    def _holding(self) -> list[Standing]:
        """A field that never had a value has moved no price, and the conversions hold `cvr` by themselves."""
        kinds = set(self._settings.hold_on) | ({"rate_shift"} if self._is_outage_learned() else set())
        return [
            each
            for each in self.watch.warnings.standing
            if (each.warning.kind in kinds and each.warning.output == "ctr" and not each.calm)
            and (each.before or each.warning.kind != "field_missing")
        ]

    def _warning_spans(self) -> tuple[WarningSpan, ...]:
        self._note_recoveries()
        holding = self._holding()
        return tuple(
            WarningSpan(each.began, each in holding, bool(each.calm), self._ended_by.get(each.warning))
            for each in self.watch.warnings.standing
        )

    def _note_recoveries(self) -> None:
        calm = [each.warning for each in self.watch.warnings.standing if each.calm]
        self._ended_by = {warning: self._ended_by.get(warning) or self.watch.event_time() for warning in calm}

    def _is_outage_learned(self) -> bool:
        """Whether the click rate has shifted beyond the bounds of a breaker that is switched off."""
        settings, ratio = self._settings, math.exp(self.watch.shifts.size)
        return not settings.breaker and not 1 / settings.max_fall < ratio < settings.max_rise

    def _follow_warnings(self) -> None:
        if self._again.warnings and self.events_read <= self._again.until:
            for warning in self.warnings():
                if (warning.kind, warning.field) in self._again.warnings:
                    self._again.warnings.remove((warning.kind, warning.field))
                    self.accept(Suspicions(warnings=(warning.events,)))
        if self.watch.warnings.standing or self.hold.since is not None:
            self._note_recoveries()
            learned = self.events_read - self.skipped_events - self.breaker.status().waiting_events
            self.hold.follow(self._holding(), learned, self.skipped_events)

    def _outside_bad_spans(self, batch: Batch) -> np.ndarray | None:
        """A mask, or None where all events are."""
        if not self.bad_spans:
            return None
        masks = [(start <= batch.times) & (batch.times < end) for start, end in self.bad_spans]
        return ~np.any(masks, axis=0) if any(mask.any() for mask in masks) else None


def _is_same(ours: int | None, accepted: int | None) -> bool:
    return ours is not None and ours == accepted
