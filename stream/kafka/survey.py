"""What the topics hold now: their partitions, and where each begins and ends.

Any one broker may be behind with the news, and its word could make a sound topic look recreated or cut short. So it
is taken only where it is the same as last time. Otherwise all the brokers are asked.
"""

import difflib
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from kafka import TopicPartition, errors
from kafka.protocol.consumer import IsolationLevel, ListOffsetsRequest, OffsetForLeaderEpochRequest, OffsetSpec
from kafka.protocol.metadata import MetadataRequest

from onnstream.model.errors import Failure
from onnstream.stream.kafka.cluster import Cluster, Unsettled

_SETTLE_SECONDS = 5  # an election takes far less, and needs no warning
_SETTLE_PAUSE_SECONDS = 0.1
_TRUST_SECONDS = 60  # a leader that is cut off from the others never hears that it has been replaced


class MissingTopic(Failure):
    pass


class OffsetSpan(NamedTuple):
    first: int
    end: int  # of what can be read now, which stops at the first open transaction
    written: int  # past `end` only where there is one
    epoch: int  # grows with each new leader of the partition; -1 where the broker doesn't say


class TopicExtent(NamedTuple):
    id: str | None  # changes when the topic is recreated; None before Kafka 2.8
    spans: dict[int, OffsetSpan]  # by partition


class _Leader(NamedTuple):
    epoch: int
    broker: int  # -1 for none


class _TopicLayout(NamedTuple):
    id: str | None
    leaders: dict[int, _Leader]  # by partition


class Survey:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._layouts: dict[str, _TopicLayout] = {}
        self._agreed_at = -math.inf

    def extents(self, topics: Sequence[str]) -> dict[str, TopicExtent]:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            try:
                return self._extents(topics)
            except Failure as trouble:
                self._agreed_at = -math.inf
                if not isinstance(trouble, Unsettled) or time.monotonic() > deadline:
                    raise
            time.sleep(_SETTLE_PAUSE_SECONDS)

    def offsets_at(self, topic: str, spans: Mapping[int, OffsetSpan], seconds: float) -> dict[int, int]:
        """In each partition, the first offset whose Kafka timestamp is at or after this time, or the end."""
        found = self._offsets([TopicPartition(topic, number) for number in spans], max(0, int(1000 * seconds)))
        ends = {number: span.end for number, span in spans.items()}
        return ends | {p.partition: offset for p, offset in found.items() if 0 <= offset < ends[p.partition]}

    def epoch_ends(self, topic: str, epochs: Mapping[int, int]) -> dict[int, int]:
        """For each partition, the offset up to which its log is still the one that the leader of that epoch had."""

        def request(topics: list[Any]) -> Any:
            return OffsetForLeaderEpochRequest(replica_id=-1, topics=topics)

        def question(number: int, leader: _Leader) -> Any:
            kind = OffsetForLeaderEpochRequest.OffsetForLeaderTopic.OffsetForLeaderPartition
            return kind(partition=number, current_leader_epoch=leader.epoch, leader_epoch=epochs[number])

        ends = {}
        for told in self._ask_leaders([TopicPartition(topic, number) for number in epochs], request, question):
            for answer in told.partitions:
                self._cluster.check(answer.error_code, f'partition {answer.partition} of "{topic}"')
                ends[answer.partition] = answer.end_offset
        return {number: end for number, end in ends.items() if end >= 0}

    def _extents(self, topics: Sequence[str]) -> dict[str, TopicExtent]:
        if not self._is_unchanged(topics):
            views = [self._layouts_in(answer) for answer in self._cluster.ask_all(partial(_metadata_request, topics))]
            self._layouts = {name: self._agree(name, [view[name] for view in views if name in view]) for name in topics}
            self._agreed_at = time.monotonic()
        partitions = [TopicPartition(name, number) for name in topics for number in self._layouts[name].leaders]
        firsts = self._offsets(partitions, OffsetSpec.EARLIEST)
        # In this order, or a message that came between the two answers would pass for an open transaction.
        written = self._offsets(partitions, OffsetSpec.LATEST, IsolationLevel.READ_UNCOMMITTED)
        ends = self._offsets(partitions, OffsetSpec.LATEST)
        extents = {name: TopicExtent(self._layouts[name].id, {}) for name in topics}
        for p in sorted(partitions):
            span = OffsetSpan(firsts[p], ends[p], max(written[p], ends[p]), self._leader(p).epoch)
            extents[p.topic].spans[p.partition] = span
        return extents

    def _is_unchanged(self, topics: Sequence[str]) -> bool:
        if time.monotonic() - self._agreed_at > _TRUST_SECONDS or self._layouts.keys() != set(topics):
            return False
        # Only a leader, so that a hung broker which serves none of our partitions holds nothing up.
        leader = random.choice([leader for layout in self._layouts.values() for leader in layout.leaders.values()])
        [answer] = self._cluster.ask({leader.broker: _metadata_request(topics)})
        return self._layouts_in(answer) == self._layouts

    def _layouts_in(self, metadata: Any) -> dict[str, _TopicLayout]:
        has_epochs = metadata.API_VERSION >= 9  # before Kafka 2.4 they could be wrong
        layouts = {}
        for topic in metadata.topics:
            if topic.error_code != errors.UnknownTopicOrPartitionError.errno:
                self._cluster.check(topic.error_code, f'the topic "{topic.name}"')
                leaders = {
                    partition.partition_index: _Leader(
                        partition.leader_epoch if has_epochs else -1, partition.leader_id
                    )
                    for partition in topic.partitions
                }
                layouts[topic.name] = _TopicLayout(topic.topic_id and str(topic.topic_id), leaders)
        return layouts

    def _agree(self, topic: str, views: list[_TopicLayout]) -> _TopicLayout:
        """The ID that most brokers give, with every partition that one of those knows, under its newest leader."""
        if not views:
            raise self._missing(topic)
        (topic_id, votes), *others = Counter(view.id for view in views).most_common()
        if others and others[0][1] == votes:
            raise Unsettled(f'The Kafka brokers disagree on whether "{topic}" was deleted and created again')
        leaders: dict[int, _Leader] = {}
        for view in views:
            if view.id == topic_id:
                leaders |= {number: max(leader, leaders.get(number, leader)) for number, leader in view.leaders.items()}
        for number, leader in leaders.items():
            if leader.broker < 0:
                raise Unsettled(f'Partition {number} of "{topic}" has no leader. Check the brokers that hold it')
        return _TopicLayout(topic_id, leaders)

    def _offsets(
        self, partitions: list[TopicPartition], place: int, isolation: int = IsolationLevel.READ_COMMITTED
    ) -> dict[TopicPartition, int]:
        def request(topics: list[Any]) -> Any:
            return ListOffsetsRequest(isolation_level=isolation, topics=topics, min_version=2)

        def question(number: int, leader: _Leader) -> Any:
            kind = ListOffsetsRequest.ListOffsetsTopic.ListOffsetsPartition
            return kind(partition_index=number, current_leader_epoch=leader.epoch, timestamp=place)

        offsets = {}
        for topic in self._ask_leaders(partitions, request, question):
            for answer in topic.partitions:
                self._cluster.check(answer.error_code, f'partition {answer.partition_index} of "{topic.name}"')
                offsets[TopicPartition(topic.name, answer.partition_index)] = answer.offset
        return offsets

    def _ask_leaders(
        self,
        partitions: Iterable[TopicPartition],
        request: Callable[[list[Any]], Any],
        question: Callable[[int, _Leader], Any],
    ) -> list[Any]:
        """Puts a question about each partition to its leader, and gives the topics of all the answers."""
        questions: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for partition in partitions:
            leader = self._leader(partition)
            questions[leader.broker][partition.topic].append(question(partition.partition, leader))
        requests = {broker: request(list(topics.items())) for broker, topics in questions.items()}
        return [topic for answer in self._cluster.ask(requests) for topic in answer.topics] if requests else []

    def _leader(self, partition: TopicPartition) -> _Leader:
        return self._layouts[partition.topic].leaders[partition.partition]

    def _missing(self, topic: str) -> MissingTopic:
        nearest = difflib.get_close_matches(topic, self._cluster.topic_names(), n=1)
        advice = f'Did you mean "{nearest[0]}"?' if nearest else "Create it, or fill it with `onnstream produce FILE`."
        return MissingTopic(f'The topic "{topic}" does not exist on {self._cluster.kafka.bootstrap_servers}. {advice}')


def _metadata_request(topics: Sequence[str]) -> Any:
    return MetadataRequest(
        topics=[MetadataRequest.MetadataRequestTopic(name=name) for name in topics],
        allow_auto_topic_creation=False,
        include_cluster_authorized_operations=False,
        include_topic_authorized_operations=False,
    )
