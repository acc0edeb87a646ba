"""Frees space in a bucket with versioning, where a delete only hides a file and a rewrite keeps the old one.

Versioning is there to undo mistakes. So a version goes for good only where the caller names it, and never because it
is hidden: someone may have deleted it by accident.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from onnstream.stream.store.storage.transfers import Answer, address

if TYPE_CHECKING:
    from s3fs import S3FileSystem

logger = logging.getLogger(__name__)

_NO_ID = "null"  # of what is written while versioning is off or suspended
_ASK_AGAIN_SECONDS = 3600  # after a refusal, since each one may be logged as an incident
_REFUSALS = (400, 403, 405, 501)  # a missing right, a locked object, or a service that lacks the call


class Versions:
    """Where the bucket refuses, this says so once and leaves the caller to delete in the usual way."""

    def __init__(self, url: str, client: "S3FileSystem") -> None:
        self._url, self._client = url, client
        self._are_kept = False  # the bucket's answers show it, so no right to ask is needed
        self._refused_until = 0.0

    def notice(self, answer: Answer) -> str:
        """Takes the answer to a request for one file, and gives that version's ID."""
        version = answer.get("VersionId") or _NO_ID
        self._are_kept |= version != _NO_ID or bool(answer.get("DeleteMarker"))
        return version

    def erase(self, path: str, etag: object) -> bool:
        """The versions of a file that have this content. True if the file is gone."""
        if not self._may_erase():
            return False
        with self._unless_refused():
            versions, markers, is_all = self._list(path)
            ours = [each for each in versions if each["ETag"].strip('"') == etag]
            if not (is_all and ours and ours == versions):
                self._client.call_s3("delete_object", **address(path))  # or an older one would come back
                markers = []
            self._delete(path, ours + markers)
            return True
        return False

    def erase_folder(self, path: str) -> bool:
        """Every version in it, so its name must never have been another folder's. True if the folder is gone."""
        if self._may_erase():
            with self._unless_refused():
                versions, markers, is_all = self._list(f"{path}/")
                self._delete(path, versions[::-1] + markers)  # so that what a kill leaves is still listed
                return bool(versions) and is_all
        return False

    def erase_replaced(self, path: str, before: str, now: str) -> None:
        if before != now and self._may_erase():
            with self._unless_refused():
                self._delete(path, [{"Key": address(path)["Key"], "VersionId": before}])

    def may_hide(self, path: str) -> bool:
        """Whether a version of this file may be there to restore."""
        if self._may_erase():
            with self._unless_refused():
                versions, _, is_all = self._list(path)
                return bool(versions) or not is_all
        return self._are_kept

    def _may_erase(self) -> bool:
        return self._are_kept and time.monotonic() >= self._refused_until

    def _list(self, path: str) -> tuple[list[Answer], list[Answer], bool]:
        """Versions and delete markers, newest first, and whether that is all. One page: there may be millions."""
        bucket, _, key = path.partition("/")
        page = self._client.call_s3("list_object_versions", Bucket=bucket, Prefix=key)
        versions, markers = (
            [each for each in page.get(kind, []) if key.endswith("/") or each["Key"] == key]
            for kind in ("Versions", "DeleteMarkers")
        )
        return versions, markers, not page.get("IsTruncated")

    def _delete(self, path: str, versions: list[Answer]) -> None:
        for each in versions:
            try:
                target = address(path) | {"Key": each["Key"], "VersionId": each["VersionId"]}
                self._client.call_s3("delete_object", **target)
            except FileNotFoundError:
                continue

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_refusal(error):
                raise
            self._refused_until = time.monotonic() + _ASK_AGAIN_SECONDS
            warn_once(
                f"The bucket of {self._url} has versioning, and refuses to delete versions. So pruned snapshots and "
                "rewritten files go on taking space. Allow these credentials s3:ListBucketVersions and "
                "s3:DeleteObjectVersion, or add a lifecycle rule that expires noncurrent versions"
            )


def is_refusal(error: OSError) -> bool:
    """Whether S3 has answered, and would answer the same again."""
    answer = getattr(error.__cause__, "response", None) or {}
    return answer.get("ResponseMetadata", {}).get("HTTPStatusCode") in _REFUSALS


@cache
def warn_once(message: str) -> None:
    """In the whole process, which opens a store several times."""
    logger.warning("%s", message)
