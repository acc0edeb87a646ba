"""Watches the traffic for faults that the model would absorb in silence, and raises the warnings."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import Output, State, Stateful, gather, restore_parts, scatter
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.clock import EventClock
from onnstream.stream.guard.fields import FieldWatch
from onnstream.stream.guard.kept import arrays_of, batches_from
from onnstream.stream.guard.mix import Mix, Score
from onnstream.stream.guard.odds import counts_of
from onnstream.stream.guard.rates import RateWatch
from onnstream.stream.guard.rejected import RejectedWatch
from onnstream.stream.guard.reused import OF_CLICKS, ClickIdWatch, JoinIdWatch
from onnstream.stream.guard.reversals import ReversalWatch
from onnstream.stream.guard.shifts import Shifts
from onnstream.stream.guard.unmatched import ClickMatchWatch
from onnstream.stream.settings import GuardSettings
from onnstream.stream.source import Cause, JoinNews
from onnstream.stream.warnings import Moment, Warnings

# Events are looked at in pieces of at least one of these sizes, since each look has a fixed cost.
_PIECE_EVENTS, _PIECE_BAG_KEYS = 1000, 1 << 18
_SORTED_RUNS = 20  # a log is sorted by its label if chance would have changed the label so many times more often


class TrafficWatch:
    def __init__(self, features: FeatureSettings, settings: GuardSettings, score: Score) -> None:
        self.warnings = Warnings()
        self._features = features
        self.clock, self._reversals = EventClock(), ReversalWatch(self.warnings, settings.max_time_reversal_seconds)
        self.fields = FieldWatch(features.fields, self.warnings)
        self.shifts, self.mix = Shifts(self.warnings), Mix(features.fields, score, self.fields.roles)
        self.rates = RateWatch(features, self.warnings, self.shifts, self.mix)
        self._rejected = RejectedWatch(self.warnings)
        self.unmatched, self._reused = ClickMatchWatch(self.warnings), JoinIdWatch(self.warnings)
        self.placeholders = ClickIdWatch(self.warnings, self.unmatched.moment_before)
        self._unseen: list[Batch] = []
        self._unseen_events = self._unseen_keys = 0
        self._now = Moment()
        self._labels = [0, 0, 0, 0]  # of a young model: events, clicks, changes of label, and the last label

    @property
    def time(self) -> float | None:
        """The event time at the last look."""
        return self._now.time

    def add(self, batch: Batch, events_read: int) -> None:
        """Before the batch is learned. `events_read` counts it too."""
        if medians := self.clock.add(batch.times):
            now = Moment(events_read, self.clock.highest)
            for median in medians:
                self._reversals.add(median, now)
        self._unseen.append(batch)
        self._unseen_events += len(batch)
        self._unseen_keys += len(batch.bag_keys)
        if self._unseen_events >= _PIECE_EVENTS or self._unseen_keys >= _PIECE_BAG_KEYS:
            self._look(events_read)
        if self.warnings.standing:
            self.shifts.add(counts_of(batch), Moment(events_read, self.time))

    def add_rejected(self, good: int, rejected: Mapping[Cause, int], events_read: int) -> None:
        """Without good events, how many come at once depends on timing. So only a flood of them is judged then."""
        self._rejected.add(good, rejected, now := Moment(events_read, self.time))
        if self._rejected.is_due if good else self._rejected.is_flooded:
            self._rejected.look(now, is_last=False)

    def add_joined(self, batch: Batch, news: JoinNews, events_read: int) -> None:
        """What the join found as it labelled this batch."""
        before, now = Moment(events_read - len(batch), self.time), Moment(events_read, self.time)
        self.unmatched.add(news, before, now)
        self._reused.add(news, before, now)
        self.placeholders.add(news, now)

    def look_at_rejected(self, events_read: int) -> None:
        """When nothing more comes for now."""
        self._rejected.look(Moment(events_read, self.time), is_last=True)

    def finish(self, events_read: int) -> None:
        """At the end of the stream, a short one is judged on what it had."""
        if self._unseen:
            self._look(events_read)
        if (median := self.clock.last_median()) is not None:
            self._reversals.add(median, self._now)
        self.fields.look_for_empty_fields(self._now, least_events=1)
        self.look_at_rejected(events_read)

    def event_time(self) -> float | None:
        return self.clock.highest

    def missing_values(self) -> dict[str, int]:
        counts = self.fields.missing_values(self._unseen)
        return dict(zip(self._features.fields, counts.tolist(), strict=True))

    def lacks_every_field(self) -> bool:
        return self.fields.lacks_every_field(self._unseen)

    def accept(self, raised_at: Collection[int]) -> set[Output]:
        """Returns the outputs that had such warnings. The conversions see for themselves that theirs are gone."""
        accepted = self.warnings.accept(raised_at)
        for standing in accepted:
            kind, field = standing.warning.kind, standing.warning.field
            if standing.warning.output != "ctr":
                continue
            if kind == "time_reversed":
                self.clock.start_anew()
                self._reversals.start_anew()
            elif kind == "rate_shift":
                self.shifts.forget()
                self._labels = [0, 0, 0, 0]
            elif kind == "segment_shift":
                self.rates.start_anew()
            elif kind == "rejected":
                self._rejected.accept()
            elif kind == "feedback_unmatched":
                self.unmatched.accept(self._now)
            elif kind == "id_reused" and standing.key == OF_CLICKS:
                self.placeholders.accept(self._now)
            elif kind == "id_reused":
                self._reused.accept()
            elif field:
                self.fields.accept(kind, field)
        return {standing.warning.output for standing in accepted}

    def forget(self, values: ForgottenValues) -> None:
        for number, batch in enumerate(self._unseen):
            self._unseen[number], is_emptied = values.taken_from_covered(batch, np.full(len(batch), np.nan))
            if is_emptied is not None:
                self.fields.excuse(is_emptied)
        self._unseen_keys = sum(len(batch.bag_keys) for batch in self._unseen)
        self.fields.forget(values)
        self.rates.forget(values)
        self.warnings.unname(values)

    def state(self) -> State:
        own = State({"now": [self._now.events, self._now.time], "labels": list(self._labels)}, arrays_of(self._unseen))
        return gather({"own": own} | {name: part.state() for name, part in self._parts().items()})

    def restore(self, state: State, *, fields_changed: bool) -> None:
        """Events that were encoded for other fields are let go, and the rates are watched afresh."""
        saved = scatter(state)
        if fields_changed:
            saved.pop("rates", None)
        restore_parts(self._parts(), saved)
        self._now, self._labels = Moment(*saved["own"].values["now"]), list(saved["own"].values["labels"])
        self._unseen = [] if fields_changed else batches_from(saved["own"].arrays)
        self._unseen_events = sum(map(len, self._unseen))
        self._unseen_keys = sum(len(batch.bag_keys) for batch in self._unseen)
        self.warnings.keep_fields(self._features.fields)

    def _parts(self) -> dict[str, Stateful]:
        return {
            "warnings": self.warnings,
            "clock": self.clock,
            "reversals": self._reversals,
            "fields": self.fields,
            "rates": self.rates,
            "shifts": self.shifts,
            "rejected": self._rejected,
            "unmatched": self.unmatched,
            "reused": self._reused,
            "placeholders": self.placeholders,
        }

    def _look(self, events_read: int) -> None:
        first = self._unseen[0]
        if first.carried.shape[1] != self._unseen[-1].carried.shape[1]:  # it comes from a checkpoint
            self._unseen[0] = replace(first, carried=np.full((len(first), self._unseen[-1].carried.shape[1]), ""))
        batch = Batch.concat(self._unseen)
        self._unseen, self._unseen_events, self._unseen_keys = [], 0, 0
        before = self._now
        if not before.time and len(known := batch.times[~np.isnan(batch.times)]):
            before = Moment(before.events, float(known[0]))
        self._now = now = Moment(events_read, self.clock.highest)
        self.fields.add(batch, before, now, self.rates.stretch_events)
        if self._features.label is None:
            return
        if self.rates.is_young:
            self._look_for_sorted_labels(batch.labels, before, now)
        self.rates.add(batch, before, now)

    def _look_for_sorted_labels(self, labels: np.ndarray, before: Moment, now: Moment) -> None:
        """Such a log never has a steady rate to shift from, so the runs test of Wald and Wolfowitz is used."""
        events, clicks, changes, last = self._labels
        changes += int(np.count_nonzero(labels[1:] != labels[:-1]) + (events > 0 and labels[0] != last))
        events, clicks = events + len(labels), clicks + int(labels.sum())
        self._labels = [events, clicks, changes, int(labels[-1])]
        if 2 * clicks * (events - clicks) / events > _SORTED_RUNS * max(changes, 2):
            what = (
                f"The label changed only {changes:,} time(s) in {events:,} events with {clicks:,} clicks. Events "
                "sorted by their label teach the model the last label alone: sort them by time"
            )
            rate = clicks / events
            self.warnings.add("rate_shift", what, before, now, float(np.log(rate / (1 - rate))))
