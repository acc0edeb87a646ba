"""One model's run over the files."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TextIO

import numpy as np

from model.batch import Batch
from model.errors import ConfigError
from model.ranks.team import Team
from model.state import State
from service.progress import Progress
from service.training.assembly import trainer_for
from service.training.plan import RunPlan
from service.training.predictions import PredictionsFile
from service.training.scorecard import Scorecard
from stream.files.source import FileSource
from stream.loop import Loop
from stream.publishing.publisher import NoPublisher, Publisher, Publishing
from stream.publishing.resuming import restore_trainer
from stream.sampling import Sampler
from stream.source import Cause, ConversionNews, SourceStats
from stream.status import DataWarning
from stream.store.store import Store

_HOLDOUT_BATCH = 2048


class Trial:
    """Each event reaches the scorecard once, with its first score: later epochs have seen its label."""

    def __init__(
        self, plan: RunPlan, *, breaker: bool, predictions: TextIO | None = None, team: Team | None = None
    ) -> None:
        config, recent_events = plan.config, plan.config.monitor.recent_events
        guard = config.guard.model_copy(update={"breaker": breaker and config.guard.breaker})
        self.plan, self.has_clicks = plan, config.features.label is not None
        if not self.has_clicks and (plan.holdout_from is not None or plan.epochs > 1):
            raise ConfigError("conversions are learned by replaying time once, so --holdout and --epochs need a label")
        self.card = Scorecard(plan.measured_from, recent_events)  # of `cvr`, where that is the only score
        self.conversion_card = Scorecard(0, recent_events) if self.has_clicks else self.card
        self._recorder = _Recorder(self.card if self.has_clicks else None)
        self.loop = Loop(trainer_for(config.model_copy(update={"guard": guard}), self._recorder.record, team))
        self.learner, self.conversions = self.loop.trainer.learner, self.loop.trainer.conversions
        self._predictions = self._recorder.predictions = (
            PredictionsFile(predictions, self.learner) if predictions else None
        )
        if self.conversions:
            self.conversions.on_matured = self.conversion_card.record_outcomes
        self.rejected = self._skipped_before = 0
        self._publisher: Publishing = NoPublisher()

    @property
    def events(self) -> int:
        return self._recorder.events

    @property
    def latest_time(self) -> float | None:
        return self._recorder.latest_time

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

    def use_store(self, stack: ExitStack, *, resume: bool, save: bool) -> None:
        """Loads the latest checkpoint, if there is one and `resume` allows it. To save, `stack` holds the lease."""
        settings, trainer = self.plan.config.store, self.loop.trainer
        if save:
            self._publisher = stack.enter_context(Publisher(settings, trainer, periodic=False, may_resume=resume))
            self.plan.config.enrol()
        else:
            restore_trainer(Store(settings.url), trainer)
        self._skipped_before = self.skipped

    def run(self, title: str, stopping: threading.Event) -> None:
        plan = self.plan
        for epoch in range(plan.epochs):
            self._recorder.is_first_epoch = epoch == 0
            self.loop.trainer.guard.is_watching = epoch == 0  # another epoch is a replay
            is_last = epoch == plan.epochs - 1
            stage = f"{title}, epoch {epoch + 1}" if plan.epochs > 1 else title
            with closing(plan.open(quiet=plan.is_counted)) as source, Progress(stage) as progress:
                reading = partial(self._read, source) if epoch == 0 else source.read
                stretch = _Stretch(source, reading, plan, self.loop, progress, self._publisher.position)
                self.loop.run(stretch, stopping, self._publisher if is_last else NoPublisher())
                if is_last and plan.holdout_from is not None:
                    self._score_holdout(source, stopping, progress)
                self.rejected = max(self.rejected, source.rejected)
        self.card.flush()
        self.conversion_card.flush()

    def _read(self, source: FileSource, count: int) -> Batch | None:
        batch = source.read(count)
        if batch and self._predictions and self.conversions:
            self._predictions.note_conversions(batch, source.conversion_news())
        return batch

    def _score_holdout(self, source: FileSource, stopping: threading.Event, progress: Progress) -> None:
        sampler = Sampler(self.plan.config.sampling)
        while not stopping.is_set() and (batch := self._read(source, _HOLDOUT_BATCH)) is not None:
            if len(batch):
                self._recorder.note(sampler.weigh(batch), self.learner.score(batch))
            progress.show(self.events, fraction=source.stats().fraction_read)


class _Recorder:
    """Apart from the trial, since a loop that held its trial would keep a finished model's table in memory."""

    def __init__(self, card: Scorecard | None) -> None:
        self.is_first_epoch, self.events = True, 0
        self.latest_time: float | None = None
        self.predictions: PredictionsFile | None = None
        self._card = card
        self._started = time.perf_counter()
        self._first_batch = self._last_batch = (self._started, 0)  # when it was scored, and the events so far

    @property
    def events_per_second(self) -> float | None:
        """From the end of the first batch, which loads the kernels, to the end of the last that is learned."""
        (start, before), (end, events) = self._first_batch, self._last_batch
        if events == before:
            start, before = self._started, 0
        return (events - before) / (end - start) if events else None

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._last_batch = (time.perf_counter(), self._last_batch[1] + len(batch))
        if not self._first_batch[1]:
            self._first_batch = self._last_batch
        if self.is_first_epoch:
            self.note(batch, ctr)

    def note(self, batch: Batch, ctr: np.ndarray) -> None:
        self.events += len(batch)
        if (latest := float(np.fmax.reduce(batch.times))) >= (self.latest_time or 0):
            self.latest_time = latest
        if self._card:
            self._card.record(batch, ctr)
        if self.predictions:
            self.predictions.write(batch, ctr)


class _Stretch:
    """The source as the loop sees it: it ends at the holdout, and shows progress as it is read."""

    def __init__(
        self,
        source: FileSource,
        read: Callable[[int], Batch | None],
        plan: RunPlan,
        loop: Loop,
        progress: Progress,
        resumed_at: State | None,
    ) -> None:
        self._source, self._plan, self._loop, self._progress = source, plan, loop, progress
        self._read, self._resumed_at = read, resumed_at
        self._events = 0

    def read(self, count: int) -> Batch | None:
        end = self._plan.holdout_from
        if self._events == end:
            return None
        if self._progress.due():
            self._progress.show(self._events, self._loop.status().quality.recent.logloss, self.stats().fraction_read)
        batch = self._read(count if end is None else min(count, end - self._events))
        if batch is None:  # before the loop can save a model that has learned nothing
            self._plan.require_events(self._events, self._source.rejected)
        self._events += len(batch or ())
        return batch

    def conversion_news(self) -> ConversionNews:
        return self._source.conversion_news()

    def rejected_news(self) -> Counter[Cause]:
        return self._source.rejected_news()

    def position(self) -> State:
        """A checkpoint's place on the topic is kept, or the learner would read the topic all over again."""
        return self._resumed_at or self._source.position()

    def checkpointed(self, position: State) -> None:
        pass

    def stats(self) -> SourceStats:
        return self._source.stats()

    def close(self) -> None:
        pass
