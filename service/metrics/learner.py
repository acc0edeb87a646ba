"""The learner's /metrics: its status, and the workings of the pipeline, which the servers leave out."""

import json
import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import get_args
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector
from pydantic import SecretStr

from onnstream.model.errors import Failure
from onnstream.model.state import ExportKind
from onnstream.service.metrics.families import Families, of_model
from onnstream.service.metrics.status import StatusCollector
from onnstream.service.tokens import NO_TOKEN, Tokens
from onnstream.stream.status import HistoryStatus, RankStatus, SnapshotStatus, Stage, Status
from onnstream.stream.store.settings import MAIN

log = logging.getLogger(__name__)

_PREFIX = "onnstream_learner"
_families = Families(_PREFIX)


@contextmanager
def serve_learner_metrics(
    host: str, port: int, get_status: Callable[[], Status], name: str = MAIN, *, tokens: Sequence[SecretStr]
) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(StatusCollector(lambda: (name, get_status()), _PREFIX))
    registry.register(PipelineCollector(get_status, name))
    ProcessCollector(namespace=_PREFIX, registry=registry)
    try:
        server = _Server(host, port, _guarded(make_wsgi_app(registry), Tokens(tokens)))
    except OSError as error:
        raise Failure(
            f"cannot export metrics on {host}:{port}: {error.strerror}. Change [learn] metrics_port or metrics_host"
        ) from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    log.info("metrics at http://%s:%d/metrics", host, server.server_port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _guarded(metrics: WSGIApplication, tokens: Tokens) -> WSGIApplication:
    """Only /healthz is open, for probes."""

    def answer(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/healthz":
            start("200 OK", [("Content-Type", "application/json")])
            return [b'{"status":"ok"}']
        if tokens.allow(request.get("HTTP_AUTHORIZATION", "")):
            return metrics(request, start)
        start("401 Unauthorized", [("Content-Type", "application/json"), ("WWW-Authenticate", "Bearer")])
        return [json.dumps({"detail": NO_TOKEN}).encode()]

    return answer


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingWSGIServer):
    """prometheus_client's own starter listens before a check could be put in front of its application."""

    def __init__(self, host: str, port: int, application: WSGIApplication) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__((str(address[0]), port), _QuietHandler)
        self.set_app(application)


class PipelineCollector(Collector):
    def __init__(self, get_status: Callable[[], Status], name: str = MAIN) -> None:
        self._get_status, self._name = get_status, name

    def collect(self) -> Iterator[Metric]:
        return of_model(self._name, self._families(self._get_status()))

    def _families(self, status: Status) -> Iterator[Metric]:
        yield from _flow(status)
        yield _families.gauge("table_ids", "IDs that have a row of their own.", status.table.ids)
        yield _families.gauge("table_capacity_ids", "IDs that fit in [table] memory_mb.", status.table.capacity)
        yield from _snapshots(status.snapshots)
        if status.history:
            yield from _history(status.history)
        if status.ranks:
            yield from _ranks(status.ranks)
        if join := status.source.join:
            yield _families.gauge("join_waiting_clicks", "Clicks whose impression is not read.", join.waiting_clicks)
            yield _families.gauge("join_clicks_silent", "1 while the click topic is silent.", join.clicks_silent)
            yield _families.gauge(
                "join_lateness_seconds", "How long the join waits past a window for clicks.", join.lateness_seconds
            )
        if status.conversions:
            is_up = status.source.conversions_fault is None
            yield _families.gauge("conversions_up", "1 while the topic of conversions can be read.", is_up)


def _flow(status: Status) -> Iterator[Metric]:
    source = status.source
    stages: dict[str, float] = {stage: status.stage_seconds.get(stage, 0) for stage in get_args(Stage)}
    yield _families.gauge("broker_up", "1 while the broker answers.", source.broker_up)
    yield _families.gauge("registry_up", "1 unless the learner waits for a schema.", source.registry_up)
    yield _families.gauge("dead_letters_up", "1 while the dead-letter topic takes letters.", source.dead_letters_up)
    yield _families.gauge(
        "blocked_partitions", "Partitions that wait behind an open transaction.", source.blocked_partitions
    )
    yield _families.gauge("blocked_seconds", "The longest that one of them has stood still.", source.blocked_seconds)
    yield _families.gauge("lag_messages", "Messages on the topic that are not read yet.", source.lag_messages)
    yield _families.gauge("lag_seconds", "How far behind the end of the topic the learner reads.", source.lag_seconds)
    yield _families.gauge("events_per_second", "Events over the last few seconds.", status.events_per_second)
    yield _families.counter("stage_seconds", "Time in each stage; read includes waiting.", stages, ("stage",))
    yield _families.counter("skipped_steps", "Steps that were not finite, and so not applied.", status.skipped_steps)


def _snapshots(snapshots: SnapshotStatus) -> Iterator[Metric]:
    written = dict.fromkeys(get_args(ExportKind), 0) | snapshots.written
    yield _families.gauge("snapshot_version", "The newest version written.", snapshots.version)
    yield _families.gauge("published_version", "The newest version that passed the gate.", snapshots.published_version)
    yield _families.gauge(
        "checkpoint_timestamp_seconds", "When the last checkpoint was made.", snapshots.checkpoint_time
    )
    yield _families.counter("snapshots", "Snapshots written.", written, ("kind",))
    yield _families.counter("snapshot_bytes", "Bytes written to the store.", snapshots.written_bytes)
    yield _families.counter("snapshots_held_back", "Snapshots that the gate did not publish.", snapshots.held_back)
    yield _families.counter("snapshot_failures", "Snapshots that could not be written.", snapshots.failures)


def _history(history: HistoryStatus) -> Iterator[Metric]:
    gauge, counter = _families.gauge, _families.counter
    yield gauge("history_rows", "Values and combinations that have counts.", history.rows)
    yield gauge("history_capacity_rows", "Those that fit in [table] history_mb.", history.capacity)
    yield counter("history_evictions", "Those that have lost their counts.", history.evicted)
    yield gauge("history_waiting_events", "Events that wait out the delay.", history.waiting_events)
    yield gauge("history_capacity_events", "Events that have room to wait.", history.waiting_capacity)
    yield counter("history_uncounted_events", "Events that found no room to wait.", history.uncounted_events)
    yield gauge("history_delay_seconds", "How stale the learner sees the counts.", history.delay_seconds)


def _ranks(ranks: tuple[RankStatus, ...]) -> Iterator[Metric]:
    for family, name, meaning, key in (
        (_families.gauge, "table_ids", "IDs whose row this rank holds.", "ids"),
        (_families.gauge, "table_capacity_ids", "IDs that fit in its [table] memory_mb.", "capacity"),
        (
            _families.counter,
            "waiting_seconds",
            "Time in which it waited, within a step, for the others.",
            "waiting_seconds",
        ),
    ):
        yield family(
            f"rank_{name}", meaning, {str(rank): getattr(each, key) for rank, each in enumerate(ranks)}, ("rank",)
        )
