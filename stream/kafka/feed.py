"""Keeps the partitions' queues filled, through outages.

Topics are read as finite logs, up to end offsets that were all taken at one moment. So a partition counts as idle
only where it truly had nothing more at that moment, and never because its broker is slow or down, or because
an open transaction hides its messages.
"""

import logging
import math
import time
from collections.abc import Sequence

from kafka import TopicPartition

from onnstream.model.errors import Failure
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import BrokerDown, broker_down
from onnstream.stream.kafka.fetching import Delivery, Fetchers, Want, open_fetchers
from onnstream.stream.kafka.missing_schemas import MissingSchemas
from onnstream.stream.kafka.ordering.queues import PartitionQueue
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import MissingTopic, Survey
from onnstream.stream.kafka.topics import Topic
from onnstream.stream.kafka.transactions import BlockedPartitions, report_unread

log = logging.getLogger(__name__)

_LEAST_EVENTS_AHEAD = 2048  # in each partition
_BATCHES_AHEAD = 4
_SECONDS_BETWEEN_WARNINGS = 30
_STALL_SECONDS = 60
_REGISTRY_PAUSE_SECONDS = 0.25  # between tries


class Feed:
    def __init__(self, kafka: KafkaSettings, topics: Sequence[Topic], stop_at_end: bool) -> None:
        self.queues: dict[TopicPartition, PartitionQueue] = {}  # empty until the first survey
        self.surveyed_at = -math.inf
        self.broker_up: bool | None = None
        self.trouble: Failure | None = None  # until a survey succeeds
        self.blocked = BlockedPartitions()
        self._cluster = Cluster(kafka)
        self._survey = Survey(self._cluster)
        self._kafka, self._stop_at_end = kafka, stop_at_end
        self._topics = {topic.name: topic for topic in topics}
        self._fetchers: Fetchers | None = None
        self._waited = 0.0  # seconds spent on fetches since one last brought anything
        self._warned_at: float | None = None
        self._lacking_schemas: set[TopicPartition] = set()
        self._missing_schemas = MissingSchemas()  # outlives the fetchers, which every interruption closes
        self._registry_warned_at = -math.inf

    @property
    def registry_up(self) -> bool:
        return not self._lacking_schemas

    def survey(self) -> bool:
        """Looks at the topics' partitions and ends, and says whether it could."""
        try:
            extents = self._survey.extents(list(self._topics))
            for name, topic in self._topics.items():
                topic.update(extents[name], self._survey, extend=not (self._stop_at_end and self.queues))
        except (BrokerDown, MissingTopic) as trouble:
            if self._stop_at_end and not self.queues and isinstance(trouble, MissingTopic):
                raise
            self.interrupted(trouble)
            return False
        queues = {partition: queue for t in self._topics.values() for partition, queue in t.partitions().items()}
        if not self._stop_at_end:
            self.blocked.update(queues)
        elif not self.queues:
            report_unread(queues)
        if queues != self.queues:
            self._close_fetchers()
            self.queues = queues
            self._lacking_schemas.clear()
        if self._warned_at is not None:
            log.info("Reading from Kafka at %s now", self._kafka.bootstrap_servers)
        self.surveyed_at, self.broker_up, self._warned_at, self.trouble = time.monotonic(), True, None, None
        return True

    def fill(self, batch_size: int, *, block: bool) -> None:
        if self._fetchers is None:
            encoders = {name: topic.encoder for name, topic in self._topics.items()}
            starts = {partition: queue.cursor for partition, queue in self.queues.items()}
            self._fetchers = open_fetchers(self._kafka, encoders, starts, self._missing_schemas)
        if self._lacking_schemas:
            if not block:
                return
            time.sleep(_REGISTRY_PAUSE_SECONDS)
        started = time.monotonic()
        try:
            deliveries = self._fetchers.fetch(self._wants(batch_size), block=block)
        except BrokerDown as trouble:
            self.interrupted(trouble)
        else:
            for delivery in deliveries:
                self._accept(delivery)
            self._waited += time.monotonic() - started if block else 0.0
            if self._waited > _STALL_SECONDS:
                self.interrupted(broker_down(self._kafka, TimeoutError("it has messages, and none arrive")))

    def interrupted(self, trouble: Failure) -> None:
        """Nothing more is read until a survey succeeds."""
        self._close_fetchers()
        self.surveyed_at, self.broker_up, self.trouble = -math.inf, not isinstance(trouble, BrokerDown), trouble
        if self._warned_at is None or time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("%s (retrying)", trouble)

    def close(self) -> None:
        self._close_fetchers()
        self._cluster.close()

    def _accept(self, delivery: Delivery) -> None:
        partition, queue = delivery.partition, self.queues[delivery.partition]
        if delivery.registry_down:
            self._waited = 0.0
            self._lacking_schemas.add(partition)
            if time.monotonic() - self._registry_warned_at >= _SECONDS_BETWEEN_WARNINGS:
                self._registry_warned_at = time.monotonic()
                log.warning("%s (learning waits for it, and retries)", delivery.registry_down)
        elif delivery.next_offset > queue.next_offset:
            self._waited = 0.0
            if self._lacking_schemas == {partition}:
                self._registry_warned_at = -math.inf
                log.info("Learning no longer waits for the schema registry at %s", self._kafka.schema_registry)
            self._lacking_schemas.discard(partition)
        queue.add(delivery.chunk, delivery.next_offset, delivery.epochs)
        if delivery.chunk:
            self._topics[partition.topic].count_too_early(delivery.chunk.too_early)

    def _wants(self, batch_size: int) -> dict[TopicPartition, Want]:
        wants = {}
        for partition, queue in self.queues.items():
            share = _BATCHES_AHEAD * batch_size // len(self._topics[partition.topic].queues)
            ahead = max(_LEAST_EVENTS_AHEAD, share)
            if not queue.at_end and (queue.starving or len(queue) < ahead + queue.looks_ahead):
                wants[partition] = Want(ahead // 2, queue.end)
        return wants

    def _close_fetchers(self) -> None:
        if self._fetchers:
            self._fetchers.close()
            self._fetchers, self._waited = None, 0.0
