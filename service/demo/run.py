"""Starts the demo's parts, and feeds them until it is stopped."""

import http.client
import socket
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path

from kafka import KafkaAdminClient

from onnstream.model.errors import Failure
from onnstream.service.demo.narration import Commentary, invite, say
from onnstream.service.demo.parts import HOST, STORE, running, write_config
from onnstream.stream.kafka.embedded import embedded_broker
from onnstream.stream.kafka.producer import EventProducer
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store

_TICK_SECONDS = 0.1
_EVENTS_PER_TICK = 500
# The broker keeps its messages in memory, so old ones must go. Sending pauses well before an unread one would.
_RETENTION = {"retention.bytes": str(2 << 20), "segment.bytes": str(256 << 10)}  # over 12,000 events
_MOST_UNREAD_EVENTS = 6000


def run_demo(port: int, stopping: threading.Event) -> None:
    _require_free(port)
    with ExitStack() as stack:
        kafka = KafkaSettings(bootstrap_servers=stack.enter_context(embedded_broker()))
        _create_topic(kafka)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnstream-demo-")))
        write_config(folder, kafka, port)
        say("Starting a broker, a learner and a server. Ctrl-C stops them all.")
        say("The first start compiles the kernels, which can take most of a minute.")
        parts = [stack.enter_context(running(command, folder)) for command in ("learn", "serve")]
        producer = stack.enter_context(EventProducer(kafka))

        simulator, store, sent = Simulator(), Store(str(folder / STORE)), 0
        commentary = None
        while not stopping.wait(_TICK_SECONDS):
            for part in parts:
                part.require_running()
            if (status := store.read_status()) is None:
                continue
            if sent - status.totals.scored.events < _MOST_UNREAD_EVENTS:
                producer.send(simulator.draw_with_truth(_EVENTS_PER_TICK))
                sent += _EVENTS_PER_TICK
            if commentary:
                commentary.follow(status.quality)
            elif _is_ready(port):
                invite(f"http://{HOST}:{port}")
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
