"""Keeps the cache in step with the store. It runs apart from the scoring, so a slow store never delays a request."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from itertools import count, filterfalse
from typing import NamedTuple

from msgspec.structs import replace

from onnstream.model.errors import Failure
from onnstream.stream.following.cache import Cache, Offer
from onnstream.stream.following.health import SNAPSHOTS, STATUS
from onnstream.stream.status import Status
from onnstream.stream.store.catalog import Catalog, Milestone
from onnstream.stream.store.errors import Damaged, DamagedOrder, Unreachable
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.roster import ONLY_MAIN, Models, Roster
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.standings import standings
from onnstream.stream.store.watch import Watch

logger = logging.getLogger(__name__)

# A damaged file may be put right, so it is read again: after this long, and for at most this share of the time.
_RETRY_SECONDS, _RETRY_SHARE = 2.0, 0.05
_PATIENCE_SECONDS = 5.0  # a client for S3 goes on trying for minutes before it fails
_LOOKS_BETWEEN_ROSTERS, _STANDINGS_SECONDS = 2, 5.0
# By a model's URL. Two mirrors of one model take turns, so that the later one borrows what the other has fetched.
_fetching: dict[str, threading.Lock] = defaultdict(threading.Lock)
os.register_at_fork(after_in_child=_fetching.clear)  # the thread that holds one is not forked


class _Damage(NamedTuple):
    cause: str
    retry_at: float


class SnapshotMirror:
    """Follows the model in service. After a promotion the old one is offered until the new one has been fetched."""

    def __init__(self, watch: Watch, cache: Cache) -> None:
        self._watch, self._store, self._cache = watch, watch.store, cache
        self._roster, self._looks = Roster(watch.store.url), count()
        self.models = ONLY_MAIN
        self._knows_model = False  # whether the roster has ever said which is in service
        self._roster_damage: str | None = None
        self.offered_name = MAIN
        self.catalog: tuple[str, Catalog] | None = None  # at the last look, with its model's name
        self._offer, self._is_removed = Offer(), False
        self._subject = f'The model "{cache.listed}": ' if cache.listed else ""  # of a line in the log
        self._offered: Manifest | None = None
        self._copied: list[Manifest] = []  # the chain on offer
        self._damage: dict[str, _Damage] = {}  # by folder
        self._reported: set[str] = set()

    def refresh(self, *, may_be_slow: bool = False) -> None:
        """Offers the best whole snapshot. Unless the store may be slow, a timer's thread reports that it is."""
        with self._cache.attempt(SNAPSHOTS):
            try:
                with nullcontext() if may_be_slow else self._reporting_slowness():
                    catalog = self._look()
                if self._offered and not catalog.versions:
                    self._miss_snapshots()
                self.catalog = self.models.serving, catalog
                self._choose(catalog)
            except Unreachable:  # what has arrived is kept for the next attempt
                self._report_store_down()
                raise
            except Exception:
                with suppress(OSError):
                    self._cache.keep_only(set(self._offer.chain))
                raise

    def _miss_snapshots(self) -> None:
        raise Unreachable(f"the store {self._store.url} is gone or empty; the model in service stays")

    @contextmanager
    def _reporting_slowness(self) -> Iterator[None]:
        overdue = threading.Timer(_PATIENCE_SECONDS, self._report_store_slow)
        overdue.start()
        try:
            yield
        finally:
            overdue.cancel()
            overdue.join()

    def _look(self) -> Catalog:
        if next(self._looks) % _LOOKS_BETWEEN_ROSTERS == 0 or not self._knows_model:
            self._look_around()
        return self._watch.catalog()

    def _look_around(self) -> None:
        """For what the model's own catalog does not show: here, a promotion."""
        try:
            models, self._roster_damage = self._roster.read(), None
        except DamagedOrder as damage:
            self._roster_damage = str(damage)
            return
        if models.serving != self.models.serving:
            store = self._roster.store_of(models.serving)
            if self._offer.chain and not store.catalog().versions:  # a store that has gone reads as `main` alone
                return
            self._store, self._offered = store, None
            self._watch.turn_to(store)
        self.models, self._knows_model = models, True

    def _report_store_down(self) -> None:
        self._publish(replace(self._offer, store_up=False))

    def _report_store_slow(self) -> None:
        try:
            with self._cache.explaining():
                self._report_store_down()
        except Failure as error:
            self._cache.health.fail(SNAPSHOTS, error)

    def _choose(self, catalog: Catalog) -> None:
        links, offered, causes = self._copied, self._offered, []
        for manifest in catalog.candidates() if self._knows_model else ():
            if not self._improves(manifest, catalog.ceiling):
                break
            try:
                links, offered = self._fetch(catalog.chain(manifest)), manifest
                break
            except Damaged as damage:
                causes.append(str(damage))
        if offered and not all(map(self._cache.has, links)):  # a new worker would need them
            with suppress(Damaged):
                self._fetch(links)
        chain = tuple(link.folder for link in links)
        unreadable = sum(version > (offered.version if offered else 0) for version in catalog.unreadable)
        if offered:
            self.offered_name = self.models.serving
        name = self._cache.listed or (self.offered_name if self.models.others else None)
        pinned = self._offer.pinned if catalog.pin_damage else catalog.pinned
        orders = self._note_damaged_orders(catalog)
        offer = Offer(chain, pinned, store_up=True, damaged=len(causes) + unreadable, damaged_orders=orders, name=name)
        self._publish(replace(offer, is_removed=self._is_removed and not chain))
        self._offered, self._copied = offered, links
        self._cache.keep_only(set(chain))

        folders = {manifest.folder for manifest in catalog.manifests.values()}
        self._damage = {folder: damage for folder, damage in self._damage.items() if folder in folders}
        outcome = f"Falling back to snapshot {offered.version}" if offered else "No whole snapshot to serve"
        for cause in sorted(set(causes) - self._reported):
            logger.warning("%s%s: %s", self._subject, outcome, cause)
        self._reported = set(causes)

    def _note_damaged_orders(self, catalog: Catalog) -> tuple[str, ...]:
        causes = tuple(cause for cause in (self._roster_damage, catalog.pin_damage) if cause)
        for cause in causes:
            if cause not in self._offer.damaged_orders:
                outcome = "Keeping the model in service" if self._offer.chain else "Serving nothing"
                logger.error("%s%s: %s", self._subject, outcome, cause)
        return causes

    def _improves(self, manifest: Manifest, ceiling: int | None) -> bool:
        """What is in service was verified, so losing its files from the store is no reason to go back."""
        offered = self._offered
        if offered is None:
            return True
        if manifest.folder == offered.folder:
            return False
        if manifest.version == ceiling:
            return True
        may_stay = offered.version == ceiling or (offered.published and (ceiling is None or offered.version < ceiling))
        # A store that was emptied counts from 1 again.
        return not may_stay or manifest.version > offered.version or manifest.created > offered.created

    def _fetch(self, chain: list[Manifest]) -> list[Manifest]:
        names = tuple(link.folder for link in chain)
        for name in names:
            if (known := self._damage.get(name)) and time.monotonic() < known.retry_at:
                raise Damaged(known.cause)
        self._cache.health.fall_behind(SNAPSHOTS)
        self._cache.keep_only({*self._offer.chain, *names})
        with _fetching[self._store.url]:
            self._copy(chain)
        return chain

    def _copy(self, chain: list[Manifest]) -> None:
        for link in filterfalse(self._cache.has, chain):
            self._cache.borrow(link)
        self._cache.require_room(chain)
        started = time.monotonic()
        for link in chain:
            try:
                self._cache.add(self._store, link)
            except Damaged as damage:
                now = time.monotonic()
                pause = max(_RETRY_SECONDS, (now - started) / _RETRY_SHARE)
                self._damage[link.folder] = _Damage(str(damage), now + pause)
                raise

    def _publish(self, offer: Offer) -> None:
        if offer != self._offer or not self._cache.has_note("offer"):
            self._cache.write_offer(offer)
            self._offer = offer


class ListedMirror(SnapshotMirror):
    """Follows the model that its cache is named for, whichever is in service."""

    def __init__(self, url: str, cache: Cache) -> None:
        assert cache.listed
        roster = Roster(url)
        super().__init__(Watch(roster.store_of(cache.listed)), cache)
        self._roster, self._name, self._knows_model = roster, cache.listed, True

    def _look_around(self) -> None:
        """No StatusMirror reads this model's status, which alone shows a snapshot after a gap in the versions."""
        status = self._store.read_status()
        self._watch.expect(status.snapshots.version if status else None)

    def _miss_snapshots(self) -> None:
        if not self._roster.has_removed(self._name):
            raise Unreachable(f"the store {self._store.url} is gone or empty; the loaded snapshot stays")
        logger.warning('The model "%s" was removed from the store, so it gives no more scores', self._name)
        self._offered, self._copied, self._is_removed = None, [], True


class StatusMirror:
    """Workers read one copy of the learner's status, so its counters never run backwards between two of them."""

    def __init__(self, url: str, cache: Cache, watch: Watch, snapshots: SnapshotMirror) -> None:
        self._store_of = lru_cache(Roster(url).store_of)
        self._cache, self._watch, self._snapshots = cache, watch, snapshots
        self._status: tuple[str, Status | None] = MAIN, None
        self._milestones: tuple[str, list[Milestone]] | None = None
        self._compared: tuple[Models, float] = ONLY_MAIN, 0.0  # and when

    def refresh(self) -> None:
        name = self._snapshots.offered_name
        status = self._store_of(name).read_status()
        is_new = (name, status) != self._status or not self._cache.has_note("status")
        with self._cache.attempt(STATUS):
            if (status or name != self._status[0]) and is_new:
                self._watch.expect(status.snapshots.version if status else None)
                self._cache.write_status(name, status)
                self._status = name, status
            if seen := self._snapshots.catalog:
                milestones = seen[0], seen[1].milestones()
                if milestones != self._milestones or not self._cache.has_note("milestones"):
                    self._cache.write_milestones(*milestones)
                    self._milestones = milestones

    def compare_models(self) -> None:
        """Apart from `refresh`, so that no trouble with a shadow's files delays the status of the model in service."""
        models, (before, when) = self._snapshots.models, self._compared
        if models != before or (models.others and time.monotonic() - when > _STANDINGS_SECONDS):
            stores = {name: self._store_of(name) for name in models.names}
            with self._cache.explaining():
                self._cache.write_standings(standings(stores, models.serving) if models.others else [])
            self._compared = models, time.monotonic()
