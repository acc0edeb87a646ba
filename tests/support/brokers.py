"""Real brokers on loopback, for tests and benchmarks: Apache Kafka from Maven Central, or the embedded one."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors

from onnstream.stream.kafka.embedded import embedded_broker, start_tied, wait_until_listening
from tests.support.processes import free_port, wait_for
from tests.support.requirements import require
from tests.support.security import SecuredListeners
from tests.support.sharing import shared

KAFKA_VERSION = "4.3.1"
HAS_JAVA = all(map(shutil.which, ("java", "mvn", "openssl")))

_POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>onnstream</groupId><artifactId>test-broker</artifactId><version>1</version>
<dependencies><dependency>
<groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
</dependency></dependencies></project>"""
_FORMAT_PROPERTIES = """process.roles=controller
node.id=1
listeners=CONTROLLER://127.0.0.1:9093
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:9093
log.dirs=formatting
"""
_QUICK_JVM = ["-Xms128m", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
_QUICK_JVM += ["-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"]  # a third of a start's work
_CLUSTER_ID = "onnstreamTestClusterIA"


class Broker:
    """A running broker, with what tests do to one."""

    copies = 1  # of each partition

    def __init__(self, address):
        self.address = address

    def admin(self):
        return KafkaAdminClient(bootstrap_servers=self.address, bootstrap_timeout_ms=120_000)

    def new_topic(self, partitions=1, name=None, configs=None):
        """Creates a topic, by default under a name that no other test uses, and returns the name."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        shape = {"num_partitions": partitions, "replication_factor": self.copies, "configs": configs or {}}
        with self.admin() as admin:
            admin.create_topics({name: shape}, wait_for_metadata=True)
        return name

    def producer(self, **options):
        return KafkaProducer(
            bootstrap_servers=self.address, linger_ms=20, batch_size=1 << 16, max_request_size=8 << 20, **options
        )

    def send(self, topic, messages, partition=None, timestamp_ms=lambda message: None, **options):
        """Sends dicts and lists as JSON, and bytes and None as they are: to one partition, or to each in turn."""
        with self.producer(**options) as producer:
            targets = sorted(producer.partitions_for(topic)) if partition is None else [partition]
            sent = [
                producer.send(
                    topic,
                    json.dumps(message).encode() if isinstance(message, dict | list) else message,
                    key=b"null" if message is None else None,  # the client refuses a record with neither
                    partition=targets[index % len(targets)],
                    timestamp_ms=timestamp_ms(message),
                )
                for index, message in enumerate(messages)
            ]
            producer.flush()
        for future in sent:
            assert future.succeeded(), future.exception

    @contextmanager
    def transaction(self, topic, messages, partition=0):
        """Sends dicts in a transaction that stays open inside the block, and is then committed."""
        with self.producer(transactional_id=topic, transaction_timeout_ms=600_000) as producer:
            producer.init_transactions()
            producer.begin_transaction()
            for message in messages:
                producer.send(topic, json.dumps(message).encode(), partition=partition)
            producer.flush()
            yield
            producer.commit_transaction()

    def committed(self, group):
        """The group's offsets, as lag tools see them. None while it has no coordinator."""
        with self.admin() as admin, suppress(errors.RetriableError):
            return {partition: mark.offset for partition, mark in admin.list_group_offsets(group)[group].items()}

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
    """One KRaft node, of which number 1 is the controller too. `listeners` is {name: (security protocol, port)}."""

    def __init__(self, folder, number, controller_port, listeners, properties, java_options):
        self.number, self.data, self._port, self._tie = number, folder / "data", free_port(), None
        super().__init__(f"127.0.0.1:{self._port}")
        self._java_options = java_options
        listeners = {"PLAINTEXT": ("PLAINTEXT", self._port), "CONTROLLER": ("PLAINTEXT", controller_port)} | listeners
        ports = {name: port for name, (_, port) in listeners.items() if number == 1 or name != "CONTROLLER"}
        properties = {
            "process.roles": "broker,controller" if number == 1 else "broker",
            "node.id": number,
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, (kind, _) in listeners.items()),
            "log.dirs": self.data,
            "log.retention.ms": -1,
            "log.index.size.max.bytes": 1 << 20,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "log.cleaner.backoff.ms": 200,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 6000,
        } | properties
        self.data.mkdir(parents=True)
        self._properties, self._log = folder / "server.properties", folder / "broker.log"
        self._properties.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        (self.data / "meta.properties").write_text(f"version=1\ncluster.id={_CLUSTER_ID}\nnode.id={number}\n")
        shutil.copy(installed_kafka() / "formatted" / "bootstrap.checkpoint", self.data)

    def launch(self):
        if not self._tie:
            with self._log.open("a") as log:
                java = [*_java(installed_kafka()), *self._java_options]
                self._tie = start_tied([*java, "kafka.Kafka", str(self._properties)], log)

    def start(self):
        self.launch()
        wait_until_listening(self._tie, self._port, seconds=180)
        self.admin().close()

    def kill(self):
        """With SIGKILL."""
        if self._tie:
            self._tie.communicate()
            self._tie = None

    @contextmanager
    def frozen(self):
        """Meanwhile it takes connections, and answers nothing."""
        [java] = psutil.Process(self._tie.pid).children()
        java.suspend()
        try:
            yield
        finally:
            java.resume()


class ApacheCluster(Broker):
    """Nodes by their numbers. Each has a copy of every partition."""

    def __init__(self, nodes):
        super().__init__(",".join(node.address for node in nodes))
        self.nodes, self.copies = {node.number: node for node in nodes}, len(nodes)

    def start(self):
        """Starts those that are not running."""
        for node in self.nodes.values():
            node.launch()
        for node in self.nodes.values():
            node.start()
        with self.admin() as admin:
            wait_for(lambda: sum(not node["is_fenced"] for node in admin.describe_cluster()["brokers"]) == self.copies)


def _java(cache):
    return ["java", *_QUICK_JVM, "-cp", f"{cache}/jars/*"]


def installed_kafka():
    """A folder with Kafka's jars, and one formatted data folder, since formatting each would take a JVM of its own."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnstream" / f"kafka-{KAFKA_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "jars").exists():
            (cache / "pom.xml").write_text(_POM)
            resolve = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=partial"]
            subprocess.run(resolve, cwd=cache, check=True, stdout=sys.__stderr__)
            (cache / "partial").rename(cache / "jars")
        if not (cache / "formatted").exists():
            (cache / "format.properties").write_text(_FORMAT_PROPERTIES)
            options = ["--cluster-id", _CLUSTER_ID, "--config", "format.properties", "--ignore-formatted"]
            tool = [*_java(cache), "kafka.tools.StorageTool", "format", *options]
            subprocess.run(tool, cwd=cache, check=True, capture_output=True)
            (cache / "formatting").rename(cache / "formatted")
    return cache


@contextmanager
def apache_cluster(size, listeners=None, properties=None, java_options=()):
    copies = {f"{topic}.replication.factor": size for topic in ("default", "offsets.topic", "transaction.state.log")}
    with tempfile.TemporaryDirectory(prefix="kafka-") as folder, ExitStack() as stack:
        shared = free_port(), listeners or {}, copies | (properties or {}), java_options
        nodes = [ApacheKafka(Path(folder, str(number)), number, *shared) for number in range(1, size + 1)]
        for node in nodes:
            stack.callback(node.kill)
        cluster = ApacheCluster(nodes)
        cluster.start()
        yield cluster


@contextmanager
def apache_kafka(listeners=None, properties=None, java_options=()):
    with apache_cluster(1, listeners, properties, java_options) as cluster:
        yield cluster.nodes[1]


def require_java():
    require(HAS_JAVA, "Java 17, Maven and openssl, to run Apache Kafka")


@contextmanager
def _broker_of_the_run():
    with tempfile.TemporaryDirectory(prefix="certificates-") as folder:
        secured = SecuredListeners(Path(folder))
        with apache_kafka(secured.listeners, secured.properties, secured.java_options) as broker:
            secured.add_scram_user(broker)
            yield broker.address, secured


@pytest.fixture(scope="session")
def apache_broker(pytestconfig):
    """The run's one Apache Kafka. Other tests use it at the same time, so give topics names of their own."""
    require_java()
    address, secured = shared(pytestconfig, _broker_of_the_run)
    broker = Broker(address)
    broker.secured = secured
    return broker


@pytest.fixture(scope="session")
def kafka_broker(request):
    """The same broker, or the embedded one on a machine with no Java. CI insists on the first."""
    if HAS_JAVA or os.environ.get("ONNSTREAM_TEST_REQUIRE_ALL"):
        yield request.getfixturevalue("apache_broker")
    else:
        with embedded_broker() as address:
            yield Broker(address)
