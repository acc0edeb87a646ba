"""The learner with all that surrounds it and is saved with it: sampling, validation and the guard."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from msgspec import convert, structs

from onnstream.model.batch import Batch, ScoresToCome
from onnstream.model.learner import ModelLearner
from onnstream.model.state import (
    LEVEL_OFFSET,
    Erasure,
    ExportKind,
    ModelSnapshot,
    Output,
    State,
    Stateful,
    gather,
    restore_parts,
    scatter,
)
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.table.ids import NO_PATIENCE, Patience
from onnstream.model.validation.bookkeeping import Ledger
from onnstream.model.validation.ledger import LedgerPage
from onnstream.model.validation.metrics import Sums
from onnstream.model.validation.progressive import Validation
from onnstream.model.validation.slices import Slices
from onnstream.stream.conversions.tracker import ConversionTracker
from onnstream.stream.guard.guard import Guard
from onnstream.stream.sampling import Sampler
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings, TrackingSettings
from onnstream.stream.source import News
from onnstream.stream.staleness import Staleness
from onnstream.stream.status import (
    ConversionStatus,
    ConversionTotals,
    HistoryStatus,
    RankStatus,
    Status,
    Suggested,
    TableStatus,
)
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.suggestions import Suggestions, without_values
from onnstream.stream.totals import as_measured, events_of, rows_in_a_batch
from onnstream.stream.visitors import Visitors

OnScored = Callable[[Batch, np.ndarray], None]


@dataclass
class _OwnPass:
    """An update scores its events on the way. So a batch gets a pass of its own only if its scores are needed first."""

    score: Callable[[Batch], np.ndarray]
    batch: Batch

    @cached_property
    def ctr(self) -> np.ndarray:
        return self.score(self.batch)


class Trainer:
    def __init__(
        self,
        learner: ModelLearner,
        sampling: SamplingSettings,
        guard: GuardSettings,
        monitor: MonitorSettings,
        on_scored: OnScored | None = None,
        conversions: TrackingSettings | None = None,
        every_seconds: float = StoreSettings().every_seconds,
        window_seconds: float = 0.0,
    ) -> None:
        """`on_scored` gets each batch in order, with the scores from before it was learned.

        `every_seconds` lie between two snapshots, and `window_seconds` are those of any join.
        """
        self.learner = learner
        self._ledger, self._cvr_ledger = Ledger(), Ledger()
        self._has_clicks = learner.features.label is not None
        self.sampler = Sampler(sampling)
        new_slices = partial(Slices, monitor.fields, monitor.max_values)
        self.validation = Validation(monitor.recent_events, new_slices(), monitor.least_clicks)
        self.guard = Guard(learner.features, guard, monitor.recent_events, learner.score)
        waiting = learner.features.label_delay_seconds + window_seconds
        self._delay = self._least_delay = waiting + every_seconds  # from an event until servers may know its label
        self._visitors = Visitors(learner.features) if waiting else None
        self.history: Staleness | None = None
        if learner.history:
            self.history = Staleness(learner.history, guard.max_time_reversal_seconds, self.guard.watch.clock)
        self.conversions: ConversionTracker | None = None
        if learner.conversions and conversions:
            watch = self.guard.watch
            self.conversions = ConversionTracker(
                learner.conversions, learner.features, conversions, guard, watch.clock, watch.warnings, new_slices()
            )
            self.conversions.on_matured.append(self._cvr_ledger.record)
        self._cvr_validation: Validation | None = None
        if self.conversions and not self._has_clicks:  # the only score is measured as fully as `ctr` would be
            self._cvr_validation = Validation(monitor.recent_events, recent_clicks=monitor.least_clicks)
            self.conversions.on_matured.append(self._cvr_validation.record)
        self.suggestions = Suggestions(learner.features)
        self.events = 0  # learned in all; a non-click that sampling dropped counts, as another carries its weight
        self.fields_changed = False  # since the checkpoint that was restored
        # A level that is to stay until the model has learned more than so many events.
        self._kept_offset: tuple[int, float] | None = None
        self._carried = monitor.fields
        self._kept_out: ForgottenValues | None = None
        kinds = {"categorical", "numeric", "scaled", "multi_valued"}
        self._fields = learner.features.model_dump(mode="json", include=kinds)
        self._fields |= {"history": list(learner.features.history_entries)} if self.history else {}
        self._on_scored = on_scored
        self.on_arrival: Callable[[Batch], None] | None = None  # gets each batch as the model will, but before it
        # A GPU's scores come a step late, and wait here for that.
        self._for_validation: deque[tuple[Batch, ScoresToCome]] = deque()

    def next_batch_size(self) -> int:
        return rows_in_a_batch(self.guard.events_read) if self.learner.features.impressions else self._step_size()

    def step(self, batch: Batch, news: News, before_learning: Callable[[], None] = lambda: None) -> ScoresToCome:
        """Scores the batch, and learns what the guard lets through of it and of the events that waited."""
        batch, is_emptied = self._kept_out.taken_from_covered(batch, batch.times) if self._kept_out else (batch, None)
        self.suggestions.add(batch)
        if batch.impressions is not None:
            return self._step_on_totals(batch, is_emptied, news, before_learning)
        if is_emptied is not None:
            self.guard.excuse(batch, is_emptied)
        batch, none_waited = self.sampler.weigh(batch), not self.guard.breaker.is_holding_events
        self._delay = self._least_delay + (news.join.lateness_seconds if news.join else 0.0)
        if self.history:
            batch = self.history.attach(batch, self._delay)
        if self.on_arrival:
            self.on_arrival(batch)
        scores: ScoresToCome = _OwnPass(self._score, batch)
        admitted = self.guard.admit(batch, scores, news.rejected, news.join)
        before_learning()
        is_whole = none_waited and 0 < len(admitted) == len(batch) <= self.next_batch_size()
        if is_whole and self.sampler.keeps_all and self._has_clicks:
            scores = self._update(batch) or scores
        else:
            _ = scores.ctr  # before the model moves on
            self._learn(admitted)
        if self.conversions and self.guard.is_watching:  # a replay has nothing new for them
            self.conversions.follow(batch, news.conversions, self.guard.trusted(batch), self.guard.events_read)
        if len(batch):
            self._for_validation.append((batch, scores))
        return scores

    def _step_on_totals(
        self, rows: Batch, is_emptied: np.ndarray | None, news: News, before_learning: Callable[[], None]
    ) -> ScoresToCome:
        """All of a row is scored before any of it is learned."""
        if self.on_arrival:
            self.on_arrival(as_measured(rows))
        scores = _OwnPass(self._score, rows)
        events, row_of = events_of(rows, scores.ctr, self.guard.events_read)
        ctr = scores.ctr[row_of]
        if is_emptied is not None:
            self.guard.excuse(events, is_emptied[row_of])
        admitted = self.guard.admit(events, _OwnPass(lambda _: ctr, events), news.rejected, rows=len(rows))
        before_learning()
        self._learn(admitted)
        if len(rows):
            self._for_validation.append((as_measured(rows), scores))
        return scores

    def finish(self, news: News, before_learning: Callable[[], None] = lambda: None) -> None:
        """The stream has ended, so nothing waits for more evidence."""
        self.guard.note_end()
        admitted = self.guard.admit(Batch.none(), _OwnPass(self._score, Batch.none()), news.rejected, news.join)
        before_learning()
        self._learn(admitted)
        if self.conversions and self.guard.is_watching:
            self.conversions.finish()

    def settle(self, steps_left: int = 0) -> None:
        """Waits for the scores of steps that are still on the device, and records them."""
        while len(self._for_validation) > steps_left:
            batch, scores = self._for_validation.popleft()
            if self._has_clicks:
                self.validation.record(batch, scores.ctr)
                self._ledger.record(batch, scores.ctr)
            if self._on_scored:
                self._on_scored(batch, scores.ctr)
        self.guard.settle(steps_left)

    def forget(self, erasures: Sequence[Erasure]) -> int:
        """Takes their values out of all that is saved, and says how many had a row. No other value's score moves."""
        self.settle()
        self._kept_offset = self.events, self._level_offset()
        values = ForgottenValues(self.learner.features, erasures, self._carried)
        for part in (self.guard, self.validation, self.conversions, self.suggestions):
            if part:
                part.forget(values)
        return self.learner.forget(values)

    def keep_out(self, erasures: Sequence[Erasure]) -> None:
        """From now on, the events that these cover are read without their values."""
        self._kept_out = ForgottenValues(self.learner.features, erasures, self._carried) if erasures else None

    def inherit(self, suggested: Suggested) -> None:
        """From the last learner's status, which may be older than an order to forget. Call `keep_out` first."""
        self.suggestions.inherit(without_values(suggested, self._kept_out) if self._kept_out else suggested)

    def complete(self, status: Status) -> Status:
        """Adds the learning's side to the loop's status."""
        self.settle()
        learner, quality, table = self.learner, self.validation.quality(), self.learner.table_stats()
        totals = structs.replace(
            status.totals,
            scored=convert(structs.asdict(quality.lifetime), Sums),
            logged=convert(structs.asdict(quality.logged_lifetime), Sums),
            learned_events=self.events,
            admitted_ids=table.admitted,
            evicted_ids=table.evicted,
            conversions=self.conversions.totals() if self.conversions else ConversionTotals(),
        )
        return structs.replace(
            status,
            device=learner.device_name,
            events=self.events,
            totals=totals,
            fields=learner.features.fields,
            quality=quality,
            pricing={output: slices.pricing() for output, slices in self.slices().items()},
            skipped_steps=learner.skipped_steps,
            table=TableStatus(table.ids, table.capacity, table.admitted, table.evicted),
            conversions=self._conversion_status(),
            history=self.history_status(),
            ranks=tuple(RankStatus(*stats) for stats in table.shards),
        )

    def slices(self) -> dict[Output, Slices]:
        """Of each output, where any field is monitored."""
        slices: dict[Output, Slices] = {"ctr": self.validation.slices()} if self._has_clicks else {}
        slices |= {"cvr": self.conversions.slices} if self.conversions else {}
        return slices if self._carried else {}

    def history_status(self) -> HistoryStatus | None:
        return HistoryStatus(*self.history.counts.stats(), self._delay) if self.history else None

    def export(self, kind: ExportKind) -> ModelSnapshot:
        """The model for the servers."""
        offset = self._level_offset()
        unfit = self.unfit()  # first, since it looks at what has changed since the last export
        snapshot = self.learner.export(kind)
        snapshot.parts["dense"][LEVEL_OFFSET] = np.array([offset], np.float32)
        return replace(snapshot, unfit=unfit)

    def unfit(self) -> dict[Output, str]:
        """The outputs that are to be served as null, and why."""
        objection = self.conversions and self.conversions.objection()
        return {"cvr": objection} if objection else {}

    def ledger_page(self) -> LedgerPage:
        return self._ledger.page(self._cvr_ledger.page() if self.conversions else None)

    def state(self) -> State:
        """All but the model's. Call `settle` first."""
        own = {
            "events": self.events,
            "fields": self._fields,
            "bad_spans": list(self.guard.bad_spans),
            "events_in_bad_spans": self.guard.events_in_bad_spans,
        }
        parts = {name: part.state() for name, part in self._parts().items()}
        return gather({"progress": State(own)} | parts | self.guard.states())

    def restore(self, state: State) -> None:
        saved = scatter(state)
        restore_parts(self._parts(), saved)
        own = saved["progress"].values
        self.events, self.guard.events_in_bad_spans = own["events"], own["events_in_bad_spans"]
        self.guard.bad_spans = [(start, end) for start, end in own["bad_spans"]]
        self.fields_changed = own["fields"] != self._fields
        # No kept event fits a model whose fields have just changed, and no score is to move.
        self._kept_offset = (self.events, self.learner.restored_offset) if self.fields_changed else None
        self.guard.restore(saved, fields_changed=self.fields_changed)
        if not self.conversions:  # they may have been taken out since, and nothing would end their warnings
            self.guard.watch.warnings.forget("cvr")

    def _parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"validation": self.validation, "sampler": self.sampler, "ledger": self._ledger}
        parts |= {"history": self.history} if self.history else {}
        parts |= {"cvr_validation": self._cvr_validation} if self._cvr_validation else {}
        parts |= {"visitors": self._visitors} if self._visitors else {}
        return parts | ({"conversions": self.conversions, "cvr_ledger": self._cvr_ledger} if self.conversions else {})

    def _conversion_status(self) -> ConversionStatus | None:
        quality = self._cvr_validation.quality() if self._cvr_validation else None
        return structs.replace(self.conversions.status(), quality=quality) if self.conversions else None

    def _level_offset(self) -> float:
        kept = self._kept_offset
        return kept[1] if kept and kept[0] == self.events else self.guard.level_offset()

    def _step_size(self) -> int:
        return self.sampler.events_to_fill(self.learner.next_batch_size())

    def _score(self, batch: Batch) -> np.ndarray:
        """NaN where every event is a click."""
        return self.learner.score(batch) if self._has_clicks else np.full(len(batch), np.nan, np.float32)

    def _learn(self, events: Batch) -> None:
        """Any number of events, in steps of the usual size."""
        while len(events):
            size = self._step_size()
            self._update(events[:size])
            events = events[size:]

    def _update(self, batch: Batch) -> ScoresToCome | None:
        """Gives the scores of what was sampled, if anything was."""
        self.events += len(batch)
        if self.history:
            self.history.count(batch)
        if not self._has_clicks:
            self.learner.remember(batch)
        elif len(sample := self.sampler.sample(batch)):
            self.guard.record(sample, scores := self.learner.learn(sample, self._patience(sample)))
            return scores
        return None

    def _patience(self, sample: Batch) -> Patience:
        if not (self._visitors and self.guard.is_watching):  # another epoch has no new visitors
            return NO_PATIENCE
        return self._visitors.follow(
            sample, self.guard.watch.event_time(), self.learner.events + len(sample), self._delay
        )
