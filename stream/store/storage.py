"""The few file operations that a store needs, made atomic and durable on a local disk and on S3."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from onnstream.model.errors import ConfigError
from onnstream.stream.store import transfers
from onnstream.stream.store.errors import Undeletable, Unreachable
from onnstream.stream.store.settings import S3_SCHEME
from onnstream.stream.store.tensors import CHUNK_BYTES
from onnstream.stream.store.transfers import address
from onnstream.stream.store.versions import Versions, is_refusal, warn_once

Pieces = Iterable[bytes | memoryview]
_DRAFT_SUFFIX = ".draft"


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
            with draft.open("wb") as file:
                file.writelines(pieces)
            _sync(draft)
            yield draft
            _sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)


class Bucket(Storage):
    _advice = "Check [store] url, that the bucket exists, and the AWS_ variables"
    _delete_advice = "Allow these credentials s3:DeleteObject under the store's prefix"

    def __init__(self, url: str) -> None:
        try:
            import aiohttp
            import botocore.exceptions
            import s3fs
        except ImportError as error:
            raise ConfigError(
                f'[store] url = "{url}" needs the extra s3. In the repository, run: pip install ".[s3]"'
            ) from error
        filesystem = s3fs.S3FileSystem(
            use_listings_cache=False,
            skip_instance_cache=True,
            max_concurrency=1,  # or it asks for a file's size before each read, and makes a listing if there is none
            config_kwargs={"max_pool_connections": transfers.CONNECTIONS},
        )
        super().__init__(url, filesystem, url.removeprefix(S3_SCHEME))
        self._failures = (OSError, botocore.exceptions.BotoCoreError, aiohttp.ClientError)
        self._versions = Versions(url, filesystem)
        self._rewritten: dict[str, str] = {}  # the version that each path has now

    def rewrite(self, name: str, data: bytes) -> None:
        with self._trying("write to"):
            self._replace(self._path(name), data, {})

    def abort_uploads(self, folder: str, names: re.Pattern[str]) -> None:
        root = self._path(folder)
        with self._trying("write to"):
            try:
                for upload, path in transfers.unfinished_uploads(self._filesystem, root).items():
                    if names.fullmatch(path.removeprefix(f"{root}/")):
                        with suppress(FileNotFoundError):
                            self._filesystem.call_s3("abort_multipart_upload", **address(path), UploadId=upload)
            except OSError as error:
                if not is_refusal(error):
                    raise
                warn_once(
                    f"Uploads that a killed learner leaves in {self.url} cannot be cleared up, and would go on taking "
                    "space. Allow these credentials s3:ListBucketMultipartUploads and s3:AbortMultipartUpload, "
                    "or add a lifecycle rule that aborts incomplete multipart uploads"
                )

    def erase(self, name: str, stamp: object) -> None:
        with self._deleting(name):
            if not self._versions.erase(path := self._path(name), stamp) and self._delete(path):
                self._versions.erase(path, stamp)  # the delete may have been the first sign of versioning

    def erase_folder(self, name: str) -> None:
        with self._deleting(name):
            if not self._versions.erase_folder(path := self._path(name)):
                self._remove_folder(path)

    def may_be_restored(self, name: str) -> bool:
        with self._trying("list"):
            return self._versions.may_hide(self._path(name))

    def swap(self, name: str, data: bytes, stamp: object | None) -> object | None:
        """Rewrites only the file with that stamp, or with None where there is no file. Gives the new stamp if so."""
        condition = {"IfNoneMatch": "*"} if stamp is None else {"IfMatch": f'"{stamp}"'}
        with self._trying("write to"):
            try:
                return _etag(self._replace(self._path(name), data, condition))
            except OSError as error:
                answer = getattr(error.__cause__, "response", None) or {}
                if answer.get("Error", {}).get("Code") not in ("PreconditionFailed", "NoSuchKey"):
                    raise
        return None

    def _list(self, path: str) -> dict[str, object]:
        # By key and not by folder, since some servers go on listing a folder whose files are gone.
        files = self._filesystem.find(path, detail=True)
        return {key.removeprefix(f"{path}/").partition("/")[0]: _etag(file) for key, file in files.items()}

    def _stamp(self, path: str) -> object:
        return _etag(self._filesystem.call_s3("head_object", **address(path)))

    def _stream(self, path: str) -> Iterator[bytes]:
        return transfers.download(self._filesystem, path)

    def _write(self, path: str, pieces: Pieces) -> None:
        self._versions.notice(transfers.upload(self._filesystem, path, list(pieces)))

    def _replace(self, path: str, data: bytes, condition: dict[str, str]) -> transfers.Answer:
        """Once the new version is there, the one before it goes."""
        before = self._rewritten.pop(path, None)  # after a failure it is not known which one the file has
        if before is None:
            with suppress(FileNotFoundError):
                before = self._versions.notice(self._filesystem.call_s3("head_object", **address(path)))
        answer = self._filesystem.call_s3("put_object", **address(path), Body=data, **condition)
        now = self._rewritten[path] = self._versions.notice(answer)
        with suppress(*self._failures):  # the write has worked, and a lease depends on knowing that
            self._versions.erase_replaced(path, before or now, now)
        return answer

    def _create(self, path: str, data: bytes) -> None:
        try:
            self._versions.notice(self._filesystem.call_s3("put_object", **address(path), Body=data, IfNoneMatch="*"))
        except OSError as error:
            # s3fs knows a lost race only by a detail that AWS adds; from other servers it reports EINVAL.
            if not isinstance(error, FileExistsError) and error.errno != errno.EINVAL:
                raise
            if self._filesystem.cat_file(path) != data:  # equal if a retry met its own first attempt
                raise FileExistsError(path) from error

    def _remove(self, path: str) -> None:
        self._delete(path)  # not the client's rm, which deletes in bulk and passes over each key that is refused

    def _delete(self, path: str) -> bool:
        """True if the bucket has only hidden the file."""
        answer = self._filesystem.call_s3("delete_object", **address(path))
        self._versions.notice(answer)
        return bool(answer.get("DeleteMarker"))

    def _remove_folder(self, path: str) -> None:
        for key in self._filesystem.find(path):
            self._remove(key)


def open_storage(url: str) -> Storage:
    return Bucket(url) if url.startswith(S3_SCHEME) else Folder(url)


def _cause(error: Exception) -> str:
    return str(error).rstrip(".")


def _etag(details: dict[str, str]) -> str:
    return details.get("ETag", "").strip('"')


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
