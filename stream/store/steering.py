"""Gives an operator's orders, once it is sure that they can be carried out."""

import logging
from collections.abc import Sequence

from model.errors import Failure
from stream.status import Status
from stream.store.manifest import Manifest
from stream.store.orders import Accept, Pin, Rewind
from stream.store.store import Store

logger = logging.getLogger(__name__)


def pin(store: Store, version: int) -> None:
    catalog = store.catalog()
    manifest = catalog.manifest(version)
    for link in catalog.chain(manifest):
        store.verify(link, link.served_parts)
    if manifest.held_because:
        logger.warning("Snapshot %d was held back: %s", version, manifest.held_because)
    store.write_order(Pin(version))
    _confirm_kept(store, version)


def checkpoint_before(store: Store, time: float) -> Manifest:
    """The newest that has read no event from that time on, among those that led to the present model."""
    checkpoints = store.catalog().checkpoints()
    undone = checkpoints[0].undone if checkpoints else ()
    checkpoints = [each for each in checkpoints if not any(first <= each.version <= last for first, last in undone)]
    for manifest in checkpoints:
        # Without an event time, as in format 1, it is enough that the checkpoint itself is older.
        if (manifest.created if manifest.traffic.event_time is None else manifest.traffic.event_time) < time:
            return manifest
    raise Failure(
        f"no checkpoint in {store.url} is from before that time. `onnstream snapshots list` shows their event times; "
        "rewind to one by its number, or start a new model in another store"
    )


def rewind(store: Store, version: int, spans: Sequence[tuple[float, float]] | None) -> None:
    catalog = store.catalog()
    manifest = catalog.manifest(version)
    if not manifest.checkpoint:
        versions = ", ".join(str(checkpoint.version) for checkpoint in catalog.checkpoints())
        raise Failure(
            f"snapshot {version} is not a checkpoint, so no learner can resume from it. These are: {versions}"
        )
    store.verify(manifest, manifest.files)
    store.write_order(Rewind(version, spans[0], tuple(spans[1:])) if spans else Rewind(version))
    _confirm_kept(store, version)


def accept(store: Store) -> Status:
    """Gives the status whose doubts were accepted."""
    status = store.read_status()
    if status is None or not (status.breaker.open or status.suspicions.gate_shut_at is not None or status.warnings):
        raise Failure(
            f"the breaker of the store {store.url} is not open, no warning stands, and the gate doubts no change "
            "of the click rate. So there is no change to accept"
        )
    store.write_order(Accept(status.breaker.opened_at, status.suspicions.gate_shut_at, status.suspicions.warnings))
    return status


def _confirm_kept(store: Store, version: int) -> None:
    """An order protects its snapshot from pruning, but only from the moment that it is written."""
    if version not in store.catalog().manifests:
        raise Failure(f"snapshot {version} was pruned just now. Run the command again with another one")
