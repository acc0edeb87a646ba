"""What a store asks of the place that holds its files, and how a failure there is reported."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import fsspec

from onnstream.stream.store.errors import Undeletable, Unreachable

Pieces = Iterable[bytes | memoryview]


class Storage:
    """Names are relative to the store. Every failure but FileNotFoundError and FileExistsError is Unreachable."""

    _failures: tuple[type[Exception], ...] = (OSError,)
    _advice = "Check [store] url, its permissions and its free space"
    _delete_advice = "Check the folder's permissions"

    def __init__(self, url: str, filesystem: fsspec.AbstractFileSystem, root: str) -> None:
        self.url, self._filesystem, self._root = url, filesystem, root.rstrip("/")

    def names(self, folder: str) -> dict[str, object]:
        """Each name in the folder, with a stamp that changes when the file does."""
        with self._trying("list"):
            return self._list(self._path(folder))

    def stamp(self, name: str) -> object | None:
        """The file's stamp as `names` gives it, or None if it is absent."""
        with self._trying("read"), suppress(FileNotFoundError):
            return self._stamp(self._path(name))
        return None

    def read(self, name: str) -> bytes:
        with self._trying("read", FileNotFoundError):
            return self._filesystem.cat_file(self._path(name))

    def stream(self, name: str) -> Iterator[bytes]:
        with self._trying("read", FileNotFoundError):
            yield from self._stream(self._path(name))

    def write(self, name: str, pieces: Pieces) -> None:
        """Readers see the old file or the whole new one."""
        with self._trying("write to"):
            self._write(self._path(name), pieces)

    def rewrite(self, name: str, data: bytes) -> None:
        """Like write, for a file that is written all the time. A bucket with versioning keeps only the newest."""
        self.write(name, [data])

    def create(self, name: str, data: bytes) -> None:
        """Like write, but FileExistsError if the name is taken."""
        with self._trying("write to", FileExistsError):
            self._create(self._path(name), data)

    def remove(self, name: str) -> None:
        """A file, which may be gone already. A bucket with versioning can still restore it."""
        with self._deleting(name):
            self._remove(self._path(name))

    def remove_folder(self, name: str) -> None:
        """A folder of files, which may be gone already."""
        with self._deleting(name):
            self._remove_folder(self._path(name))

    def remove_drafts(self, pattern: str) -> None:
        """Whatever a kill has left of writes to the names that match. Only a folder keeps any."""

    def abort_uploads(self, folder: str, names: re.Pattern[str]) -> None:
        """The unfinished writes of those names in the folder, which no listing shows. Only a bucket has any."""

    def erase(self, name: str, stamp: object) -> None:
        """Like remove, but for good. What the name held before the file with that stamp can still be restored."""
        self.remove(name)

    def erase_folder(self, name: str) -> None:
        """Like remove_folder, but for good."""
        self.remove_folder(name)

    def may_be_restored(self, name: str) -> bool:
        """Whether a bucket with versioning may have a file of this name, deleted or not."""
        return False

    def _list(self, path: str) -> dict[str, object]:
        raise NotImplementedError

    def _stamp(self, path: str) -> object:
        raise NotImplementedError

    def _stream(self, path: str) -> Iterator[bytes]:
        raise NotImplementedError

    def _write(self, path: str, pieces: Pieces) -> None:
        raise NotImplementedError

    def _create(self, path: str, data: bytes) -> None:
        raise NotImplementedError

    def _remove(self, path: str) -> None:
        raise NotImplementedError

    def _remove_folder(self, path: str) -> None:
        raise NotImplementedError

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _trying(self, action: str, *expected: type[OSError]) -> Iterator[None]:
        try:
            yield
        except expected:
            raise
        except self._failures as error:
            raise Unreachable(f"cannot {action} the store {self.url}: {_cause(error)}. {self._advice}") from error

    @contextmanager
    def _deleting(self, name: str) -> Iterator[None]:
        try:
            with suppress(FileNotFoundError):
                yield
        except self._failures as error:
            advice = self._delete_advice if isinstance(error, PermissionError) else self._advice
            raise Undeletable(f"cannot delete {name} from the store {self.url}: {_cause(error)}. {advice}") from error


def _cause(error: Exception) -> str:
    return str(error).rstrip(".")
