"""One model's run over the files."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TextIO

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.errors import ConfigError
from onnstream.model.ranks.team import Team
from onnstream.model.state import Output, State
from onnstream.model.validation.pricing import Pricing
from onnstream.service.progress import Progress
from onnstream.service.training.assembly import publisher_for, trainer_for
from onnstream.service.training.chronicle import Chronicle
from onnstream.service.training.epochs import Epochs
from onnstream.service.training.plan import RunPlan
from onnstream.service.training.predictions import PredictionsFile
from onnstream.service.training.scorecard import Scorecard
from onnstream.stream.files.opening import CutOff
from onnstream.stream.files.source import FileSource
from onnstream.stream.history import History
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher, Publishing
from onnstream.stream.publishing.resuming import restore_trainer
from onnstream.stream.sampling import Sampler
from onnstream.stream.source import News, Source, SourceStats
from onnstream.stream.status import DataWarning, HistoryStatus
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.settings import url_of_model
from onnstream.stream.store.store import Store
from onnstream.stream.totals import as_measured
from onnstream.stream.trainer import OnScored

log = logging.getLogger(__name__)

_HOLDOUT_BATCH = 2048


class Trial:
    """Each event reaches the scorecard once, with its first score: later epochs have seen its label."""

    def __init__(
        self, plan: RunPlan, *, breaker: bool, predictions: TextIO | None = None, team: Team | None = None
    ) -> None:
        config = plan.config
        guard = config.guard.model_copy(update={"breaker": breaker and config.guard.breaker})
        self.plan, self.has_clicks = plan, config.features.label is not None
        if not self.has_clicks and (plan.holdout_from is not None or plan.epochs > 1):
            raise ConfigError("conversions are learned by replaying time once, so --holdout and --epochs need a label")
        # It is that of `cvr`, where that is the only score.
        self.card = Scorecard(plan.measured_from, config.monitor, has_values=self.has_clicks)
        self.conversion_card = Scorecard(0, config.monitor, has_values=False) if self.has_clicks else self.card
        self._recorder = _Recorder(self.card if self.has_clicks else None)
        self.loop = Loop(trainer_for(config.model_copy(update={"guard": guard}), self._recorder.record, team))
        self.learner, self.conversions = self.loop.trainer.learner, self.loop.trainer.conversions
        self._predictions = PredictionsFile(predictions, self.learner, plan.keep) if predictions else None
        self._recorder.on_scored = self._predictions.write if self._predictions else None
        if self.conversions:
            self.conversions.on_matured.append(self.conversion_card.record)
        self.rejected = self._skipped_before = self._uncounted_before = 0
        self.already_read = self.taught_by_topic = 0  # rows that were passed over
        self.from_taught_times = 0  # rows that were learned, and may have been before
        self.found_nothing_new = self.was_stopped = False
        self.has_breaker = guard.breaker
        self.chronicle: Chronicle | None = None
        self._epochs: Epochs | None = None
        self._publisher: Publishing = NoPublisher()

    @property
    def events(self) -> int:
        return self._recorder.events

    @property
    def history(self) -> History | None:
        """Where there is a store."""
        return self._epochs.history if self._epochs else None

    @property
    def events_per_second(self) -> float | None:
        return self._recorder.events_per_second

    @property
    def warnings(self) -> list[DataWarning]:
        """All that were raised, whether or not they have cleared."""
        return self.loop.trainer.guard.watch.warnings.raised

    @property
    def skipped(self) -> int:
        """This run's events that the guard kept from the learner, or that still wait in the breaker."""
        guard = self.loop.trainer.guard
        return max(0, guard.skipped_events + guard.breaker.status().waiting_events - self._skipped_before)

    @property
    def counts(self) -> HistoryStatus | None:
        """Those of `[features] history`. The uncounted events are this run's."""
        if not (status := self.loop.trainer.history_status()):
            return None
        return msgspec.structs.replace(
            status, uncounted_events=max(0, status.uncounted_events - self._uncounted_before)
        )

    @property
    def checkpoint(self) -> Manifest | None:
        """The one that the run saved."""
        return self._publisher.last

    @property
    def held_checkpoint(self) -> Manifest | None:
        """The one that the run saved, if the guard keeps it from the servers."""
        last = self.checkpoint
        is_held = last and last.held_by not in (None, "catch_up") and self.plan.config.guard.hold_on
        return last if is_held else None

    def pricing(self) -> dict[Output, Pricing]:
        """Of each output, where any field is monitored."""
        slices = self.loop.trainer.slices()
        return {output: (self.card if output == "ctr" else each).pricing() for output, each in slices.items()}

    def keep_chronicle(self, *, tries_fields: bool) -> None:
        """Before the first event, where a report may be asked for."""
        self.chronicle = Chronicle(self.learner, self.loop.trainer.guard, tries_fields=tries_fields)
        self.loop.trainer.on_arrival = partial(self._recorder.off_the_clock, self.chronicle.note)

    def use_store(self, stack: ExitStack, name: str, *, resume: bool, save: bool) -> None:
        """Loads the latest checkpoint, if there is one and `resume` allows it. To save, `stack` holds the lease."""
        config, trainer = self.plan.config, self.loop.trainer
        if save:
            publisher = publisher_for(config, name, trainer, periodic=False, may_resume=resume)
            self._publisher = stack.enter_context(publisher)
            position = self._publisher.position
        else:
            position = restore_trainer(Store(url_of_model(config.store.url, name)), trainer)
        self._skipped_before = self.skipped
        self._uncounted_before = counts.uncounted_events if (counts := self.counts) else 0
        history = History.of(position, self.learner.features.fields)
        self._epochs = Epochs(self.plan.epochs, history)
        if history.lacks_marks:
            log.warning("the checkpoint is from a release that did not remember its files, so none of them is known")

    def run(self, title: str, stopping: threading.Event) -> None:
        """If a file proves to be cut off, the figures cover the rows before the error."""
        try:
            self._run_epochs(title, stopping)
        except CutOff:
            self.loop.trainer.settle()
            self._flush()
            raise
        self.was_stopped = stopping.is_set()
        self._flush()

    def _run_epochs(self, title: str, stopping: threading.Event) -> None:
        count, has_read = self.plan.epochs, False
        counts, epochs = self.loop.trainer.history, self._epochs
        go_back = counts.mark(is_empty=bool(epochs and epochs.is_resumed)) if counts and count > 1 else None
        for epoch, plan in enumerate(self._plan_epochs(stopping)):
            if go_back and (epochs.starts_over(epoch) if epochs else epoch):
                go_back()  # or each row would find its own click in its history
            self._recorder.is_first_epoch = epoch == 0
            self.loop.trainer.guard.is_watching = epoch == 0  # another epoch is a replay
            is_last = epoch == count - 1
            stage = f"{title}, epoch {epoch + 1}" if count > 1 else title
            with closing(plan.open(quiet=plan.has_reported or epoch > 0)) as source, Progress(stage) as progress:
                reading = partial(self._read, source) if epoch == 0 else source.read
                stretch = _Stretch(source, reading, plan, self.loop, progress, epoch, self._epochs)
                try:
                    self.loop.run(stretch, stopping, self._publisher if is_last else NoPublisher())
                    stretch.close()
                    if self.chronicle and epoch == 0:
                        self.chronicle.note_end_of_watch()
                        self.loop.trainer.on_arrival = None
                    has_read |= stretch.events > 0
                    if is_last and plan.holdout_from is not None:
                        self._score_holdout(source, stopping, progress)
                finally:
                    if epoch == 0 or (is_last and plan is self.plan):
                        self._count_rows_left_out(source)
        self.found_nothing_new = not (has_read or stopping.is_set())

    def go_on(self, source: Source, stopping: threading.Event, on_scored: OnScored) -> None:
        """Learns events that are from no file. It may be called again, and the time between counts in no rate."""
        self.loop.trainer.settle()  # a call that failed may have left scores behind
        self._recorder.end_pause()
        self._recorder.on_scored = on_scored
        try:
            self.loop.run(source, stopping, NoPublisher())
        finally:
            self._recorder.on_scored = None
        self._flush()

    def save(self, source: Source, publisher: Publishing) -> None:
        self._publisher = publisher
        self.loop.save(source, publisher)

    def _flush(self) -> None:
        self.card.flush()
        self.conversion_card.flush()
        if self.chronicle:
            self.chronicle.finish()

    def _plan_epochs(self, stopping: threading.Event) -> list[RunPlan]:
        """They differ only in a run that was stopped, where each epoch has other rows to pass over."""
        whole, plans = self.plan, list[RunPlan]()
        if not self._epochs:
            return [whole] * whole.epochs
        for history in map(self._epochs.history_for, range(whole.epochs)):
            is_as_before = plans and plans[-1].history is history
            plans.append(plans[-1] if is_as_before else whole.going_on_from(history, stopping))
        self.plan = plan = plans[0]
        if plan.holdout_from is not None:
            self.card = self._recorder.card = Scorecard(plan.measured_from, plan.config.monitor, has_values=True)
        return plans

    def _count_rows_left_out(self, source: FileSource) -> None:
        """The last epoch may see more than the first, since it reads the holdout too."""
        self.rejected = max(self.rejected, source.rejected)
        self.already_read = max(self.already_read, source.already_read)
        self.from_taught_times = max(self.from_taught_times, source.from_taught_times)
        self.taught_by_topic = max(self.taught_by_topic, source.taught_by_topic)

    def _read(self, source: FileSource, count: int) -> Batch | None:
        batch = source.read(count)
        if batch is not None and self._predictions:
            self._predictions.note(batch, source.last_rejected)
        if self.chronicle:
            self.chronicle.note_rejected(source.last_rejected)
        return batch

    def _score_holdout(self, source: FileSource, stopping: threading.Event, progress: Progress) -> None:
        sampler = Sampler(self.plan.config.sampling)
        while not stopping.is_set() and (batch := self._read(source, _HOLDOUT_BATCH)) is not None:
            if len(batch):
                measured = as_measured(sampler.weigh(batch))
                if self.chronicle:
                    self.chronicle.note(measured)
                self._recorder.note(measured, self.learner.score(batch))
            progress.show(self.events, fraction=source.stats().fraction_read)


class _Recorder:
    """Apart from the trial, since a loop that held its trial would keep a finished model's table in memory."""

    def __init__(self, card: Scorecard | None) -> None:
        self.is_first_epoch, self.events = True, 0
        self.on_scored: OnScored | None = None
        self.card = card
        self._started = time.perf_counter()
        self._first_batch = self._last_batch = (self._started, 0)  # when it was scored, and the events so far

    @property
    def events_per_second(self) -> float | None:
        """From the end of the first batch, which loads the kernels, to the end of the last that is learned."""
        (start, before), (end, events) = self._first_batch, self._last_batch
        if events == before:
            start, before = self._started, 0
        return (events - before) / (end - start) if events else None

    def end_pause(self) -> None:
        self._leave_out(time.perf_counter() - self._last_batch[0])

    def off_the_clock(self, work: Callable[[Batch], None], batch: Batch) -> None:
        start = time.perf_counter()
        work(batch)
        self._leave_out(time.perf_counter() - start)

    def _leave_out(self, pause: float) -> None:
        self._started += pause
        self._first_batch, self._last_batch = ((at + pause, n) for at, n in (self._first_batch, self._last_batch))

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._last_batch = (time.perf_counter(), self._last_batch[1] + len(batch))
        if not self._first_batch[1]:
            self._first_batch = self._last_batch
        if self.is_first_epoch:
            self.note(batch, ctr)

    def note(self, batch: Batch, ctr: np.ndarray) -> None:
        self.events += len(batch)
        if self.card:
            self.card.record(batch, ctr)
        if self.on_scored:
            self.on_scored(batch, ctr)


class _Stretch:
    """The source as the loop sees it: it ends at the holdout, and shows progress as it is read."""

    def __init__(
        self,
        source: FileSource,
        read: Callable[[int], Batch | None],
        plan: RunPlan,
        loop: Loop,
        progress: Progress,
        epoch: int,
        epochs: Epochs | None,  # where there is a store
    ) -> None:
        self._source, self._plan, self._loop, self._progress = source, plan, loop, progress
        self._read, self._epoch, self._epochs = read, epoch, epochs
        self.events, self._has_ended = 0, False

    def read(self, count: int) -> Batch | None:
        end = self._plan.holdout_from
        if self._progress.due():
            self._progress.show(self.events, self._loop.status().quality.recent.logloss, self.stats().fraction_read)
        batch = None if self.events == end else self._read(count if end is None else min(count, end - self.events))
        if batch is None and not self._may_find_nothing():  # before the loop can save a model that has learned nothing
            self._plan.require_events(self.events, self._source.rejected)
        self.events, self._has_ended = self.events + len(batch or ()), batch is None
        return batch

    def news(self) -> News:
        news = self._source.news()
        return News(Counter()) if self._epoch else news

    def position(self) -> State:
        assert self._epochs
        self._epochs.note(self._epoch, self._source, has_ended=self._has_ended)
        return self._epochs.history.position()

    def checkpointed(self, position: State) -> None:
        pass

    def stats(self) -> SourceStats:
        """A later epoch rejects no row that the first has not."""
        stats = self._source.stats()
        return replace(stats, rejected=self._epochs.history.rejected) if self._epoch and self._epochs else stats

    def close(self) -> None:
        """The source stays open for the holdout."""
        if self._epochs:
            self._epochs.note(self._epoch, self._source, has_ended=self._has_ended)
            if not self._has_ended:
                self._epochs.note_stop()

    def _may_find_nothing(self) -> bool:
        """A model that is resumed may, unless all the new rows are rejected: saving would mark those as read."""
        source, history = self._source, self._plan.history
        return bool(history and history.parts and (source.taught_by_topic or not source.rejected))
