"""Commits the checkpoints' offsets for lag tools, from a thread of its own, so that learning never waits for that."""

import logging
import threading
from collections.abc import Mapping
from contextlib import closing

from kafka import TopicPartition

from onnstream.model.errors import Failure
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_PAUSES_SECONDS = (0.1, 0.2, 0.5, 0.5, 1, 1, 2, 5, 10)  # before each further try; the last one repeats
_LAST_COMMIT_SECONDS = 10


class Committer:
    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka
        self._changed = threading.Condition()
        self._waiting: Mapping[TopicPartition, int] = {}
        self._closed = self._warned = False
        self._thread = threading.Thread(target=self._run, name="kafka-commits", daemon=True)

    def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Returns at once. These replace any that have yet to be committed."""
        with self._changed:
            self._waiting = offsets
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()

    def close(self, *, wait: bool) -> None:
        with self._changed:
            finished = self._changed.wait_for(lambda: not self._waiting, _LAST_COMMIT_SECONDS if wait else 0)
            self._closed = True
            self._changed.notify_all()
        if finished and self._thread.is_alive():
            self._thread.join()
        elif wait and not finished:
            self._warn("its coordinator does not answer")

    def _run(self) -> None:
        failures = 0
        with closing(Cluster(self._kafka)) as cluster:
            while offsets := self._next():
                try:
                    cluster.commit(offsets)
                except BrokerDown as trouble:
                    failures += 1
                    if failures >= len(_PAUSES_SECONDS):
                        self._warn(trouble)
                    self._pause(offsets, _PAUSES_SECONDS[min(failures, len(_PAUSES_SECONDS)) - 1])
                    continue
                except Failure as refusal:  # the next checkpoint tries again
                    self._warn(refusal)
                else:
                    failures, self._warned = 0, False
                self._finish(offsets)

    def _next(self) -> Mapping[TopicPartition, int]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return {} if self._closed else self._waiting

    def _pause(self, offsets: Mapping[TopicPartition, int], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting is not offsets or self._closed, seconds)

    def _finish(self, offsets: Mapping[TopicPartition, int]) -> None:
        with self._changed:
            if self._waiting is offsets:
                self._waiting = {}
                self._changed.notify_all()

    def _warn(self, why: object) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                'Kafka took no offsets for the group "%s", which only lag tools miss: %s', self._kafka.group_id, why
            )
