"""The server's /metrics. Each worker keeps its counts in the cache's files, and any of them adds all up."""

import os
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Literal, Protocol, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from onnstream.service.http.model_info import ModelInfo
from onnstream.service.metrics.families import Families
from onnstream.service.metrics.status import StatusCollector
from onnstream.stream.following.cache import Cache
from onnstream.stream.store.standings import ModelStanding, OutputStanding


class _BulkHistogram(Histogram):
    def observe_all(self, amounts: list[float]) -> None:
        """Writes a bucket once for each run of amounts in it, since a write to a worker's file takes microseconds."""
        self._sum.inc(sum(amounts))
        for bucket, alike in groupby(amounts, partial(bisect_left, self._upper_bounds)):
            self._buckets[bucket].inc(len([*alike]))


_REQUESTS = Counter(
    "onnstream_predict_requests", "Requests to /predict, /choose and their batches, by status.", ["code"], registry=None
)
REQUESTS = {code: _REQUESTS.labels(code) for code in (200, 400, 401, 413, 415, 422, 429, 500, 503)}
_BATCHED = Counter(
    "onnstream_predict_batched_requests", "Requests inside answered batches, by status code.", ["code"], registry=None
)
BATCHED = {code: _BATCHED.labels(code) for code in (200, 400, 413, 422, 503)}
SECONDS = _BulkHistogram(
    "onnstream_predict_seconds",
    "Time from a request's headers to its scores, queueing included. Refused requests are left out.",
    buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5),
    registry=None,
)
GATHERED = Counter(
    "onnstream_predict_gathered_requests", "Requests that waited together, and were scored together.", registry=None
)
CANDIDATES = Counter("onnstream_predict_candidates", "Rows scored.", registry=None)
RELOADS = Counter(
    "onnstream_model_reloads", "Snapshots of the model in service taken up, by each worker.", registry=None
)

DropReason = Literal["silent", "slow_request", "unread_answer", "large_headers", "too_many", "too_many_bytes"]
_DROPPED = Counter("onnstream_http_dropped_connections", "Connections closed at a limit.", ["reason"], registry=None)
DROPPED_CONNECTIONS = {reason: _DROPPED.labels(reason) for reason in get_args(DropReason)}


_ROOM_BYTES = 256 << 10  # for some thousand series


def count_answers(starts: list[float]) -> None:
    """Takes `time.perf_counter()` at each request's headers."""
    now = time.perf_counter()
    REQUESTS[200].inc(len(starts))
    SECONDS.observe_all([now - started for started in starts])


def reserve_room(cache: Cache) -> None:
    """A worker's files of counts are sparse and mapped, so on a full disk a new series would end it with SIGBUS."""
    for path in cache.metrics_folder.glob(f"*_{os.getpid()}.db") if hasattr(os, "posix_fallocate") else ():
        with suppress(OSError), path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _ROOM_BYTES)


class _ModelCollector(Collector):
    def __init__(self, cache: Cache, get_model_info: Callable[[], ModelInfo | None]) -> None:
        self._cache, self._get_model_info = cache, get_model_info

    def collect(self) -> Iterator[Metric]:
        model, store = Families("onnstream_model"), Families("onnstream_store")
        info, offer = self._get_model_info(), self._cache.read_offer()
        is_up = bool(offer.store_up) and not offer.fault
        yield store.gauge("up", "1 while this server can take snapshots from the store.", is_up)
        yield model.gauge("local_fault", "1 while a fault on this machine keeps it from that.", bool(offer.fault))
        behind = self._cache.health.behind_seconds
        yield model.gauge("behind_seconds", "How long a snapshot has waited to be taken up.", behind)
        yield store.gauge("damaged_snapshots", "Damaged snapshots that would otherwise be served.", offer.damaged)
        yield store.gauge("damaged_orders", "Damaged orders that leave open what to serve.", len(offer.damaged_orders))
        yield model.gauge("loaded", "1 once a model is in service.", info is not None)
        if info:
            yield model.gauge("version", "The snapshot in service.", info.version)
            yield model.gauge("age_seconds", "Time since the snapshot in service was written.", info.age_seconds)
            yield model.gauge("ids", "IDs that have a row of their own in the model in service.", info.ids)
            yield model.gauge("pinned", "1 while a pin holds the model still.", info.pinned)
        if standings := self._cache.read_standings():
            yield from _shadows(standings)


class ListedModel(Protocol):
    cache: Cache

    def model_info(self) -> ModelInfo | None: ...


class _ListedCollector(Collector):
    """These have names of their own, so that a query on the model in service goes on finding one series."""

    def __init__(self, models: Iterable[ListedModel]) -> None:
        self._models = list(models)

    def collect(self) -> Iterator[Metric]:
        caches = {each.cache.listed: each.cache for each in self._models}
        offers = {name: cache.read_offer() for name, cache in caches.items()}
        infos = {each.cache.listed: info for each in self._models if (info := each.model_info())}
        for name, meaning, values in (
            ("loaded", "1 while a request can ask it by name.", {name: name in infos for name in caches}),
            ("version", "Its snapshot.", {name: info.version for name, info in infos.items()}),
            ("age_seconds", "Time since that was written.", {name: info.age_seconds for name, info in infos.items()}),
            ("pinned", "1 while a pin holds it still.", {name: info.pinned for name, info in infos.items()}),
            (
                "behind_seconds",
                "How long a snapshot of it has waited to be taken up.",
                {name: cache.health.behind_seconds for name, cache in caches.items()},
            ),
            (
                "damaged",
                "Its damaged snapshots that would otherwise be served, and its damaged orders.",
                {name: offer.damaged + len(offer.damaged_orders) for name, offer in offers.items()},
            ),
        ):
            if values:
                yield Families("onnstream_listed_model").gauge(name, meaning, values, ("name",))


def _shadows(standings: list[ModelStanding]) -> Iterator[Metric]:
    shadow, now = Families("onnstream_shadow"), time.time()
    for name, meaning, values in (
        ("serving", "1 for the model in service.", {each.name: each.serving for each in standings}),
        ("events", "Events that each model has learned.", {each.name: each.events for each in standings}),
        (
            "held",
            "1 while something keeps its published model still.",
            {each.name: bool(each.holds) for each in standings},
        ),
        (
            "age_seconds",
            "Time since its learner reported.",
            {each.name: each.reported and now - each.reported for each in standings},
        ),
    ):
        yield shadow.gauge(name, meaning, values, ("name",))
    for output in standings[0].outputs:
        families = shadow if output == "ctr" else Families(f"onnstream_shadow_{output}")
        yield from _comparisons(families, {each.name: each.outputs[output] for each in standings})


def _comparisons(shadow: Families, outputs: dict[str, OutputStanding]) -> Iterator[Metric]:
    results = {name: each.result for name, each in outputs.items() if each.result}
    for name, meaning, values in (
        ("calibration", "Predicted over observed.", {name: each.calibration for name, each in outputs.items()}),
        ("shared_events", "Events on which it is compared.", {name: each.events for name, each in results.items()}),
        (
            "logloss_difference",
            "Its logloss less that of the model in service.",
            {name: each.logloss_difference for name, each in results.items()},
        ),
        (
            "logloss_difference_low",
            "The low end of the 95 % interval. Above 0, it is worse.",
            {name: each.interval[0] for name, each in results.items()},
        ),
        (
            "logloss_difference_high",
            "The high end. Under 0, it is better.",
            {name: each.interval[1] for name, each in results.items()},
        ),
    ):
        yield shadow.gauge(name, meaning, values, ("name",))


def server_registry(
    cache: Cache, get_model_info: Callable[[], ModelInfo | None], listed: Iterable[ListedModel]
) -> CollectorRegistry:
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(cache.metrics_folder))
    registry.register(_ModelCollector(cache, get_model_info))
    registry.register(_ListedCollector(listed))
    registry.register(StatusCollector(cache.read_status, "onnstream_progressive"))
    return registry
