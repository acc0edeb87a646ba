"""What happens to a rejected message: it is logged, counted and listed, and copied if dead letters are wanted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from kafka import TopicPartition

from onnstream.model.state import State
from onnstream.stream.kafka.chunks import Place, Rejected
from onnstream.stream.kafka.dead_letters import DeadLetters
from onnstream.stream.kafka.ordering.clock import WITNESSES
from onnstream.stream.kafka.ordering.merge import Run
from onnstream.stream.kafka.rejected.listing import Origin, RejectedList
from onnstream.stream.kafka.rejected.waiting import WaitingRejections
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.topics import Topic
from onnstream.stream.rejections import Rejections
from onnstream.stream.source import Cause

_NOTHING_COUNTED = Place(0)


class Rejects:
    def __init__(self, kafka: KafkaSettings, topics: Sequence[Topic], start: State) -> None:
        """The first topic is that of the events."""
        self.are_waiting = False  # if not, reading makes none due until more are fetched
        self._topics = topics
        self._log = Rejections()
        self._counts = Counter[str](start.values["rejected"])
        self._news: Counter[Cause] = Counter()
        self._listed = RejectedList(start)
        self._letters = None if kafka.dead_letter_topic is None else DeadLetters(kafka, kafka.dead_letter_topic)
        counted = {(topic, number): Place(*place) for topic, number, *place in start.values.get("rejected_until", ())}
        self._waiting: dict[tuple[str, int], WaitingRejections] = {}
        for topic in topics:
            topic.encoder = replace(topic.encoder, keeps_messages=self._letters is not None)
            for number in range(len(topic.queues)):
                self._waiting_in(topic, number).counted_until = counted.get((topic.name, number), _NOTHING_COUNTED)

    @property
    def counts(self) -> dict[str, int]:
        return dict(self._counts)

    @property
    def unsent(self) -> int:
        return len(self._letters or ())

    @property
    def letters_up(self) -> bool | None:
        return None if self._letters is None else not self._letters.fault

    def collect(self) -> None:
        """Takes up what has been fetched, and counts what the position has passed."""
        self.are_waiting = False
        for topic, number, waiting in self._partitions():
            if fetched := waiting.queue.take_rejected():
                self._take_up(waiting, fetched)
            self._count(topic, waiting, 0)
            if self._letters is not None:
                for rejected in waiting.due_letters():
                    self._letters.add(TopicPartition(topic.name, number), rejected)
            self.are_waiting |= waiting.has_any_due

    def count_for(self, run: Run) -> Run:
        """Counts those that belong to the next batch, which starts with this run. It starves until all are fetched.

        They reach as far into each partition as the merge may have to look, which is past the run by the witnesses of
        a time. So they depend on no timing, and a flood that keeps a batch from being cut is counted meanwhile.
        """
        topic, starved = self._topics[0], run.starved
        for number, taken in enumerate(np.bincount(run.owners, minlength=len(topic.queues)).tolist()):
            waiting = self._waiting_in(topic, number)
            self._count(topic, waiting, taken + WITNESSES)
            if len(waiting.queue) <= taken + WITNESSES and not waiting.queue.at_end:
                waiting.queue.starving = starved = True
        return run if starved == run.starved else replace(run, starved=True)

    def take_news(self) -> Counter[Cause]:
        news, self._news = self._news, Counter()
        return news

    def state(self) -> State:
        partitions = list(self._partitions())
        listed = self._listed.state([waiting.settle() for _, _, waiting in partitions])
        counted = [
            [topic.name, number, *waiting.counted_until]
            for topic, number, waiting in partitions
            if waiting.counted_until > waiting.queue.place
        ]
        return State({"rejected": self.counts, "rejected_until": counted} | listed.values, listed.arrays)

    def flush(self) -> None:
        if self._letters is not None:
            self._letters.flush()

    def close(self) -> None:
        if self._letters is not None:
            self._letters.close()

    def _partitions(self) -> Iterator[tuple[Topic, int, WaitingRejections]]:
        for topic in self._topics:
            for number in range(len(topic.queues)):
                yield topic, number, self._waiting_in(topic, number)

    def _waiting_in(self, topic: Topic, number: int) -> WaitingRejections:
        waiting, queue = self._waiting.get((topic.name, number)), topic.queues[number]
        if waiting is None or waiting.queue is not queue:
            if waiting:  # offsets were lost, and what waited is gone or will be read again
                waiting.settle()
            origin = Origin(topic.name, topic.state()["id"], number)
            waiting = WaitingRejections(origin, queue, self._listed, _NOTHING_COUNTED)
            self._waiting[topic.name, number] = waiting
        return waiting

    def _take_up(self, waiting: WaitingRejections, fetched: Sequence[Rejected]) -> None:
        waiting.add(fetched)
        topic, _, partition = waiting.origin
        for rejected in fetched:
            if rejected.place >= waiting.counted_until:
                where = f"{topic}, partition {partition}, offset {rejected.place.offset}"
                self._log.add(rejected.cause.reason, where, rejected.detail)
            if self._letters is not None and rejected.is_first:  # an array with several bad events is copied once
                waiting.hold_letter(rejected)

    def _count(self, topic: Topic, waiting: WaitingRejections, events: int) -> None:
        for cause, count in waiting.count_before(events).items():
            self._counts[cause.reason] += count
            if topic is self._topics[0]:
                self._news[cause] += count
