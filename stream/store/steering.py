"""Gives an operator's orders, once it is sure that they can be carried out."""

import logging
from collections.abc import Callable, Sequence

import msgspec

from onnstream.model.errors import Failure
from onnstream.stream.status import Status, Suspicions
from onnstream.stream.store.errors import Damaged, Undeletable
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.orders import Accept, Accepted, Pin, Rewind
from onnstream.stream.store.store import Store

logger = logging.getLogger(__name__)

FindGap = Callable[[Manifest], str | None]  # says why not all the events after a checkpoint can be read again


def pin(store: Store, version: int) -> None:
    catalog = store.catalog()
    manifest = catalog.manifest(version)
    for link in catalog.chain(manifest):
        store.verify(link, link.served_parts)
    if manifest.held_because:
        logger.warning("Snapshot %d was held back: %s", version, manifest.held_because)
    if manifest.is_from_before(store.erasures.names()):
        logger.warning("Snapshot %d is from before `forget` was run, and knows those values", version)
    store.write_order(Pin(version))
    _confirm_kept(store, version)


def checkpoint_before(store: Store, time: float) -> Manifest:
    """The newest that has read no event from that time on, among those that led to the present model."""
    for manifest in store.catalog().lineage():
        # Without an event time, it is enough that the checkpoint itself is older.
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
    store.write_order(Rewind(version, tuple(spans or ())))
    _confirm_kept(store, version)


def accept(store: Store, find_gap: FindGap) -> tuple[Status, Manifest | None]:
    """Gives the status whose doubts were accepted, and any checkpoint from which skipped events are read again."""
    status = store.read_status()
    if status is None or status.suspicions == Suspicions():
        raise Failure(
            f"the breaker of the store {store.url} is not open, no warning stands, and no fault holds the model. "
            "So there is no change to accept"
        )
    if checkpoint := _checkpoint_before_trip(store, status, find_gap):
        warnings = tuple((warning.kind, warning.field) for warning in status.warnings)
        store.write_order(Rewind(checkpoint.version, accepted=Accepted(warnings, int(status.quality.lifetime.events))))
    else:
        store.write_order(msgspec.convert(status.suspicions, Accept, from_attributes=True))
    return status, checkpoint


def _checkpoint_before_trip(store: Store, status: Status, find_gap: FindGap) -> Manifest | None:
    if status.breaker.opened_at is None:
        return None
    catalog = store.catalog()
    if (waiting := store.read_rewind(catalog)) and not waiting.accepted:
        raise Failure(
            f"a rewind to checkpoint {waiting.version} is waiting, and would undo this. Restart the learner first"
        )
    try:
        if not (checkpoint := catalog.before_trip(status.breaker.opened_at)):
            raise Damaged("no checkpoint is from before the trip")
        store.verify(checkpoint, checkpoint.files)
        store.check_writable()
        if checkpoint.events < status.events and (gap := find_gap(checkpoint)):  # learned events would be given up
            raise Damaged(gap)
    except (Damaged, Undeletable) as obstacle:
        logger.warning("The events that the breaker has skipped cannot be read again: %s", obstacle)
        return None
    return checkpoint


def _confirm_kept(store: Store, version: int) -> None:
    """An order protects its snapshot from pruning, but only from the moment that it is written."""
    if version not in store.catalog().manifests:
        raise Failure(f"snapshot {version} was pruned just now. Run the command again with another one")
