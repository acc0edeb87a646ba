"""The one learning loop, for Kafka, files and the simulator."""

import threading
import time
from collections import deque

import msgspec

from model.learner import Learner
from model.settings import FeatureSettings
from model.validation_metrics import Sums
from stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from stream.source import JoinStats, Source
from stream.status import JoinTotals, Status, TableStatus, Totals
from stream.store.publisher import Publisher
from stream.trainer import OnScored, Trainer

_STATUS_SECONDS = 0.5
_RATE_STATUSES = 10  # the rate of events is taken over this many statuses


class Loop:
    def __init__(
        self,
        learner: Learner,
        features: FeatureSettings,
        sampling: SamplingSettings,
        guard: GuardSettings,
        monitor: MonitorSettings,
        on_scored: OnScored | None = None,
    ) -> None:
        """`on_scored` gets each batch in order, with the scores from before it was learned."""
        self.trainer = Trainer(learner, features, sampling, guard, monitor, on_scored)
        self._status = Status(time.time(), learner.device_name)
        self._progress: deque[tuple[float, float]] = deque(maxlen=_RATE_STATUSES)  # when, and events scored by then

    def run(self, source: Source, stopping: threading.Event, publisher: Publisher | None = None) -> None:
        """Until the source ends or `stopping` is set. A publisher then writes a checkpoint."""
        trainer, stopwatch = self.trainer, self.trainer.stopwatch
        if publisher:
            publisher.start(source, self._take_status(source))
        self._report(source, publisher)
        stopwatch.restart()

        while not stopping.is_set() and (batch := source.read(trainer.next_batch_size())) is not None:
            stopwatch.lap("read")
            if len(batch):
                trainer.step(batch)
            elif source.stats().lag_messages == 0:  # and not a stall in a backlog, which must change nothing
                trainer.note_quiet()
            if publisher:
                publisher.save_if_due(source)
            if time.monotonic() - self._progress[-1][0] >= _STATUS_SECONDS or (publisher and publisher.status_due()):
                self._report(source, publisher)
            stopwatch.lap("snapshot")

        at_end = not stopping.is_set()
        if at_end:
            trainer.finish()
        if publisher:
            publisher.save_last(source, at_end)
        self._report(source, publisher)
        if publisher:
            publisher.close(self._status)

    def status(self) -> Status:
        """At most about half a second old. Any thread may ask."""
        return self._status

    def refresh_status(self, source: Source, publisher: Publisher | None) -> None:
        status = self._take_status(source)
        self._status = publisher.complete(status) if publisher else status

    def _report(self, source: Source, publisher: Publisher | None) -> None:
        self.refresh_status(source, publisher)
        if publisher:
            publisher.send_if_due(self._status)

    def _take_status(self, source: Source) -> Status:
        trainer, learner = self.trainer, self.trainer.learner
        trainer.settle()
        quality, stats, breaker = trainer.validation.quality(), source.stats(), trainer.breaker.status()
        table = TableStatus(*learner.table_stats())
        totals = Totals(
            scored=msgspec.convert(msgspec.structs.asdict(quality.lifetime), Sums),
            logged=msgspec.convert(msgspec.structs.asdict(quality.logged_lifetime), Sums),
            learned_events=trainer.events,
            skipped_events=trainer.skipped_events,
            breaker_trips=trainer.breaker.trips,
            rejected=dict(stats.rejected),
            admitted_ids=table.admitted,
            evicted_ids=table.evicted,
            join=msgspec.convert(stats.join or JoinStats(), JoinTotals, from_attributes=True),
        )
        return Status(
            time=time.time(),
            device=learner.device_name,
            events=trainer.events,
            events_per_second=self._rate(quality.lifetime.events),
            totals=totals,
            quality=quality,
            source=stats,
            stage_seconds=dict(trainer.stopwatch.seconds),
            skipped_steps=learner.skipped_steps,
            table=table,
            breaker=breaker,
            holds=("breaker",) if breaker.open else (),
        )

    def _rate(self, events: float) -> float:
        self._progress.append((time.monotonic(), events))
        (start, first), (end, last) = self._progress[0], self._progress[-1]
        return (last - first) / (end - start) if end > start else 0.0
