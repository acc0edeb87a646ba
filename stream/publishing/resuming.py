"""Finds the checkpoint that a learner starts from, and loads its model."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from onnstream.model.errors import Failure
from onnstream.model.learner import ModelLearner
from onnstream.model.state import State
from onnstream.stream.publishing.forgetting import Forgetting
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.errors import Damaged, NewerFormat, Unreachable
from onnstream.stream.store.manifest import STREAM_PART, Manifest
from onnstream.stream.store.orders import Rewind
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store
from onnstream.stream.trainer import Trainer

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
Resumed = tuple[Manifest, dict[str, State]]  # a checkpoint, and the parts of the stream's state in it


class Tip(NamedTuple):
    """Where a store stands. Whoever writes a checkpoint to it, or orders a rewind, moves this."""

    folder: str | None  # of the newest checkpoint. No two have the same, in any store
    rewind: Rewind | None

    @classmethod
    def of(cls, store: Store, catalog: Catalog) -> Self:
        return cls(next((each.folder for each in catalog.checkpoints()), None), store.read_rewind(catalog))


def follow_rewind(trainer: Trainer, rewind: Rewind) -> None:
    """For a trainer that has just been restored from the order's checkpoint."""
    trainer.guard.bad_spans += rewind.spans
    if rewind.accepted:
        trainer.guard.accept_again(rewind.accepted.warnings, rewind.accepted.until)


def definition_to_resume(store: Store) -> dict[str, Any] | None:
    """What the checkpoint that a learner would start from says of its model. None for a new model."""
    try:
        catalog = store.catalog()
        rewind = store.read_rewind(catalog)
    except Unreachable:
        store.check_writable(must_delete=False)  # a learner's first need is to write, so say that if it fails too
        raise
    manifest = catalog.manifests.get(rewind.version) if rewind else next(iter(catalog.checkpoints()), None)
    return manifest.definition if manifest else None


def restore_trainer(store: Store, trainer: Trainer) -> State | None:
    """For a run that saves nothing: it only reads, so it needs no lease. Gives the checkpoint's place in its source."""
    catalog = store.catalog()
    if not (resumed := resume(store, catalog, store.read_rewind(catalog), trainer.learner)):
        return None
    (checkpoint, parts), standing = resumed, store.erasures.read()
    trainer.restore(parts["trainer"])
    for damage in standing.damage.values():
        logger.warning("%s", damage)
    Forgetting(trainer, checkpoint.forgotten).follow(standing)
    return parts.get("source")


def resume(store: Store, catalog: Catalog, rewind: Rewind | None, learner: ModelLearner | None) -> Resumed | None:
    """With no learner, only the stream's state is read."""
    return load_checkpoint(store, catalog, rewind, lambda manifest: _load(store, manifest, learner))


def load_checkpoint(
    store: Store, catalog: Catalog, rewind: Rewind | None, load: Callable[[Manifest], Loaded]
) -> Loaded | None:
    """The rewind's checkpoint, or else the newest whole one. None where the store has never had one."""
    for damage in catalog.unreadable.values():
        if isinstance(damage, NewerFormat):
            raise Failure(f"cannot learn in the store {store.url}: {damage}, or set another [store] url")
    if rewind:
        try:
            return load(catalog.manifest(rewind.version))
        except Damaged as damage:
            raise Failure(f"cannot rewind: {damage}. Run `onnstream rewind` with another checkpoint") from damage
    for manifest in catalog.checkpoints():
        try:
            return load(manifest)
        except Damaged as damage:
            logger.warning("Falling back to an older checkpoint: %s", damage)
    if catalog.checkpoints() or catalog.unreadable:
        raise Failure(
            f"no checkpoint in the store {store.url} is whole. Restore it from a backup, "
            "or set another [store] url to start a new model"
        )
    return None


def _load(store: Store, manifest: Manifest, learner: ModelLearner | None) -> Resumed:
    parts = StoredParts(store.url, manifest)
    stream = manifest.stream_of(parts[STREAM_PART])
    if learner:
        learner.restore(manifest.snapshot_of(parts))
        events = f"{manifest.events:,}"
        logger.info("Resuming from checkpoint %d, which has learned %s events", manifest.version, events)
    return manifest, stream
