"""The one learning loop, for Kafka, files and the simulator."""

import threading
import time
from collections import deque
from typing import get_args

import msgspec

from onnstream.model.step.runners import waits
from onnstream.stream.publishing.publisher import Publishing
from onnstream.stream.source import JoinStats, Source
from onnstream.stream.status import JoinTotals, Stage, Status, Totals
from onnstream.stream.trainer import Trainer

_STATUS_SECONDS = 0.5
_RATE_STATUSES = 10  # the rate of events is taken over this many statuses


class Loop:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._stopwatch = _Stopwatch()
        self._status = Status(time.time(), trainer.learner.device_name)
        self._scored_time: float | None = None
        self._progress: deque[tuple[float, float]] = deque(maxlen=_RATE_STATUSES)  # when, and events scored by then

    def run(self, source: Source, stopping: threading.Event, publisher: Publishing) -> None:
        """Until the source ends or `stopping` is set, or the publisher `must_start_again`. Its lease is given back."""
        try:
            self._run(source, stopping, publisher)
        finally:
            publisher.release()

    def save(self, source: Source, publisher: Publishing) -> None:
        """What earlier runs have learned. It reads no event, and tells the guard of no end."""
        self._start(source, publisher)
        self._close(source, publisher, at_end=True)

    def _start(self, source: Source, publisher: Publishing) -> None:
        publisher.start(source, self._take_status(source))
        self._report(source, publisher)

    def _close(self, source: Source, publisher: Publishing, *, at_end: bool) -> None:
        publisher.save_last(at_end=at_end)
        self._report(source, publisher)
        publisher.close(self._status)

    def _run(self, source: Source, stopping: threading.Event, publisher: Publishing) -> None:
        self._start(source, publisher)
        trainer, stage = self.trainer, self._stopwatch.start
        has_ended = False

        while not (has_ended or stopping.is_set()):
            stage("read")
            batch = source.read(trainer.next_batch_size())  # an empty one for each silence
            stage("learn")
            if batch is None:
                trainer.finish(source.news(), publisher.save_before_doubt)
                has_ended = True
            else:
                if not len(batch) and source.stats().lag_messages == 0:  # a stall in a backlog must change nothing
                    trainer.guard.note_quiet()
                trainer.step(batch, source.news(), publisher.save_before_doubt)
                self._scored_time = time.time() if len(batch) else self._scored_time
            stage("validate")
            trainer.settle(trainer.learner.steps_in_flight)
            stage("snapshot")
            publisher.follow_orders()
            publisher.save_if_due()
            self._report_if_due(source, publisher)
            if publisher.must_start_again:
                publisher.save_last(at_end=False)  # so that the next start knows how far this one had read
                return

        self._close(source, publisher, at_end=not stopping.is_set())

    def status(self) -> Status:
        """At most about half a second old. Any thread may ask."""
        return self._status

    def refresh_status(self, source: Source, publisher: Publishing) -> None:
        self._status = publisher.complete(self._take_status(source))

    def _report_if_due(self, source: Source, publisher: Publishing) -> None:
        if time.monotonic() - self._progress[-1][0] >= _STATUS_SECONDS or publisher.status_due():
            self._report(source, publisher)

    def _report(self, source: Source, publisher: Publishing) -> None:
        self.refresh_status(source, publisher)
        publisher.send_if_due(self._status)

    def _take_status(self, source: Source) -> Status:
        stats = source.stats()
        join = msgspec.convert(stats.join or JoinStats(), JoinTotals, from_attributes=True)
        totals = Totals(rejected=dict(stats.rejected), join=join)
        status = Status(time.time(), totals=totals, source=stats, stage_seconds=dict(self._stopwatch.seconds))
        status = self.trainer.guard.complete(self.trainer.complete(status))
        rate = self._rate(status.quality.lifetime.events or status.events)
        return msgspec.structs.replace(status, events_per_second=rate, scored_time=self._scored_time)

    def _rate(self, events: float) -> float:
        self._progress.append((time.monotonic(), events))
        (start, first), (end, last) = self._progress[0], self._progress[-1]
        return (last - first) / (end - start) if end > start else 0.0


class _Stopwatch:
    """Shares the learning thread's time out among its stages. A wait for a step counts as learning, whoever asks."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
        self._running: tuple[Stage, float, float] | None = None

    def start(self, stage: Stage) -> None:
        now, waited = time.perf_counter(), waits.seconds
        if self._running:
            last, started, waited_before = self._running
            self.seconds[last] += now - started - (waited - waited_before)
            self.seconds["learn"] += waited - waited_before
        self._running = stage, now, waited
