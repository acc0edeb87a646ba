"""A store on a local disk, where each write is a durable draft that is then put in place."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from onnstream.stream.store.storage.interface import Pieces, Storage
from onnstream.stream.store.storage.uncached import write_uncached
from onnstream.stream.store.tensors import CHUNK_BYTES

_DRAFT_SUFFIX = ".draft"


class Folder(Storage):
    def __init__(self, url: str) -> None:
        super().__init__(url, fsspec.filesystem("file"), str(Path(url).absolute()))

    def remove_drafts(self, pattern: str) -> None:
        drafts = f"{pattern}.*{_DRAFT_SUFFIX}"
        with self._deleting(drafts):
            for draft in Path(self._root).glob(drafts):
                draft.unlink(missing_ok=True)

    def open_lock(self, name: str) -> int:
        """The descriptor of a file to lock, which is made if it is absent."""
        path = Path(self._path(name))
        with self._trying("write to"):
            _make_folder(path.parent)
            try:
                return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only a file that is open for writing
            except PermissionError:
                if not path.exists():
                    raise
                return os.open(path, os.O_RDONLY)  # another user has left it

    def _list(self, path: str) -> dict[str, object]:
        stamps: dict[str, object] = {}
        with suppress(FileNotFoundError):
            for file in Path(path).iterdir():
                with suppress(FileNotFoundError):  # pruned meanwhile
                    stamps[file.name] = self._stamp(str(file))
        return stamps

    def _stamp(self, path: str) -> object:
        status = Path(path).stat()
        return status.st_size, status.st_mtime_ns

    def _stream(self, path: str) -> Iterator[bytes]:
        with Path(path).open("rb") as file:
            while piece := file.read(CHUNK_BYTES):
                yield piece

    def _write(self, path: str, pieces: Pieces) -> None:
        with self._draft(Path(path), pieces) as draft:
            draft.replace(path)

    def _create(self, path: str, data: bytes) -> None:
        with self._draft(Path(path), [data]) as draft:
            Path(path).hardlink_to(draft)  # a rename would overwrite

    def _remove(self, path: str) -> None:
        Path(path).unlink()

    def _remove_folder(self, path: str) -> None:
        shutil.rmtree(path)

    @contextmanager
    def _draft(self, path: Path, pieces: Pieces) -> Iterator[Path]:
        """A durable file beside `path`, for the caller to put in its place."""
        _make_folder(path.parent)
        draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_DRAFT_SUFFIX}")
        try:
            write_uncached(draft, pieces)
            _sync(draft)
            yield draft
            _sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
