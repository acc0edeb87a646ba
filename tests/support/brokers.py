"""Real brokers on loopback, for tests and benchmarks: Apache Kafka from Maven Central, or the embedded one."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from stream.kafka.embedded import embedded_broker, wait_until_listening
from tests.support.processes import free_port
from tests.support.requirements import require

KAFKA_VERSION = "4.3.1"
HAS_JAVA = bool(shutil.which("java") and shutil.which("mvn"))

_POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>onnstream</groupId><artifactId>test-broker</artifactId><version>1</version>
<dependencies><dependency>
<groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
</dependency></dependencies></project>"""
_QUICK_JVM = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-Xshare:auto"]


class Broker:
    """A running broker, with what tests do to one."""

    def __init__(self, address):
        self.address = address

    def admin(self):
        return KafkaAdminClient(bootstrap_servers=self.address, bootstrap_timeout_ms=120_000)

    def new_topic(self, partitions=1, name=None, configs=None):
        """Creates a topic, by default under a name that no other test uses, and returns the name."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        shape = {"num_partitions": partitions, "replication_factor": 1, "configs": configs or {}}
        with self.admin() as admin:
            admin.create_topics({name: shape}, wait_for_metadata=True)
        return name

    def producer(self, **options):
        return KafkaProducer(
            bootstrap_servers=self.address, linger_ms=20, batch_size=1 << 16, max_request_size=8 << 20, **options
        )

    def send(self, topic, messages, partition=None, **options):
        """Sends dicts and lists as JSON, and bytes and None as they are: to one partition, or to each in turn."""
        with self.producer(**options) as producer:
            targets = sorted(producer.partitions_for(topic)) if partition is None else [partition]
            sent = [
                producer.send(
                    topic,
                    json.dumps(message).encode() if isinstance(message, dict | list) else message,
                    key=b"null" if message is None else None,  # the client refuses a record with neither
                    partition=targets[index % len(targets)],
                )
                for index, message in enumerate(messages)
            ]
            producer.flush()
        for future in sent:
            assert future.succeeded(), future.exception

    def records(self, topic):
        """Everything on a topic, as kafka-python's records."""
        with KafkaConsumer(bootstrap_servers=self.address, auto_offset_reset="earliest") as consumer:
            partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)]
            consumer.assign(partitions)
            ends, found = consumer.end_offsets(partitions), []
            while any(consumer.position(partition) < end for partition, end in ends.items()):
                found += [record for records in consumer.poll(100).values() for record in records]
        return found


class ApacheKafka(Broker):
    """One KRaft node. `listeners` adds to the plain one, as {name: (security protocol, port)}."""

    def __init__(self, folder, listeners, properties):
        self._folder, self._port, controller_port = folder, free_port(), free_port()
        super().__init__(f"127.0.0.1:{self._port}")
        listeners = {"PLAINTEXT": ("PLAINTEXT", self._port), "CONTROLLER": ("PLAINTEXT", controller_port)} | listeners
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, (_, port) in listeners.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, (kind, _) in listeners.items()),
            "log.dirs": folder / "data",
            "log.retention.ms": -1,
            "log.index.size.max.bytes": 1 << 20,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 6000,
        } | properties
        self._properties = folder / "server.properties"
        self._properties.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        self._java = ["java", *_QUICK_JVM, "-cp", f"{_jars()}/*"]
        cluster = ["--cluster-id", uuid.uuid4().hex[:21] + "A", "--config", self._properties]
        subprocess.run([*self._java, "kafka.tools.StorageTool", "format", *cluster], check=True, capture_output=True)

    def start(self):
        with (self._folder / "broker.log").open("a") as log:
            self._process = subprocess.Popen([*self._java, "kafka.Kafka", self._properties], stdout=log, stderr=log)
        wait_until_listening(self._process, self._port, seconds=180)
        self.admin().close()

    def kill(self):
        self._process.kill()
        self._process.wait()


def _jars():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnstream" / f"kafka-{KAFKA_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "jars").exists():
            (cache / "pom.xml").write_text(_POM)
            resolve = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=partial"]
            subprocess.run(resolve, cwd=cache, check=True, stdout=sys.__stderr__)
            (cache / "partial").rename(cache / "jars")
    return cache / "jars"


@contextmanager
def apache_kafka(listeners=None, properties=None):
    with tempfile.TemporaryDirectory(prefix="kafka-") as folder:
        broker = ApacheKafka(Path(folder), listeners or {}, properties or {})
        try:
            broker.start()
            yield broker
        finally:
            broker.kill()


def require_java():
    require(HAS_JAVA, "Java 17 and Maven, to run Apache Kafka")


@pytest.fixture(scope="session")
def kafka_broker():
    """Apache Kafka, or the embedded broker on a machine with no Java. CI insists on the first."""
    if HAS_JAVA or os.environ.get("ONNSTREAM_TEST_REQUIRE_ALL"):
        require_java()
        with apache_kafka() as broker:
            yield broker
    else:
        with embedded_broker() as address:
            yield Broker(address)


@pytest.fixture(scope="session")
def apache_broker(request):
    """The same broker, for tests of what only Apache Kafka does."""
    require_java()
    return request.getfixturevalue("kafka_broker")
