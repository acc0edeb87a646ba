"""The private folder through which a mirror hands verified snapshots to its followers, such as a server's workers.

They map these copies, never the store's own files, which may be pruned or cut short while they are read.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from onnstream.model.state import ModelSnapshot
from onnstream.stream.status import Status
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.standings import ModelStanding
from onnstream.stream.store.store import Store
from onnstream.stream.store.tensors import map_arrays

_PREFIX = "onnstream-serve-"


class Offer(msgspec.Struct, frozen=True):
    """What the mirror found at its last look at the store."""

    chain: tuple[str, ...] = ()  # the snapshots to serve, each by its manifest's folder, base first
    pinned: int | None = None
    store_up: bool | None = None  # None until the first look has ended
    damaged: int = 0  # better snapshots that were passed over
    damaged_orders: tuple[str, ...] = ()  # why it is not known what to serve
    name: str | None = None  # of the chain's model, where the store has several


@dataclass(frozen=True)
class Cache:
    root: Path

    @property
    def metrics_folder(self) -> Path:
        return self.root / "metrics"

    def add(self, store: Store, manifest: Manifest) -> None:
        folder = self._snapshots / manifest.folder
        if (folder / "manifest").exists():
            return
        folder.mkdir(parents=True, exist_ok=True)
        for part in manifest.served_parts:
            store.copy_part(manifest, part, folder / part)
        _replace(folder / "manifest", msgspec.structs.replace(manifest, state=None))

    def keep_only(self, names: set[str]) -> None:
        """A follower that has mapped a removed file can go on reading it."""
        for folder in self._snapshots.glob("*"):
            if folder.name not in names:
                shutil.rmtree(folder)

    def open(self, name: str) -> tuple[Manifest, ModelSnapshot]:
        folder = self._snapshots / name
        manifest = msgspec.json.decode((folder / "manifest").read_bytes(), type=Manifest)
        return manifest, manifest.snapshot_of({part: map_arrays(folder / part) for part in manifest.served_parts})

    def write_offer(self, offer: Offer) -> None:
        _replace(self.root / "offer", offer)

    def read_offer(self) -> Offer:
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self.root / "offer").read_bytes(), type=Offer)
        return Offer()

    def write_status(self, name: str, status: Status | None) -> None:
        _replace(self.root / "status", (name, status))

    def read_status(self) -> tuple[str, Status | None]:
        """With the name of the model that it is of."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self.root / "status").read_bytes(), type=tuple[str, Status | None])
        return MAIN, None

    def write_standings(self, standings: list[ModelStanding]) -> None:
        _replace(self.root / "standings", standings)

    def read_standings(self) -> list[ModelStanding]:
        """Empty where the store has one model."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self.root / "standings").read_bytes(), type=list[ModelStanding])
        return []

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    @property
    def _snapshots(self) -> Path:
        return self.root / "snapshots"


@contextmanager
def private_cache() -> Iterator[Cache]:
    """A new cache under TMPDIR, locked while this process lives. Those that killed servers have left are removed."""
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # Without its metrics folder it is so new that its owner has yet to lock it.
        with suppress(OSError), _locked(root, fcntl.LOCK_NB):
            if Cache(root).metrics_folder.exists():
                Cache(root).remove()
    cache = Cache(Path(tempfile.mkdtemp(prefix=_PREFIX)))
    with _locked(cache.root):
        try:
            cache.metrics_folder.mkdir()
            yield cache
        finally:
            cache.remove()


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, note: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(note))
    draft.replace(path)
