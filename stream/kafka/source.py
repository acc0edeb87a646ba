"""The learning loop's source of events from Kafka."""

import logging
import threading
import time

from kafka import TopicPartition

from onnstream.model.batch import Batch
from onnstream.model.errors import Failure
from onnstream.model.state import State, part_of, with_parts
from onnstream.stream.kafka.commits import Committer
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.conversions import ConversionFeed
from onnstream.stream.kafka.feed import Feed
from onnstream.stream.kafka.join.join import Join
from onnstream.stream.kafka.ordering.ahead import MergedAhead
from onnstream.stream.kafka.ordering.merge import Run, next_run
from onnstream.stream.kafka.rejects import Rejects
from onnstream.stream.kafka.settings import JoinSettings, KafkaSettings
from onnstream.stream.kafka.topics import Topic
from onnstream.stream.source import News, SourceStats

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 1.0
_QUIET_POLL_SECONDS = 0.1
_GATHER_SECONDS = 0.4  # how long a quiet topic has to fill a batch
_STALL_SECONDS = 1.0  # after this a read gives nothing, so that the loop can report and stop
_MOST_UNSENT_LETTERS = 1000
_MOST_UNSETTLED = 1024  # events handed on before the queues are topped up


class KafkaSource:
    def __init__(
        self,
        kafka: KafkaSettings,
        join: JoinSettings | None,
        conversions: ConversionFeed | None,
        topics: list[Topic],  # events, or impressions and clicks; and then any conversions
        empty: Batch,
        start: State,
        stop_at_end: bool,
        stopping: threading.Event,
    ) -> None:
        self._kafka, self._topics, self._empty = kafka, topics, empty
        self._stop_at_end, self._stopping = stop_at_end, stopping
        self._saved_topics = start.values["topics"]  # kept for topics no longer read too, in case they are again
        self._join = Join(join, part_of(start, "join"), stop_at_end=stop_at_end) if join else None
        self._conversions = conversions
        self._feed = Feed(kafka, topics[:-1] if conversions else topics, stop_at_end)
        self._rejects = Rejects(kafka, topics, start)
        self._ahead = MergedAhead(pass_blocked=stop_at_end)  # not with a join
        self._committer = Committer(kafka)
        self._first_lag: int | None = None
        self._last_time: float | None = None

    def read(self, count: int) -> Batch | None:
        started = time.monotonic()
        while not self._stopping.is_set():
            if time.monotonic() - self._feed.surveyed_at >= _SURVEY_SECONDS and not self._survey():
                self._stopping.wait(_STALL_SECONDS)
                if self._conversions and self._feed.broker_up:  # a topic is missing, and theirs may not be
                    self._conversions.follow(self._empty)
                break
            if not self._join and self._ahead.reaches(self._topics[0].queues, count):
                return self._take_merged(count)
            run, waited = self._next_run(count), time.monotonic() - started
            if run.starved:
                self._feed.fill(count, block=True)
                self._pass_rejected()
                if waited >= _STALL_SECONDS:
                    break
            elif len(run) == count or self._stop_at_end or waited >= _GATHER_SECONDS:
                return self._take(run, count)
            elif self._stopping.wait(_QUIET_POLL_SECONDS) or not self._survey():
                break
        return self._empty

    def news(self) -> News:
        conversions = self._conversions.news() if self._conversions else None
        return News(self._rejects.take_news(), conversions, self._join.news() if self._join else None)

    def position(self) -> State:
        self._ahead.settle()
        while self._rejects.unsent and not self._send_letters():
            if self._stopping.wait(_STALL_SECONDS):
                raise Failure(
                    "Stopped with no new checkpoint, because dead letters could not be written to Kafka. "
                    "The next start goes on from the checkpoint before"
                )
        topics = self._saved_topics | {topic.name: topic.state() for topic in self._topics if topic.queues}
        rejected = self._rejects.state()
        own = State({"kind": "kafka", "topics": topics} | rejected.values, rejected.arrays)
        feeds = {"join": self._join, "conversions": self._conversions}
        return with_parts(own, {name: feed.state() for name, feed in feeds.items() if feed})

    def checkpointed(self, position: State) -> None:
        offsets = {
            TopicPartition(name, number): offset
            for name, saved in position.values["topics"].items()
            if any(name == topic.name for topic in self._topics)
            for number, (offset, *_) in enumerate(saved["partitions"])
        }
        self._committer.commit(offsets)

    def stats(self) -> SourceStats:
        self._ahead.settle()
        lag = self._lag_messages() if self._feed.queues else None
        fraction = 1 - lag / self._first_lag if self._stop_at_end and lag is not None and self._first_lag else None
        return SourceStats(
            rejected=self._rejects.counts,
            fraction_read=fraction,
            lag_messages=lag,
            lag_seconds=self._lag_seconds(),
            broker_up=self._feed.broker_up,
            blocked_partitions=self._feed.blocked.count,
            blocked_seconds=self._feed.blocked.seconds,
            registry_up=self._feed.registry_up if self._kafka.schema_registry else None,
            dead_letters_up=self._rejects.letters_up,
            join=self._join.stats() if self._join else None,
            conversions_fault=self._conversions.fault if self._conversions else None,
        )

    def close(self) -> None:
        self._committer.close(wait=bool(self._feed.broker_up))
        self._feed.close()
        if self._conversions:
            self._conversions.close()
        self._rejects.close()

    def _next_run(self, count: int) -> Run:
        # What a transaction hides can be left for the next start like any later event, unless clicks would expire.
        run = next_run(self._topics[0].queues, count, pass_blocked=self._stop_at_end and not self._join)
        run = self._rejects.count_for(run)
        return self._join.closed(run, self._topics[1].queues) if self._join else run

    def _take(self, run: Run, count: int) -> Batch | None:
        events = taken = self._empty
        if len(run):
            taken = run.take()
            events = self._join.label(run, taken) if self._join else taken
            self._last_time = float(run.times[-1])
        if self._conversions:
            self._conversions.follow(taken)
        self._feed.fill(count, block=False)
        self._pass_rejected()
        ended = self._stop_at_end and not len(run) and not (self._conversions and self._conversions.has_news)
        if ended and self._join:
            self._join.finish()
        return None if ended else events

    def _take_merged(self, count: int) -> Batch:
        if self._rejects.are_waiting:
            self._rejects.count_for(self._ahead.peek(count))
        events, self._last_time = self._ahead.take(count), self._ahead.last_time
        if self._conversions:
            self._conversions.follow(events)
        if self._rejects.are_waiting or self._ahead.unsettled >= _MOST_UNSETTLED:
            self._ahead.settle()
            self._feed.fill(count, block=False)
            self._pass_rejected()
        return events

    def _survey(self) -> bool:
        self._ahead.clear()
        if not (self._feed.survey() and self._send_letters()):
            return False
        if self._conversions:
            self._conversions.look_again()
        if self._first_lag is None:
            self._first_lag = self._lag_messages()
        return True

    def _pass_rejected(self) -> None:
        self._rejects.collect()
        if self._rejects.unsent >= _MOST_UNSENT_LETTERS:
            self._send_letters()

    def _send_letters(self) -> bool:
        try:
            self._rejects.flush()
        except BrokerDown as trouble:
            self._feed.interrupted(trouble)
            return False
        return True

    def _lag_messages(self) -> int:
        """With those behind a transaction, unless the learner won't wait for them. At 0 the topic is quiet."""
        queues = self._topics[0].queues
        return sum(max(0, (queue.end if self._stop_at_end else queue.written) - queue.place.offset) for queue in queues)

    def _lag_seconds(self) -> float | None:
        """How long ago the last event handed on could first have been learned; 0 with nothing left to read."""
        if self._feed.queues and not self._lag_messages():
            return 0.0
        if self._last_time is None:
            return None
        return max(0.0, time.time() - self._last_time - (self._join.settings.window_seconds if self._join else 0))
