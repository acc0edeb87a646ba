"""The few file operations that a store needs, made atomic and durable on a local disk and on S3."""

from onnstream.stream.store.settings import S3_SCHEME
from onnstream.stream.store.storage.bucket import Bucket
from onnstream.stream.store.storage.folder import Folder
from onnstream.stream.store.storage.interface import Storage


def open_storage(url: str) -> Storage:
    return Bucket(url) if url.startswith(S3_SCHEME) else Folder(url)
