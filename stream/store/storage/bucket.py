"""A store on S3."""

import ctypes
import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from onnstream.model.errors import ConfigError
from onnstream.stream.store.settings import S3_SCHEME
from onnstream.stream.store.storage import transfers
from onnstream.stream.store.storage.interface import Pieces, Storage
from onnstream.stream.store.storage.transfers import address
from onnstream.stream.store.storage.versions import Versions, is_refusal, warn_once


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
        filesystem.close_session = partial(_close_unless_forked, filesystem.close_session, os.getpid())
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


def _close_unless_forked(close: Callable[..., None], opener: int, *session: object) -> None:
    """A forked process keeps its parent's session open. To close it would take the sockets out of the parent's loop."""
    if os.getpid() == opener:
        close(*session)
    else:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # nor may its destructors run, even at the exit


def _etag(details: dict[str, str]) -> str:
    return details.get("ETag", "").strip('"')
