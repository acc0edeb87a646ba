"""Safetensors files, streamed out and mapped in.

The library builds a file in memory or on a local disk, and copies arrays as it loads them. A table of gigabytes has to
stream to S3 while the learner goes on, and be shared between the workers of a server.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from onnstream.model.state import Arrays

CHUNK_BYTES = 4 << 20
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_CODES = {np.dtype(bool): "BOOL"} | {
    np.dtype(f"<{kind}{size}"): f"{kind.upper()}{size * 8}"
    for kind, sizes in (("u", (1, 2, 4, 8)), ("i", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def encode_arrays(arrays: Arrays) -> Iterator[bytes | memoryview]:
    """The pieces of the file, which share the arrays' memory."""
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that every array is aligned
    header, offset = {}, 0
    for name, array in widest_first:
        span = [offset, offset + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
    for _, array in widest_first:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]


def view_arrays(file: np.ndarray) -> Arrays:
    """Views into a file's bytes, whose checksum has been verified."""
    start = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES].tobytes(), "little")
    header = json.loads(file[_LENGTH_BYTES:start].tobytes())
    return {
        name: file[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def map_arrays(path: Path, mode: Literal["r", "c"] = "r") -> Arrays:
    """Arrays that all processes share: read-only, or with "c" copied where they are written.

    The file may be deleted, but not changed, while they live.
    """
    return view_arrays(np.asarray(np.memmap(path, np.uint8, mode=mode)))
