"""Keeps the cache in step with the store. It runs in the supervisor, so a slow store never delays a request."""

import logging
import threading
import time
from typing import NamedTuple

from msgspec.structs import replace

from model.errors import Failure
from service.http.cache import Cache, Offer
from stream.status import Status
from stream.store.catalog import Catalog
from stream.store.errors import Damaged, Unreachable
from stream.store.manifest import Manifest
from stream.store.store import Store
from stream.store.watch import Watch

logger = logging.getLogger(__name__)

# A damaged file may be put right, so it is read again: after this long, and for at most this share of the time.
_RETRY_SECONDS, _RETRY_SHARE = 2.0, 0.05
_PATIENCE_SECONDS = 5.0  # a client for S3 goes on trying for minutes before it fails


class _Damage(NamedTuple):
    cause: str
    retry_at: float


class SnapshotMirror:
    def __init__(self, watch: Watch, cache: Cache) -> None:
        self._watch, self._store, self._cache = watch, watch.store, cache
        self._offer = Offer()
        self._offered: Manifest | None = None
        self._damage: dict[str, _Damage] = {}  # by folder
        self._reported: set[str] = set()

    def refresh(self) -> None:
        """Offers the workers the best whole snapshot."""
        try:
            catalog = self._look()
            if self._offered and not catalog.versions:
                raise Unreachable(f"the store {self._store.url} is gone or empty; the model in service stays")
            self._choose(catalog)
        except Unreachable:
            self._report_store_down()
            raise
        except OSError as error:
            raise Failure(f"{error}. Set TMPDIR to a folder with room for the snapshots") from error

    def _look(self) -> Catalog:
        overdue = threading.Timer(_PATIENCE_SECONDS, self._report_store_down)
        overdue.start()
        try:
            return self._watch.catalog()
        finally:
            overdue.cancel()
            overdue.join()

    def _report_store_down(self) -> None:
        self._publish(replace(self._offer, store_up=False))

    def _choose(self, catalog: Catalog) -> None:
        chain, offered, causes = self._offer.chain, self._offered, []
        for manifest in catalog.candidates():
            if not self._improves(manifest, catalog.pinned):
                break
            try:
                chain, offered = self._fetch(catalog.chain(manifest)), manifest
                break
            except Damaged as damage:
                causes.append(str(damage))
        unreadable = sum(version > (offered.version if offered else 0) for version in catalog.unreadable)
        self._publish(Offer(chain, catalog.pinned, store_up=True, damaged=len(causes) + unreadable))
        self._offered = offered
        self._cache.keep_only(set(chain))

        folders = {manifest.folder for manifest in catalog.manifests.values()}
        self._damage = {folder: damage for folder, damage in self._damage.items() if folder in folders}
        outcome = f"Falling back to snapshot {offered.version}" if offered else "No whole snapshot to serve"
        for cause in sorted(set(causes) - self._reported):
            logger.warning("%s: %s", outcome, cause)
        self._reported = set(causes)

    def _improves(self, manifest: Manifest, pinned: int | None) -> bool:
        """What is in service was verified, so losing its files from the store is no reason to go back."""
        offered = self._offered
        if offered is None:
            return True
        if manifest.folder == offered.folder:
            return False
        if manifest.version == pinned:
            return True
        may_stay = offered.version == pinned or (offered.published and (pinned is None or offered.version < pinned))
        # A store that was emptied counts from 1 again.
        return not may_stay or manifest.version > offered.version or manifest.created > offered.created

    def _fetch(self, chain: list[Manifest]) -> tuple[str, ...]:
        names = tuple(link.folder for link in chain)
        for name in names:
            if (known := self._damage.get(name)) and time.monotonic() < known.retry_at:
                raise Damaged(known.cause)
        self._cache.keep_only({*self._offer.chain, *names})
        started = time.monotonic()
        for link in chain:
            try:
                self._cache.add(self._store, link)
            except Damaged as damage:
                now = time.monotonic()
                pause = max(_RETRY_SECONDS, (now - started) / _RETRY_SHARE)
                self._damage[link.folder] = _Damage(str(damage), now + pause)
                raise
        return names

    def _publish(self, offer: Offer) -> None:
        if offer != self._offer:
            self._cache.write_offer(offer)
            self._offer = offer


class StatusMirror:
    """Workers read one copy of the learner's status, so its counters never run backwards between two of them."""

    def __init__(self, store: Store, cache: Cache, watch: Watch) -> None:
        self._store, self._cache, self._watch = store, cache, watch
        self._status: Status | None = None

    def refresh(self) -> None:
        status = self._store.read_status()
        if status and status != self._status:
            self._cache.write_status(status)
            self._status = status
            self._watch.expect(status.snapshots.version)
