"""Writes one snapshot at a time on another thread, and keeps count of what the store then holds."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from onnstream.model.state import State
from onnstream.stream.status import SnapshotStatus
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.errors import Unreachable
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.writer import Draft, Writer


class Write(NamedTuple):
    outcome: Future[Manifest]
    position: State | None  # the source's, where the snapshot is a checkpoint
    is_spare: bool  # whether it is from the first sign of a fault


class Writes:
    def __init__(self, writer: Writer, catalog: Catalog, resumed_from: Manifest | None) -> None:
        self._writer, self._thread = writer, ThreadPoolExecutor(1, "snapshots")
        self.under_way: Write | None = None
        self.fallback = next(iter(catalog.followed()), None)  # the newest that a hold could send the servers to
        published = next(iter(catalog.published()), None)
        self.status = SnapshotStatus(
            version=max(catalog.versions, default=None),
            published_version=published.version if published else None,
            held_version=catalog.held_at,
            checkpoint_time=resumed_from.created if resumed_from else None,
        )

    def begin(self, draft: Draft, position: State | None, *, is_spare: bool) -> Write:
        self.under_way = Write(self._thread.submit(self._writer.write, draft), position, is_spare)
        return self.under_way

    def finish(self, write: Write) -> Manifest:
        """Waits for it, and raises what it raised."""
        self.under_way, status = None, self.status
        try:
            manifest = write.outcome.result()
        except Unreachable:
            self.status = replace(status, failures=status.failures + 1)
            raise
        if manifest.published or write.is_spare:
            self.fallback = manifest
        self.status = replace(
            status,
            version=manifest.version,
            published_version=manifest.version if manifest.published else status.published_version,
            held_version=manifest.held_at,
            checkpoint_time=manifest.created if manifest.checkpoint else status.checkpoint_time,
            written=status.written | {manifest.kind: status.written.get(manifest.kind, 0) + 1},
            written_bytes=status.written_bytes + manifest.size,
            held_back=status.held_back + (manifest.held_by == "gate"),
        )
        return manifest

    def close(self) -> None:
        self._thread.shutdown()
