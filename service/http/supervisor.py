"""The main process of `serve`: it owns the port and the cache, follows the store, and keeps the workers running."""

import errno
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure
from onnstream.service.http.pool import Pool
from onnstream.service.http.settings import ServeSettings
from onnstream.service.http.worker import Worker
from onnstream.stream.following.cache import private_cache
from onnstream.stream.following.mirror import ListedMirror, SnapshotMirror, StatusMirror
from onnstream.stream.following.polling import poll
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch

logger = logging.getLogger(__name__)


def run_server(settings: ServeSettings, limits: LimitSettings, store_url: str, stopping: threading.Event) -> None:
    with private_cache() as cache:
        watch = Watch(Store(store_url))
        seconds = settings.poll_seconds or watch.default_seconds
        # Each has a thread and a Store of its own, so that the loss stays live during a long download.
        snapshots = SnapshotMirror(watch, cache)
        status = StatusMirror(store_url, cache, watch, snapshots)
        listed = [cache.for_listed(name) for name in settings.models]
        with _listen(settings) as listener, _listen_locally(settings.socket) as local:
            poll("follow the store", snapshots.refresh, seconds, stopping, watch.stale)
            poll("read the learner's status", status.refresh, seconds, stopping)
            poll("compare the store's models", status.compare_models, seconds, stopping)
            for own in listed:
                poll(f'follow the model "{own.listed}"', ListedMirror(store_url, own).refresh, seconds, stopping)
            logger.info("Following the store %s. /predict answers 503 until it has a published snapshot", store_url)
            Pool(Worker(settings, limits, cache, [listener, *local], listed)).run(stopping)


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
        logger.warning("Listening beyond loopback with no token: anyone can use the model. Set [serve] tokens")
    logger.info("Listening on http://%s", place)
    return listener


@contextmanager
def _listen_locally(path: Path | None) -> Iterator[list[socket.socket]]:
    if path is None:
        yield []
        return
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if _is_abandoned(path):
                path.unlink()
            listener.bind(str(path))
        except OSError as error:
            raise Failure(
                f"cannot listen on {path}: {error.strerror or error}. Choose another [serve] socket"
            ) from error
        listener.listen()
        own = path.stat()
        logger.info("Listening on the socket %s", path)
        try:
            yield [listener]
        finally:
            with suppress(OSError):
                if os.path.samestat(own, path.stat()):  # a successor may have taken the path while this one drained
                    path.unlink()


def _is_abandoned(path: Path) -> bool:
    """As a killed server leaves its socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED
