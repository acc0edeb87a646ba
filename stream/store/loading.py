"""Loads the snapshot that a server would use into this process."""

import logging

from onnstream.model.errors import Failure
from onnstream.model.scorer import ModelScorer
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.errors import Damaged, DamagedOrder
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.store import Store

logger = logging.getLogger(__name__)


def load_scorer(store: Store, version: int | None = None) -> tuple[ModelScorer, Manifest]:
    """That version, or else the best one that is whole."""
    catalog = store.catalog()
    if version is not None:
        return _load(store, catalog, catalog.manifest(version))
    for manifest in catalog.candidates():
        try:
            return _load(store, catalog, manifest)
        except Damaged as damage:
            logger.warning("Falling back to an older snapshot: %s", damage)
    raise why_nothing_is_served(store, catalog)


def why_nothing_is_served(store: Store, catalog: Catalog) -> Failure:
    if catalog.pin_damage:
        return DamagedOrder(catalog.pin_damage)
    if catalog.versions:
        return Failure(f"no snapshot in {store.url} is both published and whole. See `onnstream snapshots list`")
    return Failure(
        f"the store {store.url} has no snapshot yet. Run `onnstream train --save` or `onnstream learn` first"
    )


def _load(store: Store, catalog: Catalog, manifest: Manifest) -> tuple[ModelScorer, Manifest]:
    snapshots = (
        link.snapshot_of({part: store.map_part(link, part) for part in link.served_parts})
        for link in catalog.chain(manifest)
    )
    scorer = ModelScorer(next(snapshots))
    for delta in snapshots:
        scorer = scorer.with_delta(delta)
    return scorer, manifest
