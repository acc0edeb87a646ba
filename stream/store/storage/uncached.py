"""Writes the bulk of a large file straight to the disk, past the system's page cache.

A snapshot is made durable at once, so the cache would save no wait. Filling it takes most of a write's processor time.
"""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnstream.stream.store.storage.interface import Pieces

BLOCK_BYTES = 4 << 20
GRAIN_BYTES = 1 << 20  # a multiple of any disk's sector. What is left over goes through the cache, as a small file does
_HUGE_PAGE_BYTES = 2 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none
_of_thread = threading.local()


def write_uncached(path: Path, pieces: Pieces) -> None:
    """The file is not durable until it is synced."""
    with path.open("wb", buffering=0) as file:
        for block in _blocks(pieces):
            done = _write_directly(file.fileno(), block[: len(block) - len(block) % GRAIN_BYTES])
            while done < len(block):
                done += os.write(file.fileno(), block[done:])


def _write_directly(descriptor: int, data: memoryview) -> int:
    """Returns how many bytes it wrote: none where the file system has no such writes."""
    if not data:
        return 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT)
        return os.write(descriptor, data)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _blocks(pieces: Pieces) -> Iterator[memoryview]:
    """The same bytes, in memory that is aligned as a disk needs it. Each block replaces the one before."""
    if not hasattr(_of_thread, "block"):
        memory = np.empty(BLOCK_BYTES + _HUGE_PAGE_BYTES, np.uint8)
        _of_thread.block = memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:BLOCK_BYTES]
    block, filled = _of_thread.block, 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)  # NumPy copies without the GIL
        while count := min(len(rest), BLOCK_BYTES - filled):
            block[filled : filled + count], rest = rest[:count], rest[count:]
            filled = (filled + count) % BLOCK_BYTES
            if not filled:
                yield block.data
    yield block[:filled].data
