"""The one learning loop, for Kafka, files and the simulator."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import get_args

import msgspec

from onnstream.model.batch import Batch
from onnstream.model.validation.metrics import Sums
from onnstream.stream.publishing.publisher import Publishing
from onnstream.stream.source import JoinStats, Source
from onnstream.stream.status import ConversionTotals, JoinTotals, RankStatus, Stage, Status, TableStatus, Totals
from onnstream.stream.trainer import Trainer

_STATUS_SECONDS = 0.5
_RATE_STATUSES = 10  # the rate of events is taken over this many statuses


class Loop:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._stopwatch = _Stopwatch()
        self._status = Status(time.time(), trainer.learner.device_name)
        self._progress: deque[tuple[float, float]] = deque(maxlen=_RATE_STATUSES)  # when, and events scored by then

    def run(self, source: Source, stopping: threading.Event, publisher: Publishing) -> None:
        """Until the source ends or `stopping` is set, or the publisher `must_start_again`. Its lease is given back."""
        try:
            self._run(source, stopping, publisher)
        finally:
            publisher.release()

    def _run(self, source: Source, stopping: threading.Event, publisher: Publishing) -> None:
        publisher.start(source, self._take_status(source))
        self._report(source, publisher)
        trainer, guard, stage = self.trainer, self.trainer.guard, self._stopwatch.start

        for batch in self._batches(source, stopping):
            stage("learn")
            scores = trainer.score(batch)  # fused with the update wherever the guard has no doubt
            news = source.news()
            admitted = guard.admit(batch, scores, news.rejected, news.join)
            publisher.save_before_doubt()
            trainer.learn(admitted)
            trainer.follow_conversions(batch, news.conversions)
            stage("validate")
            trainer.validate(batch, scores)
            stage("snapshot")
            publisher.follow_orders()
            publisher.save_if_due()
            self._report_if_due(source, publisher)
            if publisher.must_start_again:
                publisher.save_last(at_end=False)  # so that the next start knows how far this one had read
                return

        publisher.save_last(at_end=not stopping.is_set())
        self._report(source, publisher)
        publisher.close(self._status)

    def status(self) -> Status:
        """At most about half a second old. Any thread may ask."""
        return self._status

    def refresh_status(self, source: Source, publisher: Publishing) -> None:
        self._status = publisher.complete(self._take_status(source))

    def _batches(self, source: Source, stopping: threading.Event) -> Iterator[Batch]:
        """With an empty one for each silence and for the end, at which the guard may let waiting events go."""
        trainer = self.trainer
        while not stopping.is_set():
            self._stopwatch.start("read")
            batch = source.read(trainer.next_batch_size())
            if batch is None:
                trainer.guard.note_end()
                yield Batch.none()
                return
            if not len(batch) and source.stats().lag_messages == 0:  # a stall in a backlog must change nothing
                trainer.guard.note_quiet()
            yield trainer.sampler.weigh(batch)

    def _report_if_due(self, source: Source, publisher: Publishing) -> None:
        if time.monotonic() - self._progress[-1][0] >= _STATUS_SECONDS or publisher.status_due():
            self._report(source, publisher)

    def _report(self, source: Source, publisher: Publishing) -> None:
        self.refresh_status(source, publisher)
        publisher.send_if_due(self._status)

    def _take_status(self, source: Source) -> Status:
        trainer, learner = self.trainer, self.trainer.learner
        trainer.settle()
        quality, stats, breaker = trainer.validation.quality(), source.stats(), trainer.guard.breaker.status()
        table = TableStatus(*learner.table_stats())
        totals = Totals(
            scored=msgspec.convert(msgspec.structs.asdict(quality.lifetime), Sums),
            logged=msgspec.convert(msgspec.structs.asdict(quality.logged_lifetime), Sums),
            learned_events=trainer.events,
            skipped_events=trainer.guard.skipped_events,
            breaker_trips=trainer.guard.breaker.trips,
            rejected=dict(stats.rejected),
            missing_values=trainer.guard.watch.missing_values(),
            warnings=dict(trainer.guard.watch.warnings.counts),
            admitted_ids=table.admitted,
            evicted_ids=table.evicted,
            join=msgspec.convert(stats.join or JoinStats(), JoinTotals, from_attributes=True),
            conversions=trainer.conversions.totals() if trainer.conversions else ConversionTotals(),
        )
        return Status(
            time=time.time(),
            device=learner.device_name,
            events=trainer.events,
            events_per_second=self._rate(quality.lifetime.events or trainer.events),
            totals=totals,
            fields=learner.features.fields,
            quality=quality,
            source=stats,
            stage_seconds=dict(self._stopwatch.seconds),
            skipped_steps=learner.skipped_steps,
            table=table,
            breaker=breaker,
            warnings=trainer.guard.warnings(),
            suspicions=trainer.guard.suspicions(),
            waiting_checks=trainer.guard.waiting_checks(),
            holds=("breaker",) if breaker.open else (),
            conversions=trainer.conversions.status() if trainer.conversions else None,
            ranks=tuple(RankStatus(*stats) for stats in learner.rank_stats()),
        )

    def _rate(self, events: float) -> float:
        self._progress.append((time.monotonic(), events))
        (start, first), (end, last) = self._progress[0], self._progress[-1]
        return (last - first) / (end - start) if end > start else 0.0


class _Stopwatch:
    """Shares the learning thread's time out among its stages."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
        self._running: tuple[Stage, float] | None = None

    def start(self, stage: Stage) -> None:
        now = time.perf_counter()
        if self._running:
            self.seconds[self._running[0]] += now - self._running[1]
        self._running = stage, now
