"""Gives the demo's parts their topics and configuration, and feeds them until it is stopped."""

import http.client
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from kafka import KafkaAdminClient

from onnstream.service.demo.configuration import STORE, write_config
from onnstream.service.demo.narration import Commentary, invite
from onnstream.service.demo.parts import HOST, Part
from onnstream.service.demo.scenes import LoglossScene, MarketScene, Scene
from onnstream.stream.kafka.producer import EventProducer
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.store.settings import url_of_model
from onnstream.stream.store.store import Store

_TICK_SECONDS = 0.1
# The broker keeps its messages in memory, so old ones must go. Sending pauses well before an unread one would.
_RETENTION = {"retention.bytes": str(2 << 20), "segment.bytes": str(256 << 10)}  # over 12,000 events
_MOST_UNREAD_EVENTS = 6000


def feed(
    folder: Path, broker: str, port: int, models: Sequence[str], parts: Sequence[Part], stopping: threading.Event
) -> None:
    """Several models are those of a market."""
    with ExitStack() as stack:
        address = f"http://{HOST}:{port}"
        scene: Scene = stack.enter_context(closing(MarketScene(address, stopping))) if models[1:] else LoglossScene()
        topics = {name: KafkaSettings(bootstrap_servers=broker, topic=f"events-{name}") for name in models}
        for name, kafka in topics.items():
            _create_topic(kafka)
            write_config(folder, name, scene.features, kafka, port, models)
        for part in parts:
            part.release()
        producers = [stack.enter_context(EventProducer(kafka)) for kafka in topics.values()]
        stores = [Store(url_of_model(str(folder / STORE), name)) for name in topics]

        def send() -> None:
            for producer, events in zip(producers, scene.draw(), strict=True):
                producer.send(events)

        send()  # and no more until the learners have compiled their kernels, for which they need the cores
        commentary, due = None, time.monotonic()
        while not stopping.wait(due - time.monotonic()):
            due = time.monotonic() + _TICK_SECONDS
            for part in parts:
                part.require_running()
            statuses = [status for store in stores if (status := store.read_status()) and status.events]
            if len(statuses) < len(stores):
                continue
            if producers[0].offered - min(status.totals.scored.events for status in statuses) < _MOST_UNREAD_EVENTS:
                send()
            if commentary:
                commentary.follow(scene.comment(statuses[0].quality))
            elif _is_ready(port) and scene.begin():
                invite(address, scene)
                commentary = Commentary()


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
