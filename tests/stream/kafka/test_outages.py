import logging
import subprocess
import sys
import time

import psutil
import pytest
from kafka import TopicPartition

from model.errors import Failure
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.brokers import apache_kafka, require_java
from tests.support.processes import wait_for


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
    caplog.set_level(logging.INFO, "stream")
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
from stream.kafka.embedded import embedded_broker
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.brokers import Broker

with embedded_broker() as address:
    broker = Broker(address)
    broker.send(broker.new_topic(2, "events"), map(event, range(10)))
    with source_on(broker, "events", workers=2) as source:
        print(len(numbers_of(source)), flush=True)
        sys.stdin.read()
"""


def test_neither_workers_nor_the_embedded_broker_outlive_a_killed_parent(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", _READ_UNTIL_KILLED]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"10\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) >= 4
    wait_for(lambda: all(map(has_ended, children)), 30)
