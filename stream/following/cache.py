"""The private folder through which a mirror hands verified snapshots to its followers, such as a server's workers.

They map these copies, never the store's own files, which may be pruned or cut short while they are read.
"""

import errno
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.state import ModelSnapshot
from onnstream.stream.following.health import FollowerHealth
from onnstream.stream.status import Status
from onnstream.stream.store.catalog import Milestone
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.standings import ModelStanding
from onnstream.stream.store.store import Store
from onnstream.stream.store.tensors import map_arrays

logger = logging.getLogger(__name__)

_PREFIX, _METRICS, _SNAPSHOTS, _LISTED = "onnstream-serve-", "metrics", "snapshots", "listed"
_SPARE_BYTES = 1 << 20  # left free for the status, the offer and the workers' metrics
_NO_ROOM = "Free space there, or set TMPDIR to a larger folder"
_CURES = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.ENOMEM: "Give the server more memory",
    errno.EMFILE: "Raise the server's limit on open files",
    errno.ENOENT: "Keep whatever cleans TMPDIR away from it",
}


class Offer(msgspec.Struct, frozen=True):
    """What the mirror found at its last look at the store."""

    chain: tuple[str, ...] = ()  # the snapshots to serve, each by its manifest's folder, base first
    pinned: int | None = None
    store_up: bool | None = None  # None until the first look has ended
    damaged: int = 0  # better snapshots that were passed over
    damaged_orders: tuple[str, ...] = ()  # why it is not known what to serve
    name: str | None = None  # of the chain's model, where the store has several
    is_removed: bool = False  # from the store, so its followers let go of it. Never the model in service
    fault: str | None = None  # what fails on this machine. It comes from `FollowerHealth`, and is never written


@dataclass(frozen=True)
class Cache:
    """That of the model in service. A model that is followed by its name has one of its own, in the same folder."""

    root: Path
    health: FollowerHealth = field(default_factory=FollowerHealth)
    listed: str | None = None  # that name
    _owner: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_owner", self.root.stat().st_uid)

    @property
    def metrics_folder(self) -> Path:
        return self.root / _METRICS

    def for_listed(self, name: str) -> "Cache":
        return Cache(self.root, listed=name)

    def borrow(self, manifest: Manifest) -> None:
        """Links the files that another cache in the folder has, so that they are on the disk and in memory once."""
        folder = self._snapshots / manifest.folder
        for home in (self.root, *self.root.glob(f"{_LISTED}/*")):
            for part in self._missing_parts(manifest):
                if _size(copy := home / _SNAPSHOTS / manifest.folder / part) == manifest.files[part].bytes:
                    with suppress(OSError), self._draft(folder / part) as draft:  # it may be removed at any moment
                        draft.hardlink_to(copy)

    def add(self, store: Store, manifest: Manifest) -> None:
        """Whichever of its files are missing. One that is there may be mapped, so none is written in place."""
        folder = self._snapshots / manifest.folder
        for part in self._missing_parts(manifest):
            with self._draft(folder / part) as draft:
                store.copy_part(manifest, part, draft)
        if not (folder / "manifest").exists():
            self._write(folder / "manifest", msgspec.structs.replace(manifest, state=None))

    def has(self, manifest: Manifest) -> bool:
        return not self._missing_parts(manifest) and (self._snapshots / manifest.folder / "manifest").exists()

    def require_room(self, chain: Sequence[Manifest]) -> None:
        """Or each attempt would download until the disk is full, for everything else on it too."""
        needed = sum(link.files[part].bytes for link in chain for part in self._missing_parts(link))
        disk = shutil.disk_usage(self.root if self.root.exists() else self.root.parent)
        if needed and disk.total and needed + _SPARE_BYTES > disk.free:  # some file systems give no size
            raise Failure(
                f"snapshot {chain[-1].version} needs {(needed + _SPARE_BYTES) / 1e6:,.1f} MB in {self.root}, "
                f"which has {disk.free / 1e6:,.1f} MB free. {_NO_ROOM}"
            )

    @contextmanager
    def attempt(self, slot: int) -> Iterator[None]:
        """Its outcome shows in `health`, and a failure names this folder and the cure."""
        with self.health.attempt(slot), self.explaining():
            yield

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = _CURES.get(error.errno or 0, "Mend its disk or its permissions, or set TMPDIR to another folder")
            raise Failure(f"cannot use {error.filename or self.root}: {error.strerror or error}. {cure}") from error
        except MemoryError as error:
            raise Failure(f"out of memory for the snapshots in {self.root}. {_CURES[errno.ENOMEM]}") from error

    def keep_only(self, names: set[str]) -> None:
        """A follower that has mapped a removed file can go on reading it."""
        for folder in self._snapshots.glob("*"):
            if folder.name not in names:
                shutil.rmtree(folder)
        for index in self._indexes.glob("*"):
            if index.name.rsplit(".", 2)[0] not in names:
                index.unlink(missing_ok=True)

    def share_index(self, name: str, table: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """The first follower makes it, and all map it. Where the disk has no room for it, each keeps its own."""
        path, own = self._indexes / f"{name}.{table}.npy", None
        with suppress(OSError):
            self._indexes.mkdir(exist_ok=True)
            with _locked(self._indexes):
                if not path.exists():
                    own = make()
                    if shutil.disk_usage(self.root).free < 2 * own.nbytes + _SPARE_BYTES:
                        return own
                    with self._draft(path) as draft, draft.open("wb") as file:
                        np.save(file, own)
            return np.asarray(np.load(path, mmap_mode="r"))
        return make() if own is None else own

    def open(self, name: str) -> tuple[Manifest, ModelSnapshot]:
        folder = self._snapshots / name
        manifest = msgspec.json.decode((folder / "manifest").read_bytes(), type=Manifest)
        return manifest, manifest.snapshot_of({part: map_arrays(folder / part) for part in manifest.served_parts})

    def write_offer(self, offer: Offer) -> None:
        self._write(self._home / "offer", offer)

    def read_offer(self) -> Offer:
        offer = Offer()
        with suppress(FileNotFoundError):
            offer = msgspec.json.decode((self._home / "offer").read_bytes(), type=Offer)
        return msgspec.structs.replace(offer, fault=self.health.fault)

    def has_note(self, name: Literal["offer", "status", "milestones"]) -> bool:
        return (self._home / name).exists()

    def write_status(self, name: str, status: Status | None) -> None:
        self._write(self.root / "status", (name, status))

    def read_status(self) -> tuple[str, Status | None]:
        """With the name of the model that it is of."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self.root / "status").read_bytes(), type=tuple[str, Status | None])
        return MAIN, None

    def write_milestones(self, name: str, milestones: list[Milestone]) -> None:
        self._write(self.root / "milestones", (name, milestones))

    def read_milestones(self, name: str) -> list[Milestone] | None:
        """None until the mirror has looked at that model."""
        with suppress(FileNotFoundError):
            owner, found = msgspec.json.decode(
                (self.root / "milestones").read_bytes(), type=tuple[str, list[Milestone]]
            )
            return found if owner == name else None
        return None

    def write_standings(self, standings: list[ModelStanding]) -> None:
        self._write(self.root / "standings", standings)

    def read_standings(self) -> list[ModelStanding]:
        """Empty where the store has one model."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self.root / "standings").read_bytes(), type=list[ModelStanding])
        return []

    def remove(self) -> None:
        _removed.add(self.root)
        shutil.rmtree(self.root, ignore_errors=True)

    @property
    def _home(self) -> Path:
        return self.root / _LISTED / self.listed if self.listed else self.root

    @property
    def _snapshots(self) -> Path:
        return self._home / _SNAPSHOTS

    @property
    def _indexes(self) -> Path:
        return self._home / "indexes"

    def _missing_parts(self, manifest: Manifest) -> list[str]:
        folder = self._snapshots / manifest.folder
        return [part for part in manifest.served_parts if _size(folder / part) != manifest.files[part].bytes]

    def _write(self, path: Path, note: object) -> None:
        with self._draft(path) as draft:
            draft.write_bytes(msgspec.json.encode(note))

    @contextmanager
    def _draft(self, path: Path) -> Iterator[Path]:
        """For the caller to fill. The folders are made again if something has cleaned TMPDIR."""
        if self.root not in _removed:
            self.root.mkdir(0o700, exist_ok=True)
            if self.root.stat().st_uid != self._owner:
                raise PermissionError(errno.EACCES, "another user has taken its place", str(self.root))
            for folder in (self.metrics_folder, path.parent):
                folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        try:
            yield draft
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


_removed: set[Path] = set()  # so that no thread makes a cache again while its server stops


@contextmanager
def private_cache() -> Iterator[Cache]:
    """A new cache under TMPDIR, locked while this process lives. Those that killed servers have left are removed."""
    wanted = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    _remove_abandoned(wanted)  # first, since Python passes over a TMPDIR that they have filled
    try:
        folder = tempfile.gettempdir()
        _remove_abandoned(folder)
        cache = Cache(Path(tempfile.mkdtemp(prefix=_PREFIX)))
    except OSError as error:
        raise Failure(f"cannot make a folder in {wanted}. Set TMPDIR to one that is writable and has room") from error
    if Path(folder).resolve() != Path(wanted).resolve():
        logger.warning("%s is full, missing or not writable, so snapshots are kept in %s", wanted, cache.root)
    maker = os.getpid()
    with _locked(cache.root):
        try:
            with cache.explaining():
                cache.metrics_folder.mkdir()
            yield cache
        finally:
            if os.getpid() == maker:  # and not a process that was forked from it
                cache.remove()


def _remove_abandoned(folder: str) -> None:
    for root in Path(folder).glob(f"{_PREFIX}*"):
        # Without its metrics folder it is so new that its owner has yet to lock it.
        with suppress(OSError), _locked(root, fcntl.LOCK_NB):
            if (root / _METRICS).exists():
                shutil.rmtree(root)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _size(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return None
