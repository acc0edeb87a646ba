"""Moves large files to and from S3 over many connections, since one carries only about 90 MB/s.

The requests run on the client's own event loop. A pool's threads would keep the process alive while a store hangs.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from s3fs import S3FileSystem

Result = TypeVar("Result")
Answer = dict[str, Any]

CONNECTIONS = 16
PART_BYTES = 16 << 20  # larger than a range, since a put costs over twelve times as much as a read
RANGE_BYTES = 8 << 20
_MAX_PARTS = 10_000  # S3's limit


def address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def upload(client: "S3FileSystem", path: str, pieces: Sequence[bytes | memoryview]) -> Answer:
    """The file appears whole or not at all. Only the parts that are on their way are copied."""
    size = sum(map(len, pieces))
    if size <= PART_BYTES:
        return client.call_s3("put_object", **address(path), Body=b"".join(pieces))
    target = address(path) | {"UploadId": client.call_s3("create_multipart_upload", **address(path))["UploadId"]}
    try:
        requests = (
            client._call_s3("upload_part", **target, PartNumber=number, Body=part)
            for number, part in enumerate(_parts(pieces, max(PART_BYTES, -(-size // _MAX_PARTS))), 1)
        )
        with closing(_in_order(client, requests)) as answers:
            parts = [{"PartNumber": number, "ETag": answer["ETag"]} for number, answer in enumerate(answers, 1)]
        return client.call_s3("complete_multipart_upload", **target, MultipartUpload={"Parts": parts})
    except BaseException:
        with suppress(Exception):  # the first error says more, and the writer clears up once the store is back
            client.call_s3("abort_multipart_upload", **target)
        raise


def download(client: "S3FileSystem", path: str) -> Iterator[bytes]:
    """The file's bytes in order. It reads no further ahead than one range for each connection."""
    size = client.call_s3("head_object", **address(path))["ContentLength"]
    starts = range(0, size, RANGE_BYTES)
    return _in_order(client, (client._cat_file(path, start=at, end=min(at + RANGE_BYTES, size)) for at in starts))


def unfinished_uploads(client: "S3FileSystem", folder: str) -> dict[str, str]:
    """The path of each, by its ID. No listing of files shows their parts, but they are charged for."""
    bucket, _, prefix = folder.partition("/")
    found, after = dict[str, str](), dict[str, str]()
    while True:
        page = client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/", **after)
        found |= {each["UploadId"]: f"{bucket}/{each['Key']}" for each in page.get("Uploads", [])}
        if not page.get("IsTruncated"):
            return found
        after = {"KeyMarker": page.get("NextKeyMarker", ""), "UploadIdMarker": page["NextUploadIdMarker"]}


def _parts(pieces: Iterable[bytes | memoryview], part_bytes: int) -> Iterator[bytes]:
    """All but the last are of one size, which some services require."""
    views, room = list[memoryview](), part_bytes
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*views, rest[:room]])
            views, room, rest = [], part_bytes, rest[room:]
        views.append(rest)
        room -= len(rest)
    if room < part_bytes:
        yield b"".join(views)


def _in_order(client: "S3FileSystem", requests: Iterable[Coroutine[Any, Any, Result]]) -> Generator[Result, None, None]:
    """Their results. A failure, or a reader who stops, cancels those that are under way."""
    under_way: deque[Future[Result]] = deque()
    try:
        for request in requests:
            under_way.append(asyncio.run_coroutine_threadsafe(request, client.loop))
            if len(under_way) == CONNECTIONS:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        for future in under_way:
            future.cancel()
