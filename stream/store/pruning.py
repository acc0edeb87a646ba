"""Deletes what nothing needs: deltas soon, and checkpoints ever more thinly with age."""

from collections.abc import Sequence
from contextlib import suppress

from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.errors import Damaged, DamagedOrder, NewerFormat
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.orders import Order, Pin, Rewind
from onnstream.stream.store.store import Store

_NEWEST_SNAPSHOTS = 10
_NEWEST_CHECKPOINTS = 4
_HOUR = 3600


class Pruner:
    def __init__(self, store: Store, keep_days: int) -> None:
        self._store, self._keep_days = store, keep_days
        self._newest_at_damage: dict[tuple[type[Order], object], int] = {}  # by order, and its file's stamp

    def prune(self) -> None:
        store, catalog = self._store, self._store.catalog()
        kept = versions_to_keep(catalog, self._keep_days) | self._ordered(catalog)
        # Newest first, and manifests before data: wherever this is cut short, each snapshot that is left is whole.
        for version in sorted(set(catalog.versions) - kept, reverse=True):
            store.remove_manifest(version)
        newest = max(catalog.versions, default=0)
        for folder, version in store.folders().items():
            manifest = catalog.manifests.get(version)
            if manifest and manifest.folder == folder:
                if version not in kept:
                    store.remove_folder(folder)
            elif version <= newest and (version not in kept or manifest):  # with a manifest, it has lost a race
                store.remove_stray_folder(folder, version)
        if kept <= catalog.manifests.keys():  # one that is unreadable may be mended, and know anything
            store.erasures.remove_spent([catalog.manifests[version] for version in kept])

    def _ordered(self, catalog: Catalog) -> set[int]:
        """The checkpoint of a rewind, and all that a damaged order may have named."""
        kept = self._older_than_damage(Pin, catalog) if catalog.pin_damage else set()
        try:
            rewind = self._store.read_rewind(catalog)
        except DamagedOrder:
            return kept | self._older_than_damage(Rewind, catalog)
        return kept | {rewind.version} if rewind else kept

    def _older_than_damage(self, kind: type[Order], catalog: Catalog) -> set[int]:
        """No order names a snapshot that came after it. Those are pruned as ever, or the disk would fill."""
        file = kind, self._store.order_stamp(kind)
        newest = self._newest_at_damage.setdefault(file, max(catalog.versions, default=0))
        return {version for version in catalog.versions if version <= newest}


def remove_provisional(store: Store, written: Sequence[Manifest], last: Manifest | None) -> None:
    """Of a run that saves only at its end: all if it failed, and otherwise what its last checkpoint doesn't rely on."""
    catalog = store.catalog()
    kept = {each.version for each in (last, *catalog.followed()[:1], *_before_trip(catalog))} if last else set()
    for manifest in reversed(written):
        if manifest.version not in kept:
            store.remove_manifest(manifest.version)
            store.remove_folder(manifest.folder)


def versions_to_keep(catalog: Catalog, keep_days: int) -> set[int]:
    newest = catalog.versions[-_NEWEST_SNAPSHOTS:]
    wanted = [
        *(catalog.manifests[version] for version in newest if version in catalog.manifests),
        *_with_fallback(catalog, catalog.followed()),
        *_with_fallback(catalog, catalog.candidates()),
        *_thinned(catalog.checkpoints(), keep_days),
        *_before_trip(catalog),
    ]
    return {
        *newest,
        *(version for version, damage in catalog.unreadable.items() if isinstance(damage, NewerFormat)),
        *(link.version for manifest in wanted for link in _chain(catalog, manifest)),
    }


def _before_trip(catalog: Catalog) -> list[Manifest]:
    """`accept` goes back to it, to learn what an open breaker has skipped."""
    _, opened_at = next((checkpoint.breaker for checkpoint in catalog.checkpoints()), (0, None))
    return [] if opened_at is None else list(filter(None, [catalog.before_trip(opened_at)]))


def _with_fallback(catalog: Catalog, best_first: list[Manifest]) -> list[Manifest]:
    """The best snapshot, and the best that shares no file with it."""
    by_base: dict[int, Manifest] = {}
    for manifest in best_first:
        if chain := _chain(catalog, manifest):
            by_base.setdefault(chain[0].version, manifest)
        if len(by_base) == 2:
            break
    return list(by_base.values())


def _thinned(newest_first: list[Manifest], keep_days: int) -> list[Manifest]:
    """The first of a period stays its first, so nothing is deleted now that would be wanted later."""
    kept = newest_first[:_NEWEST_CHECKPOINTS]
    for seconds, periods in ((_HOUR, 3), (6 * _HOUR, 3), (24 * _HOUR, keep_days + 2)):
        first_of_period = {checkpoint.created // seconds: checkpoint for checkpoint in newest_first}
        kept += list(first_of_period.values())[:periods]
    return kept


def _chain(catalog: Catalog, manifest: Manifest) -> list[Manifest]:
    with suppress(Damaged):
        return catalog.chain(manifest)
    return []
