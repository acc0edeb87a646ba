"""Commits snapshots to the store, in an order that a kill at any step leaves whole.

1. Each data file goes to a folder that no manifest names yet, and is made durable.
2. The lease is confirmed, and the manifest is created unless its name is taken. Now the snapshot exists.
3. Snapshots that nothing needs are pruned, along with folders that never got a manifest and uploads that never ended.
4. After a checkpoint, the publisher tells the source, which commits its offsets for lag tools.
"""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

from onnstream.model.state import CVR, HISTORY, ExportKind, ModelSnapshot, State
from onnstream.stream.store.errors import SecondLearner, Unreachable
from onnstream.stream.store.holding import version_to_hold
from onnstream.stream.store.lease import Lease
from onnstream.stream.store.manifest import STREAM_PART, HeldBy, Manifest, Traffic
from onnstream.stream.store.parts import FolderShelf
from onnstream.stream.store.pruning import Pruner
from onnstream.stream.store.store import Store

logger = logging.getLogger(__name__)

_MAX_DELTAS = 50
_MAX_DELTA_SHARE = 2  # a chain's deltas may hold this many times the rows of its base


@dataclass(frozen=True)
class Draft:
    kind: ExportKind
    model: ModelSnapshot
    stream: State | None  # in a checkpoint
    events: int
    held_by: HeldBy | None = None
    held_because: str | None = None
    traffic: Traffic = field(default_factory=Traffic)
    fault_from: int | None = None  # under a hold: the events learned before its fault began
    spare: int | None = None  # a version to hold, if no published one will do
    forgotten: tuple[str, ...] = ()


class Writer:
    """One call at a time, from any thread."""

    def __init__(self, store: Store, keep_days: int, lease: Lease | None = None) -> None:
        self._store, self._pruner, self._lease = store, Pruner(store, keep_days), lease
        # A folder outlives a manifest that was lost, and keeps its version from being used again.
        self._next_version = max([*store.catalog().versions, *store.folders().values()], default=0) + 1
        self._chain: list[Manifest] = []
        self._may_have_left_uploads = False

    @property
    def takes_delta(self) -> bool:
        if not self._chain:
            return False
        base, *deltas = (
            sum(file.bytes for part, file in link.files.items() if part in ("rows", CVR, HISTORY))
            for link in self._chain
        )
        return len(deltas) < _MAX_DELTAS and sum(deltas) <= _MAX_DELTA_SHARE * base

    def build_on(self, checkpoint: Manifest) -> None:
        """Says that the next delta is one against this checkpoint."""
        self._chain = [checkpoint]

    def write(self, draft: Draft) -> Manifest:
        version, self._next_version = self._next_version, self._next_version + 1
        # If this fails, its changed rows are in no snapshot, and no delta can follow.
        chain, self._chain = self._chain if draft.kind == "delta" else [], []
        manifest = self._write_data(draft, version, chain[-1].version if chain else None)
        self._commit(manifest)
        self._chain = [*chain, manifest]
        if self._may_have_left_uploads:
            self._may_have_left_uploads = not self._store.abort_uploads()
        try:
            self._pruner.prune()
        except Unreachable as error:
            logger.warning("Old snapshots stay until the next write: %s", error)
        return manifest

    def _write_data(self, draft: Draft, version: int, parent: int | None) -> Manifest:
        folder = self._store.new_folder(version)
        parts = {**draft.model.parts} | ({STREAM_PART: draft.stream.arrays} if draft.stream else {})
        elsewhere = draft.model.write_elsewhere
        wait_for_other_ranks = elsewhere(FolderShelf(self._store.url, folder)) if elsewhere else dict
        try:
            try:
                files = {part: self._store.write_part(folder, part, arrays) for part, arrays in parts.items()}
            finally:
                theirs = wait_for_other_ranks()
        except Unreachable:
            self._may_have_left_uploads = True
            with suppress(Unreachable):
                self._store.remove_folder(folder)  # the disk may be full
            raise
        return Manifest(
            version=version,
            kind=draft.kind,
            parent=parent,
            created=time.time(),
            events=draft.events,
            held_by=draft.held_by,
            held_because=draft.held_because,
            held_at=self._version_to_hold(draft),
            unfit=draft.model.unfit,
            traffic=draft.traffic,
            forgotten=draft.forgotten,
            folder=folder,
            files=files | theirs,
            state=draft.stream.values if draft.stream else None,
            definition=draft.model.definition,
        )

    def _version_to_hold(self, draft: Draft) -> int | None:
        """Servers stay where they were sent until a snapshot is published again."""
        if draft.held_by is None:
            return None
        catalog = self._store.catalog()
        if draft.fault_from is None:
            return catalog.held_at
        version = version_to_hold(catalog, draft.fault_from, draft.spare)
        if version and version != catalog.held_at and catalog.manifests[version].is_from_before(draft.forgotten):
            logger.warning("Until the hold ends, servers use snapshot %d, which knows forgotten values", version)
        return version

    def _commit(self, manifest: Manifest) -> None:
        if self._lease:
            self._lease.confirm()
        # A learner that is far ahead has pruned this version already, so a free name alone proves nothing.
        if all(version < manifest.version for version in self._store.catalog().versions):
            with suppress(FileExistsError):
                self._store.create_manifest(manifest)
                return
        with suppress(Unreachable):  # the other learner's pruning takes it too
            self._store.remove_folder(manifest.folder)
        raise SecondLearner(
            f"another learner is writing to the store {self._store.url}: it took version {manifest.version} first. "
            "A store has one learner, so this one stops. Give each its own [store] url"
        )
