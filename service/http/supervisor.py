"""The main process of `serve`: it owns the port and the cache, follows the store, and keeps the workers running."""

import ctypes
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import MutableSequence
from multiprocessing.process import BaseProcess
from typing import cast

from model.errors import Failure
from model.settings import LimitSettings
from model.threads import available_cpus
from service.http.cache import Cache, private_cache
from service.http.mirror import SnapshotMirror, StatusMirror
from service.http.polling import poll
from service.http.settings import ServeSettings
from service.http.worker import DRAIN_SECONDS, Worker
from stream.store.store import Store

logger = logging.getLogger(__name__)

_STORE_SECONDS = 0.25
_STATUS_SECONDS = 0.5
_WORKER_SECONDS = 0.2
_spawn = multiprocessing.get_context("spawn")


def run_server(settings: ServeSettings, limits: LimitSettings, store_url: str, stopping: threading.Event) -> None:
    with private_cache() as cache:
        # Each has a thread and a Store of its own, so that the loss stays live during a long download.
        snapshots, status = SnapshotMirror(Store(store_url), cache), StatusMirror(Store(store_url), cache)
        with _listen(settings) as listener:
            poll("follow the store", snapshots.refresh, _STORE_SECONDS, stopping)
            poll("read the learner's status", status.refresh, _STATUS_SECONDS, stopping)
            logger.info("Following the store %s. /predict answers 503 until it has a published snapshot", store_url)
            _set_worker_environment(settings, cache)
            loaded = cast(MutableSequence[bool], _spawn.RawArray(ctypes.c_bool, settings.workers))
            _supervise(Worker(settings, limits, cache, listener, loaded), stopping)


def _listen(settings: ServeSettings) -> socket.socket:
    is_ipv6 = ":" in settings.host
    place = f"[{settings.host}]:{settings.port}" if is_ipv6 else f"{settings.host}:{settings.port}"
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
        )
    except (OSError, TypeError) as error:  # TypeError: a host that cannot be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Failure(f"cannot listen on {place}: {cause}. Choose another [serve] port or host") from error
    if not settings.tokens and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            "Listening beyond loopback with no token: anyone who can reach %s can use the model. Set [serve] tokens",
            place,
        )
    logger.info("Listening on http://%s", place)
    return listener


def _set_worker_environment(settings: ServeSettings, cache: Cache) -> None:
    """These libraries read their settings once, as they are imported, and then apply them to every thread."""
    threads = max(1, min(settings.threads, available_cpus() // settings.workers))
    for library in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(cache.metrics_folder)


def _supervise(worker: Worker, stopping: threading.Event) -> None:
    processes = [_start(worker, slot) for slot in range(worker.settings.workers)]
    try:
        while not stopping.wait(_WORKER_SECONDS):
            for slot, process in enumerate(processes):
                if process.exitcode is None:
                    continue
                if process.exitcode > 0:  # its own error, which another would meet too
                    raise Failure(f"a worker failed with status {process.exitcode}; its error is above")
                logger.warning("Worker %d ended with status %d; starting another", process.pid, process.exitcode)
                processes[slot] = _start(worker, slot)
    finally:
        stopping.set()
        worker.listener.close()  # or new callers would queue on it, with no one to answer
        _drain(processes)


def _start(worker: Worker, slot: int) -> BaseProcess:
    process = _spawn.Process(target=worker.run, args=(slot,), daemon=True)
    # Ctrl-C reaches the whole process group. Inherited, this keeps it from a worker that is still importing.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    return process


def _drain(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + DRAIN_SECONDS + 2
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
