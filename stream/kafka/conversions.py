"""Reads the topic of conversions, on a connection of its own, so that no fault in it holds up the events."""

import math
import time

from onnstream.model.batch import Batch
from onnstream.model.errors import Failure
from onnstream.model.state import State, part_of
from onnstream.stream.kafka.feed import Feed
from onnstream.stream.kafka.ordering.merge import next_run
from onnstream.stream.kafka.pacing import Pacing
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import MissingTopic
from onnstream.stream.kafka.topics import Topic

_AT_ONCE = 1024
_SURVEY_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # for a fetch that brings nothing
_WAITING_SHARE = 0.05  # of the learner's time, at most, goes into trying a topic that fails


class ConversionFeed(Pacing):
    def __init__(self, kafka: KafkaSettings, topic: Topic, position: State, stop_at_end: bool) -> None:
        super().__init__(self._messages)
        self._feed, self._topic, self._stop_at_end = Feed(kafka, [topic], stop_at_end), topic, stop_at_end
        self._next_try = 0.0
        if saved := part_of(position, "conversions"):
            self.restore(saved)

    @property
    def fault(self) -> str | None:
        return str(self._feed.trouble) if self._feed.trouble else None

    def look_again(self) -> None:
        """The events' ends have moved. Conversions that were there by then must not seem to be late."""
        self._feed.surveyed_at = -math.inf

    def close(self) -> None:
        self._feed.close()

    def _messages(self, count: int) -> list[Batch]:
        """So many, or all that the topic has. Fewer only where it fails."""
        read: list[Batch] = []
        if (started := time.monotonic()) < self._next_try:
            return read
        try:
            is_sound = started - self._feed.surveyed_at < _SURVEY_SECONDS or self._feed.survey()
            while is_sound and count and (messages := self._next(min(count, _AT_ONCE))):
                read.append(messages)
                count, started = count - len(messages), time.monotonic()
        except Failure as trouble:
            if isinstance(trouble, MissingTopic) and not self._topic.queues:  # a mistake, at a first `--stop-at-end`
                raise
            self._feed.interrupted(trouble)
        if self._feed.trouble:
            self._next_try = time.monotonic() + max(_SURVEY_SECONDS, (time.monotonic() - started) / _WAITING_SHARE)
        return read

    def _next(self, count: int) -> Batch | None:
        queues, deadline = self._topic.queues, time.monotonic() + _PATIENCE_SECONDS
        if not any(len(queue) or not queue.at_end for queue in queues):
            return None
        offsets = [queue.next_offset for queue in queues]
        while (run := next_run(queues, count, pass_blocked=self._stop_at_end)).starved:
            self._feed.fill(count, block=True)
            if self._feed.trouble:
                return None
            if offsets != (offsets := [queue.next_offset for queue in queues]):
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise Failure(f'The topic "{self._topic.name}" has messages, and none can be read')
        return run.take() if len(run) else None
