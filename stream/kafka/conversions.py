"""Reads the topic of conversions, on a connection of its own, so that no fault in it holds up the events.

A feed may deliver in any order. So a backlog is read far ahead of the events, by count alone, and each conversion is
handed on when they reach its own time.
"""

import math
import time

import numpy as np

from model.batch import Batch
from model.errors import Failure
from model.state import State, gather, scatter
from stream.clock import WITNESSES, EventClock, believed
from stream.ids import id_keys, keys_as_written
from stream.kafka.feed import Feed
from stream.kafka.ordering.merge import next_run
from stream.kafka.settings import KafkaSettings
from stream.kafka.survey import MissingTopic
from stream.kafka.topics import Topic
from stream.source import ConversionNews, Conversions

_AT_ONCE, _MOST_FOR_A_BATCH = 1024, 1 << 16
_MOST_AHEAD = 1 << 19
_FARTHEST_SECONDS = 400 * 86400.0  # one that is dated further ahead takes up no room while it waits for its time
_SURVEY_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # for a fetch that brings nothing
_WAITING_SHARE = 0.05  # of the learner's time, at most, goes into trying a topic that fails


class ConversionFeed:
    def __init__(self, kafka: KafkaSettings, topic: Topic, saved: State, stop_at_end: bool) -> None:
        self._feed, self._topic, self._stop_at_end = Feed(kafka, [topic], stop_at_end), topic, stop_at_end
        self._clock = EventClock()
        self._reached = self._events_time = -math.inf  # by the feed, and by the events
        self._ahead = Conversions.none()  # in the order of their times
        self._due: list[Conversions] = []
        self._is_all = False
        self._next_try = 0.0
        self._restore(saved)

    @property
    def fault(self) -> str | None:
        return str(self._feed.trouble) if self._feed.trouble else None

    @property
    def has_news(self) -> bool:
        return bool(self._due)

    def follow(self, events: Batch) -> None:
        """Makes those due that are dated up to these events. With no events, since they have paused, all are."""
        if len(events):
            self._events_time = believed(np.sort(events.times))
        room = min(_MOST_FOR_A_BATCH, _MOST_AHEAD - len(self._ahead.keys))
        # Merging has a cost for all that wait, so a long backlog is read in large steps.
        if 8 * room >= _MOST_FOR_A_BATCH and (read := self._read(room)):
            ahead = Conversions.concat([self._ahead, *read])
            self._ahead = ahead.pick(np.argsort(ahead.times, kind="stable"))
        self._is_all = not len(events)
        until = math.inf if self._is_all else self._events_time
        first, last = np.searchsorted(self._ahead.times, [until, until + _FARTHEST_SECONDS], "right").tolist()
        self._due += [part for part in map(self._ahead.pick, (slice(first), slice(last, None))) if len(part.keys)]
        self._ahead = self._ahead.pick(slice(first, last))

    def news(self) -> ConversionNews:
        due, self._due = Conversions.concat(self._due), []
        is_all, self._is_all = self._is_all, False
        known_until = math.inf if is_all else self._events_time
        return ConversionNews(due, self._reached if self._reached > -math.inf else None, known_until)

    def state(self) -> State:
        waiting = Conversions.concat([*self._due, self._ahead]) if self._due else self._ahead
        own = State({"reached": self._reached, "events_time": self._events_time}, waiting._asdict())
        return gather({"own": own, "clock": self._clock.state()})

    def close(self) -> None:
        self._feed.close()

    def _restore(self, position: State) -> None:
        if "conversions" in position.values:
            arrays = {name: array for name, array in position.arrays.items() if name.startswith("conversions/")}
            saved = scatter(scatter(State({"conversions": position.values["conversions"]}, arrays))["conversions"])
            self._reached, self._events_time = saved["own"].values["reached"], saved["own"].values["events_time"]
            waiting = Conversions(**saved["own"].arrays)
            self._clock.restore(saved["clock"])
        elif (keys := position.arrays.get("conversion_keys")) is not None:  # format 2
            waiting = Conversions(keys, keys, *[position.arrays["conversion_times"]] * 2)
        else:
            return
        self._ahead = waiting.pick(np.argsort(waiting.times, kind="stable"))

    def _read(self, count: int) -> list[Conversions]:
        """So many, or all that the topic has. Fewer only where it fails."""
        read: list[Conversions] = []
        if (started := time.monotonic()) < self._next_try:
            return read
        try:
            is_sound = time.monotonic() - self._feed.surveyed_at < _SURVEY_SECONDS or self._feed.survey()
            while is_sound and count and (run := self._next(min(count, _AT_ONCE))):
                read.append(run)
                count, started = count - len(run.keys), time.monotonic()
        except Failure as trouble:
            if isinstance(trouble, MissingTopic) and not self._topic.queues:  # a mistake, at a first `--stop-at-end`
                raise
            self._feed.interrupted(trouble)
        if self._feed.trouble:
            self._next_try = time.monotonic() + max(_SURVEY_SECONDS, (time.monotonic() - started) / _WAITING_SHARE)
        return read

    def _next(self, count: int) -> Conversions | None:
        queues, deadline = self._topic.queues, time.monotonic() + _PATIENCE_SECONDS
        if not any(len(queue) or not queue.at_end for queue in queues):
            return None
        offsets = [queue.next_offset for queue in queues]
        while (run := next_run(queues, count, pass_blocked=self._stop_at_end)).starved:
            self._feed.fill(count, block=True)
            if offsets != (offsets := [queue.next_offset for queue in queues]):
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif not self._feed.trouble and time.monotonic() > deadline:
                raise Failure(f'The topic "{self._topic.name}" has messages, and none can be read')
            if self._feed.trouble:
                return None
        return self._dated(run.take()) if len(run) else None

    def _dated(self, messages: Batch) -> Conversions:
        """Each was delivered no sooner than the latest time before it in the feed."""
        assert messages.join_ids is not None
        delivered = np.empty(len(messages))
        for start in range(0, len(messages), WITNESSES // 2):
            piece = slice(start, start + WITNESSES // 2)
            self._clock.add(times := messages.times[piece])
            highest = self._clock.highest
            assert highest is not None
            before = min(self._reached, highest)
            delivered[piece] = np.maximum.accumulate(np.where(times <= highest, times, -np.inf).clip(before))
            self._reached = highest
        ids = messages.join_ids
        return Conversions(id_keys(ids), keys_as_written(ids), messages.times, delivered)
