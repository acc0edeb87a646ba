"""Three Apache Kafka brokers, of which one is behind with the news, hangs, hands its work over or is killed."""

import random
import threading
import time
from contextlib import suppress
from unittest.mock import patch

import pytest
from kafka import TopicPartition, errors
from kafka.net.manager import KafkaConnectionManager
from kafka.protocol.admin import ElectionType
from kafka.protocol.metadata import MetadataRequest

from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.store.store import Store
from tests.stream.kafka.reading import EPOCH, event, numbers_of, source_on
from tests.support.brokers import apache_cluster, require_java
from tests.support.forks import forked
from tests.support.processes import wait_for, write_config

GROUPS, TRANSACTIONS = TopicPartition("__consumer_offsets", 0), TopicPartition("__transaction_state", 0)
WINDOW = 60
STRETCH = 3 * 4 * WINDOW  # impressions


@pytest.fixture(scope="module")
def brokers():
    require_java()
    with apache_cluster(3, properties={"auto.leader.rebalance.enable": "false"}) as cluster:
        wait_for(lambda: cluster.committed("any") is not None)  # the first group makes the topic of them all
        yield cluster


@pytest.fixture
def cluster(brokers):
    brokers.start()
    return brokers


def leader_of(cluster, partition):
    """None where the broker that was asked is down."""
    with cluster.admin() as admin, suppress(errors.RetriableError):
        [topic] = admin.describe_topics([partition.topic])
        return {each["partition_index"]: each["leader_id"] for each in topic["partitions"]}[partition.partition]


def make_leader(cluster, partition, number):
    """The old leader stays up, and turns its clients away."""

    def elect():
        admin.elect_leaders(ElectionType.PREFERRED, {partition.topic: [partition.partition]}, raise_errors=False)
        return leader_of(cluster, partition) == number

    with cluster.admin() as admin:
        admin.alter_partition_reassignments({partition: sorted(cluster.nodes, key=lambda other: other != number)})
        wait_for(elect)


def behind_with_the_news(numbers, topic, spoil):
    """Makes these brokers' answers to a survey of the topic pass through `spoil`."""
    send = KafkaConnectionManager.send

    def spoiling(self, request, node_id=None, **options):
        node_id = self.least_loaded_node() if node_id is None else node_id
        future = send(self, request, node_id, **options)
        if isinstance(request, MetadataRequest) and node_id in numbers:
            future.add_callback(lambda answer: [spoil(each) for each in answer.topics if each.name == topic])
        return future

    return patch.object(KafkaConnectionManager, "send", spoiling)


def fewer_partitions(topic):
    topic.partitions = [partition for partition in topic.partitions if partition.partition_index < 2]


def earlier_topic(topic):
    topic.topic_id = type(topic.topic_id)(int=7)


def no_topic(topic):
    topic.error_code, topic.partitions, topic.topic_id = 3, [], None


def earlier_leaders(topic):
    for partition in topic.partitions:
        partition.leader_id, partition.leader_epoch = 2, partition.leader_epoch - 1


@pytest.mark.parametrize("spoil", [fewer_partitions, earlier_topic, no_topic, earlier_leaders])
def test_one_broker_that_is_behind_with_the_news_changes_nothing(cluster, caplog, spoil):
    topic = cluster.new_topic(3)
    cluster.send(topic, map(event, range(30)))
    with source_on(cluster, topic, stop_at_end=False, on_lost_offsets="continue") as source:
        assert numbers_of(source, at_least=30) == list(range(30))
        caplog.clear()
        with behind_with_the_news({2}, topic, spoil):
            assert [len(source.read(100)) for _ in range(3)] == [0] * 3
            position = source.position()
            for _ in range(3):
                with source_on(cluster, topic, position=position) as restarted:
                    assert numbers_of(restarted) == []
    assert [record.getMessage() for record in caplog.records if record.name.startswith("onnstream.stream")] == []


def test_fewer_partitions_under_the_same_id_are_waited_out_whoever_says_so(cluster, caplog):
    topic = cluster.new_topic(3)
    cluster.send(topic, map(event, range(30)))
    with source_on(cluster, topic, stop_at_end=False, on_lost_offsets="continue") as source:
        assert numbers_of(source, at_least=30) == list(range(30))
        with behind_with_the_news(cluster.nodes, topic, fewer_partitions):
            assert len(source.read(100)) == 0
        cluster.send(topic, map(event, range(30, 33)))
        assert sorted(numbers_of(source, at_least=3)) == [30, 31, 32]
    assert "only 2 of the 3 partitions" in caplog.text


def test_reading_goes_on_while_a_commit_waits_for_a_hung_coordinator(cluster):
    topic = cluster.new_topic(configs={"min.insync.replicas": "1"})
    partition = TopicPartition(topic, 0)
    with cluster.admin() as admin:
        admin.alter_partition_reassignments({partition: [1]})
        wait_for(lambda: not admin.list_partition_reassignments())
    make_leader(cluster, GROUPS, 3)
    cluster.send(topic, map(event, range(10)))
    committing_threads, commit = set(), Cluster.commit

    def watched_commit(self, offsets):
        committing_threads.add(threading.current_thread())
        return commit(self, offsets)

    with (
        patch.object(Cluster, "commit", watched_commit),
        source_on(cluster, topic, stop_at_end=False, group_id=topic) as source,
        cluster.producer(enable_idempotence=False) as producer,
    ):
        assert numbers_of(source, at_least=10) == list(range(10))
        source.checkpointed(source.position())
        wait_for(lambda: not len(source.read(10)) and cluster.committed(topic) == {partition: 10})
        producer.send(topic, b'{"n": 10, "click": 1}').get()
        assert numbers_of(source, at_least=1) == [10]
        with cluster.nodes[3].frozen():
            source.checkpointed(source.position())
            producer.send(topic, b'{"n": 11, "click": 1}').get()
            assert numbers_of(source, at_least=1) == [11]
            assert source.stats().broker_up
        wait_for(lambda: not len(source.read(10)) and cluster.committed(topic) == {partition: 11})
    assert threading.current_thread() not in committing_threads


class Traffic:
    """Three impressions each second of event time, and a third of them clicked within the window."""

    def __init__(self, cluster):
        self.cluster, self.random = cluster, random.Random(0)
        self.impressions, self.clicks = cluster.new_topic(3), cluster.new_topic(3)
        self.shown = self.clicked = 0

    def next_four_windows(self):
        impressions = [{"id": n, "ts": EPOCH + n // 3, "site": n % 7} for n in range(self.shown, self.shown + STRETCH)]
        clicked = self.random.sample(impressions, STRETCH // 3)
        clicks = [{"id": each["id"], "ts": each["ts"] + self.random.randrange(WINDOW)} for each in clicked]
        self.shown, self.clicked = self.shown + STRETCH, self.clicked + len(clicks)
        return impressions, sorted(clicks, key=lambda click: click["ts"])

    def send(self, impressions, clicks):
        """Clicks first: minutes pass in an instant here, and one partition's would overtake another's."""
        self.cluster.send(self.clicks, clicks)
        self.cluster.send(self.impressions, impressions)

    def end(self):
        self.cluster.send(self.clicks, [{"id": "closes every window", "ts": EPOCH + self.shown // 3 + 2 * WINDOW}])


def test_each_event_and_click_is_learned_once_through_a_moved_coordinator_a_transaction_and_a_killed_leader(
    cluster, tmp_path
):
    traffic, store = Traffic(cluster), Store(str(tmp_path / "snapshots"))
    for topic in (traffic.impressions, traffic.clicks):
        make_leader(cluster, TopicPartition(topic, 0), 3)
    make_leader(cluster, GROUPS, 1)
    with cluster.transaction(traffic.clicks, []):  # the first makes the topic of them all
        pass
    # Never the broker that is killed: kafka-python drops a commit whose coordinator is gone, and waits for ever.
    make_leader(cluster, TRANSACTIONS, 1)
    write_config(
        tmp_path,
        features={"label": "click", "categorical": ["site"], "time": "ts"},
        table={"memory_mb": 1},
        learn={"device": "cpu", "batch_size": 32, "metrics_port": 0},
        kafka={"bootstrap_servers": cluster.address, "topic": traffic.impressions, "group_id": "joined"},
        join={"clicks_topic": traffic.clicks, "id": "id", "window_seconds": WINDOW},
        store={"every_seconds": 0.5, "checkpoint_seconds": 0.5},
    )

    def status_shows(condition):
        def shown():
            assert learner.poll() is None, learner.log.read_text()
            return (status := store.read_status()) and condition(status) and status

        return wait_for(shown)

    def wait_for_a_commit_past(count):
        def is_committed(_):
            offsets = cluster.committed("joined") or {}
            return sum(offsets.get(TopicPartition(traffic.impressions, number), 0) for number in range(3)) >= count

        status_shows(is_committed)

    with forked(tmp_path, "learn") as learner:
        traffic.send(*traffic.next_four_windows())
        wait_for_a_commit_past(traffic.shown - STRETCH // 2)

        make_leader(cluster, GROUPS, 2)
        traffic.send(*traffic.next_four_windows())
        wait_for_a_commit_past(traffic.shown - STRETCH // 2)

        impressions, clicks = traffic.next_four_windows()
        with cluster.transaction(traffic.clicks, clicks[::3]):
            traffic.send(impressions, [click for index, click in enumerate(clicks) if index % 3])
            status_shows(lambda status: status.source.blocked_partitions == 1)

            cluster.nodes[3].kill()
            wait_for(lambda: leader_of(cluster, TopicPartition(traffic.clicks, 0)) in (1, 2))
            elected_at = time.time()
            blocked = status_shows(lambda status: status.time > elected_at + 1 and status.source.broker_up)
            assert blocked.source.blocked_partitions == 1
            assert blocked.totals.scored.events <= traffic.shown - STRETCH
        traffic.send(*traffic.next_four_windows())
        traffic.end()
        wait_for_a_commit_past(traffic.shown)
        status_shows(lambda status: status.events >= traffic.shown)
    assert learner.returncode == 0, learner.log.read_text()

    status = store.read_status()
    assert status.events == status.totals.scored.events == traffic.shown
    assert status.totals.scored.clicks == status.source.join.matched_clicks == traffic.clicked
    join = status.source.join
    assert (join.repeated_clicks, join.late_clicks, join.unmatched_clicks, join.waiting_clicks) == (0, 0, 0, 1)
    assert f'open transaction in partition 0 of "{traffic.clicks}"' in learner.log.read_text()
