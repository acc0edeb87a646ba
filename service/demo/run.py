"""Starts the demo's parts, and feeds them until it is stopped."""

import http.client
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

from kafka import KafkaAdminClient

from onnstream.model.errors import Failure
from onnstream.service.demo.narration import Commentary, invite, say
from onnstream.service.demo.parts import HOST, STORE, config_of, running, write_config
from onnstream.service.demo.scenes import LoglossScene, MarketScene, Scene
from onnstream.stream.kafka.embedded import embedded_broker
from onnstream.stream.kafka.producer import EventProducer
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.store.settings import url_of_model
from onnstream.stream.store.store import Store

_TICK_SECONDS = 0.1
# The broker keeps its messages in memory, so old ones must go. Sending pauses well before an unread one would.
_RETENTION = {"retention.bytes": str(2 << 20), "segment.bytes": str(256 << 10)}  # over 12,000 events
_MOST_UNREAD_EVENTS = 6000


def run_demo(port: int, stopping: threading.Event, *, market: bool = False) -> None:
    _require_free(port)
    with ExitStack() as stack:
        address = f"http://{HOST}:{port}"
        scene: Scene = stack.enter_context(closing(MarketScene(address, stopping))) if market else LoglossScene()
        broker = stack.enter_context(embedded_broker())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnstream-demo-")))
        topics = {name: KafkaSettings(bootstrap_servers=broker, topic=f"events-{name}") for name in scene.models}
        for name, kafka in topics.items():
            _create_topic(kafka)
            write_config(folder, name, scene.features, kafka, port, scene.models)
        say(f"Starting a broker, {'two learners' if market else 'a learner'} and a server. Ctrl-C stops them all.")
        say("The first start compiles the kernels, which can take most of a minute.")
        commands = [*(("learn", "--name", name, "--config", config_of(name)) for name in topics), ("serve",)]
        parts = [stack.enter_context(running(folder, *command)) for command in commands]
        producers = [stack.enter_context(EventProducer(kafka)) for kafka in topics.values()]
        stores = [Store(url_of_model(str(folder / STORE), name)) for name in topics]

        sent, commentary, due = 0, None, time.monotonic()
        while not stopping.wait(due - time.monotonic()):
            due = time.monotonic() + _TICK_SECONDS
            for part in parts:
                part.require_running()
            if len(statuses := [status for store in stores if (status := store.read_status())]) < len(stores):
                continue
            if sent - min(status.totals.scored.events for status in statuses) < _MOST_UNREAD_EVENTS:
                for producer, events in zip(producers, scene.draw(), strict=True):
                    producer.send(events)
                sent = producers[0].offered
            if commentary:
                commentary.follow(scene.comment(statuses[0].quality))
            elif _is_ready(port) and scene.begin():
                invite(address, scene)
                commentary = Commentary()


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        raise Failure(f"cannot listen on {HOST}:{port}: the port is taken or reserved. Give another --port") from None


def _create_topic(kafka: KafkaSettings) -> None:
    shape = {"num_partitions": 1, "replication_factor": 1, "configs": _RETENTION}
    with KafkaAdminClient(bootstrap_servers=kafka.bootstrap_servers) as admin:
        admin.create_topics({kafka.topic: shape})


def _is_ready(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=_TICK_SECONDS)) as server:
            server.request("GET", "/readyz")
            return server.getresponse().status == http.HTTPStatus.OK
    except OSError:
        return False
