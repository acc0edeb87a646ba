"""Follows a store with few listings, since S3 charges over twelve times as much for one as for a read.

It asks after the very files that a learner or an operator writes, and keeps no marker of its own. So it follows a
learner that is killed at any step, and an order that is removed by hand.
"""

import threading

from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.settings import S3_SCHEME
from onnstream.stream.store.store import Store

_LOOKS_BETWEEN_CHECKS = 3  # that the newest manifest is still there
_LOOKS_BETWEEN_LISTINGS = 120  # for what nothing else shows, such as an old manifest that is put right


class Watch:
    """One thread calls `catalog`, and any may call `expect`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.stale = threading.Event()  # set while the next look is sure to list
        self._listing_is_free = not store.url.startswith(S3_SCHEME)
        self._catalog: Catalog | None = None
        self._versions: list[int] = []
        self._newest = 0  # outlives an empty catalog, so that a store which comes back is noticed
        self._looks = 0
        self._expected: int | None = None

    @property
    def default_seconds(self) -> float:
        """The pause between looks."""
        return 0.25 if self._listing_is_free else 1.0

    def catalog(self) -> Catalog:
        self._looks += 1
        known, self._catalog = self._catalog, None  # after a failure, the next look starts afresh
        if known is None or self._must_list() or self._has_changed(known):
            self.stale.clear()
            known, self._looks = self.store.catalog(), 0
            self._versions = known.versions
            self._newest = max(self._versions, default=self._newest)
        self._catalog = known
        return known

    def turn_to(self, store: Store) -> None:
        """Follows another model of the same store."""
        self.store, self._catalog, self._versions, self._newest = store, None, [], 0

    def expect(self, version: int | None) -> None:
        """Takes the newest version in the learner's status. After a gap in the versions, only that shows it."""
        if version not in (None, self._expected, *self._versions):
            self.stale.set()
        self._expected = version

    def _must_list(self) -> bool:
        return self._listing_is_free or self.stale.is_set() or self._looks >= _LOOKS_BETWEEN_LISTINGS

    def _has_changed(self, known: Catalog) -> bool:
        store = self.store
        if store.manifest_changed(max(self._versions, default=0) + 1):
            return True
        if store.read_pin() != (known.pinned, known.unreadable_pin):
            return True
        return bool(self._newest) and self._looks % _LOOKS_BETWEEN_CHECKS == 0 and store.manifest_changed(self._newest)
