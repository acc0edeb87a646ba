"""Topics that a transactional producer writes to."""

import json
import logging
import time

import pytest
from kafka import TopicPartition
from kafka.protocol.consumer import FetchRequest
from kafka.record import MemoryRecords

from onnstream.stream.kafka import transactions
from onnstream.stream.kafka.settings import JoinSettings
from tests.stream.kafka.reading import EPOCH, batches_of, event, labels_of, numbers_of, source_on
from tests.support.processes import wait_for

WINDOW = 60


@pytest.fixture(autouse=True)
def short_notice(monkeypatch):
    monkeypatch.setattr(transactions, "_NOTICE_SECONDS", 0.3)


def at(number, seconds):
    return {"n": number, "ts": EPOCH + seconds}


def read_until_blocked(source):
    batches = []

    def is_blocked():
        batches.append(batch := source.read(100))
        return source.stats().blocked_partitions and not len(batch)

    wait_for(is_blocked, 60)
    return [batch for batch in batches if len(batch)]


def test_a_blocked_click_partition_is_neither_idle_nor_silent(apache_broker, caplog):
    caplog.set_level(logging.INFO, "onnstream")
    impressions, clicks = apache_broker.new_topic(), apache_broker.new_topic(2)
    join = JoinSettings(clicks_topic=clicks, id="n", window_seconds=WINDOW, silence_seconds=0.1)
    apache_broker.send(impressions, [at(n, 30 * n) for n in range(10)])

    with source_on(apache_broker, impressions, join=join, stop_at_end=False) as source:
        with apache_broker.transaction(clicks, [at(2, 61), at(5, 155)], partition=1):
            assert read_until_blocked(source) == []
            assert not source.stats().join.clicks_silent
            apache_broker.send(clicks, [at(1, 35), at(7, 215), at("other", 20 * WINDOW)], partition=0)
            assert read_until_blocked(source) + read_until_blocked(source) == []
            assert source.stats().blocked_partitions == 1
            assert source.stats().blocked_seconds >= 0.3
        assert labels_of(batches_of(source, at_least=10)) == {n: n in (1, 2, 5, 7) for n in range(10)}
        assert (source.stats().blocked_partitions, source.stats().blocked_seconds) == (0, 0)

    assert f'open transaction in partition 1 of "{clicks}" at offset 0' in caplog.text
    assert "has ended" in caplog.text


def test_the_clicks_of_blocked_impressions_do_not_expire(apache_broker):
    impressions, clicks = apache_broker.new_topic(2), apache_broker.new_topic()
    join = JoinSettings(clicks_topic=clicks, id="n", window_seconds=WINDOW)
    apache_broker.send(impressions, [at(n, 200 * n) for n in range(1, 10)], partition=0)
    apache_broker.send(clicks, [at(0, 5), at(3, 605), at("other", 3000)])

    with source_on(apache_broker, impressions, join=join, stop_at_end=False) as source:
        with apache_broker.transaction(impressions, [at(0, 0)], partition=1):
            early = read_until_blocked(source)
        later = batches_of(source, at_least=10 - sum(map(len, early)))

    assert labels_of(early + later) == {n: n in (0, 3) for n in range(10)}


def test_a_blocked_topic_is_read_in_order_as_far_as_that_is_known_and_is_not_quiet(apache_broker):
    topic = apache_broker.new_topic(2)
    apache_broker.send(topic, map(event, range(4)))

    with source_on(apache_broker, topic, stop_at_end=False) as source:
        with apache_broker.transaction(topic, [event(5)], partition=1):
            early = read_until_blocked(source)
            assert [int(n) for batch in early for n in batch.carried[:, 0]] == [0, 1, 2, 3]
            assert source.stats().lag_messages == 1
            assert source.stats().lag_seconds > 0

            apache_broker.send(topic, [event(6)], partition=0)
            assert read_until_blocked(source) == []
        assert numbers_of(source, at_least=2) == [5, 6]


def test_stop_at_end_leaves_the_impressions_whose_clicks_are_blocked_for_the_next_start(apache_broker, caplog):
    impressions, clicks = apache_broker.new_topic(), apache_broker.new_topic(2)
    join = JoinSettings(clicks_topic=clicks, id="n", window_seconds=WINDOW)
    apache_broker.send(impressions, [at(n, 100 * n) for n in range(6)])
    apache_broker.send(clicks, [at(0, 5), at(5, 505), at("other", 2000)], partition=0)
    apache_broker.send(clicks, [at(2, 205)], partition=1)

    with (
        apache_broker.transaction(clicks, [at(3, 305)], partition=1),
        source_on(apache_broker, impressions, join=join) as source,
    ):
        assert labels_of(batches_of(source)) == {0: 1, 1: 0}
        position = source.position()
    assert "left for the next start" in caplog.text

    with source_on(apache_broker, impressions, join=join, position=position, stop_at_end=False) as source:
        assert labels_of(batches_of(source, at_least=4)) == {2: 1, 3: 1, 4: 0, 5: 1}


def test_stop_at_end_with_no_join_reads_all_that_no_transaction_hides(apache_broker):
    topic = apache_broker.new_topic(2)
    apache_broker.send(topic, map(event, range(1, 5)), partition=0)

    with apache_broker.transaction(topic, [event(0)], partition=1), source_on(apache_broker, topic) as source:
        assert numbers_of(source) == [1, 2, 3, 4]
        assert source.stats().fraction_read == 1


def empty_batches(admin, topic):
    """For each record batch that has no record left, whether it is a control batch."""
    wanted = FetchRequest.FetchTopic.FetchPartition(partition=0, fetch_offset=0, partition_max_bytes=1 << 20)
    request = FetchRequest(max_wait_ms=0, min_bytes=0, max_bytes=1 << 20, topics=[(topic, [wanted])], max_version=12)
    records = MemoryRecords(admin._manager.run(admin._manager.send, request).responses[0].partitions[0].records)
    return {batch.is_control_batch for batch in iter(records.next_batch, None) if not batch.records_count}


def test_the_empty_batches_that_compaction_leaves_are_passed_over(apache_broker):
    eager = {"delete.retention.ms": "0", "min.cleanable.dirty.ratio": "0", "segment.ms": "1"}
    topic = apache_broker.new_topic(configs={"cleanup.policy": "compact"} | eager)

    def send(producer, number, key):
        producer.send(topic, json.dumps(event(number)).encode(), key).get()

    with apache_broker.producer() as producer:
        send(producer, 0, b"kept")
    with apache_broker.producer() as producer:
        send(producer, 1, b"replaced")
    with apache_broker.producer(transactional_id=topic) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        send(producer, 2, b"aborted")
        with apache_broker.producer(transactional_id=topic) as successor:
            successor.init_transactions()  # aborts it, with a marker whose batch compaction has to keep
    with apache_broker.producer() as producer, apache_broker.admin() as admin:

        def is_compacted():
            send(producer, 3, b"replaced")  # closes a segment, which only then can be compacted
            time.sleep(0.2)
            return empty_batches(admin, topic) == {True, False}

        wait_for(is_compacted, 40)
        send(producer, 4, b"last")
        end = admin.list_partition_offsets({TopicPartition(topic, 0): -1})[TopicPartition(topic, 0)].offset

    with source_on(apache_broker, topic) as source:
        assert sorted(set(numbers_of(source))) == [0, 3, 4]
        assert source.position().values["topics"][topic]["partitions"][0][0] == end
