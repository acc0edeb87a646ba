"""Gives an operator's orders, once it is sure that they can be carried out."""

import logging

from model.errors import Failure
from stream.store.manifest import SERVED_PARTS
from stream.store.orders import Accept, Pin, Rewind
from stream.store.store import Store

logger = logging.getLogger(__name__)


def pin(store: Store, version: int) -> None:
    catalog = store.catalog()
    manifest = catalog.manifest(version)
    for link in catalog.chain(manifest):
        store.verify(link, SERVED_PARTS)
    if manifest.held_because:
        logger.warning("The gate held snapshot %d back: %s", version, manifest.held_because)
    store.write_order(Pin(version))
    _confirm_kept(store, version)


def rewind(store: Store, version: int, skip: tuple[float, float] | None) -> None:
    catalog = store.catalog()
    manifest = catalog.manifest(version)
    if not manifest.checkpoint:
        versions = ", ".join(str(checkpoint.version) for checkpoint in catalog.checkpoints())
        raise Failure(
            f"snapshot {version} is not a checkpoint, so no learner can resume from it. These are: {versions}"
        )
    store.verify(manifest, manifest.files)
    store.write_order(Rewind(version, skip))
    _confirm_kept(store, version)


def accept(store: Store) -> None:
    status = store.read_status()
    if status is None or status.breaker.opened_at is None:
        raise Failure(f"the breaker of the store {store.url} is not open, so there is no change to accept")
    store.write_order(Accept(status.breaker.opened_at))


def _confirm_kept(store: Store, version: int) -> None:
    """An order protects its snapshot from pruning, but only from the moment that it is written."""
    if version not in store.catalog().manifests:
        raise Failure(f"snapshot {version} was pruned just now. Run the command again with another one")
