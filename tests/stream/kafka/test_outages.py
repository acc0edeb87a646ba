import logging
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from kafka import TopicPartition
from kafka.errors import LogTruncationError

from onnstream.model.errors import Failure
from onnstream.stream.kafka.consumer import Consumer, Cursor
from onnstream.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.brokers import apache_kafka, require_java
from tests.support.processes import has_ended, wait_for
from tests.support.shipping import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def own_broker():
    require_java()
    with apache_kafka(properties={"connections.max.idle.ms": 2000}) as broker:
        yield broker


def long_topic(broker, partitions):
    """With more in each partition than is fetched ahead."""
    topic = broker.new_topic(partitions)
    broker.send(topic, [event(n) | {"padding": "x" * 1000} for n in range(6000 * partitions)])
    return topic


def test_each_event_is_read_once_when_the_broker_is_killed_and_restarted_in_mid_stream(own_broker, caplog):
    caplog.set_level(logging.INFO, "onnstream")
    topic = long_topic(own_broker, 3)
    with source_on(own_broker, topic, stop_at_end=False) as source:
        numbers = numbers_of(source, at_least=1000)
        own_broker.kill()
        while source.stats().broker_up:
            batch = source.read(100)
            assert len(batch) in (0, 100)
            numbers += map(int, batch.carried[:, 0])
        own_broker.start()
        assert len(numbers) < 18_000

        own_broker.send(topic, map(event, range(18_000, 18_100)))
        numbers += numbers_of(source, at_least=18_100 - len(numbers))

    assert numbers == list(range(18_100))
    assert "Cannot reach the Kafka broker" in caplog.text
    assert "Reading from Kafka" in caplog.text


def cut_log(folder, offset):
    """Drops a stopped broker's record batches from this offset on, as a power cut would."""
    [segment] = folder.glob("*.log")
    content, place = segment.read_bytes(), 0
    while (header := struct.unpack_from(">qi", content, place))[0] < offset:
        place += 12 + header[1]
    segment.write_bytes(content[:place])
    for derived in [*folder.glob("*index"), *folder.glob("*.snapshot")]:
        derived.unlink()


@pytest.fixture(scope="module")
def regrown(own_broker):
    """A partition of 30 messages that lost all from 20 on and has grown to 40, with sources from before that."""
    topic, intact = own_broker.new_topic(), own_broker.new_topic()
    for name in (topic, intact):
        own_broker.send(name, map(event, range(20)))
        own_broker.send(name, map(event, range(20, 30)))
    with ExitStack() as stack:

        def after(count, name=topic):
            source = stack.enter_context(source_on(own_broker, name, stop_at_end=False))
            numbers_of(source, count, at_least=count)
            return source

        sources = SimpleNamespace(topic=topic, past=after(30), short=after(10), intact=after(30, intact))
        sources.position = sources.past.position()
        own_broker.kill()
        cut_log(own_broker.data / f"{topic}-0", 20)
        own_broker.start()
        for name in (topic, intact):
            own_broker.send(name, map(event, range(100, 120)))
        yield sources


LOST_HISTORY = r"partition 0 .* another history from offset 20 on.* up to offset 30.* on_lost_offsets"


def test_a_log_that_was_cut_and_has_regrown_is_noticed_after_an_outage(regrown):
    with pytest.raises(Failure, match=LOST_HISTORY):
        numbers_of(regrown.past, at_least=1)


def test_a_log_that_was_cut_and_has_regrown_is_noticed_after_a_restart(own_broker, regrown):
    resumed = partial(source_on, own_broker, regrown.topic, position=regrown.position)
    with resumed() as source, pytest.raises(Failure, match=LOST_HISTORY):
        source.read(10)
    with resumed(on_lost_offsets="continue") as source:
        assert numbers_of(source) == list(range(100, 120))


def test_a_fetch_is_refused_where_the_log_is_not_the_one_that_was_read(own_broker, regrown):
    partition, kafka = TopicPartition(regrown.topic, 0), KafkaSettings(bootstrap_servers=own_broker.address)
    with closing(Consumer(kafka, {partition: Cursor(30, 0)})) as consumer, pytest.raises(LogTruncationError):
        wait_for(lambda: consumer.poll([partition]))


def test_lost_messages_that_were_only_fetched_ahead_are_not_learned_and_stop_nothing(regrown):
    assert numbers_of(regrown.short, at_least=30) == [*range(10, 20), *range(100, 120)]


def test_a_new_leader_with_the_same_history_is_no_loss(regrown):
    assert numbers_of(regrown.intact, at_least=20) == list(range(100, 120))


def test_a_position_from_a_later_leader_than_the_log_knows_is_a_loss(own_broker):
    topic = own_broker.new_topic()
    own_broker.send(topic, map(event, range(20)))
    with source_on(own_broker, topic) as source:
        numbers_of(source, 10, at_least=10)
        position = source.position()
    position.values["topics"][topic]["partitions"][0][-1] += 5  # as after the broker is restored from a backup

    with source_on(own_broker, topic, position=position) as source, pytest.raises(Failure, match="earlier leader"):
        source.read(10)


def test_a_pause_that_outlasts_the_connections_loses_and_repeats_nothing(own_broker):
    with source_on(own_broker, long_topic(own_broker, 1)) as source:
        numbers = numbers_of(source, at_least=100)
        time.sleep(3)
        assert numbers + numbers_of(source) == list(range(6000))


def test_retention_that_overtakes_a_running_learner_is_reported(own_broker):
    topic = long_topic(own_broker, 1)
    with source_on(own_broker, topic) as source:
        numbers_of(source, at_least=100)
        with own_broker.admin() as admin:
            admin.delete_records({TopicPartition(topic, 0): 5900})
        with pytest.raises(Failure, match=r"to 5899 of partition 0 .* are lost"):
            numbers_of(source)


_READ_UNTIL_KILLED = """
import sys
from onnstream.stream.kafka.embedded import embedded_broker
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.brokers import Broker

with embedded_broker() as address:
    broker = Broker(address)
    broker.send(broker.new_topic(2, "events"), map(event, range(10)))
    with source_on(broker, "events", workers=2) as source:
        print(len(numbers_of(source)), flush=True)
        sys.stdin.read()
"""


def test_neither_workers_nor_the_embedded_broker_outlive_a_killed_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-P", "-c", _READ_UNTIL_KILLED]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"10\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    assert len(children) >= 4
    wait_for(lambda: all(map(has_ended, children)), 30)
