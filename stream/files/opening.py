"""Opens a file or standard input, unpacks it, and cuts text into runs."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from onnstream.model.errors import ConfigError, Failure

STANDARD_INPUT = Path("-")
UNDECODED = re.compile("[\udc80-\udcff]")
WRONG_ENCODING = 'is not UTF-8. Save the file so, or set [files] encoding, such as "cp1252"'
_HEAD_BYTES = 1 << 16


class Lines(NamedTuple):
    text: str  # a byte that the encoding lacks is a lone surrogate
    first: int  # the number of the first line, from 1
    fraction_read: float | None
    lacks_line_end: bool = False  # the file ends without the one that the text ends in


class CutOff(Failure):
    """A file ends too early, so the rows before this error are not all."""

    @classmethod
    def in_row(cls, name: str, sign: str) -> Self:
        return cls(f"{name} is cut off: {sign}. Copy it again, or mend or remove that row")


class EmptyFile(Failure):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty")


class _Streams:
    """Unpacks streams that follow each other. bz2.open and lzma.open silently stop at a damaged or padded one."""

    def __init__(
        self, packed: io.BufferedReader, new_unpacker: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
    ) -> None:
        self._packed, self._new_unpacker, self._unpacker = packed, new_unpacker, new_unpacker()

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._unpacker.eof:
                pieces = chain([self._unpacker.unused_data], iter(self._packed.read1, b""))
                if not (data := next(filter(None, (piece.lstrip(b"\0") for piece in pieces)), b"")):
                    return b""
                self._unpacker = self._new_unpacker()
            elif self._unpacker.needs_input and not (data := self._packed.read1()):
                raise EOFError("the data has no end")
            if unpacked := self._unpacker.decompress(data, size):
                return unpacked


# By how the content begins, since a pipe has no name to go by.
_UNPACKERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda packed: _Streams(packed, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\0": lambda packed: _Streams(packed, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)),
    rb"\x28\xb5\x2f\xfd|P\x2a\x4d\x18": lambda packed: pa.input_stream(packed, "zstd"),
    rb"\x04\x22\x4d\x18": lambda packed: pa.input_stream(packed, "lz4"),
}


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def is_rereadable(path: Path) -> bool:
    return path != STANDARD_INPUT and path.is_file()


def as_bytes(text: str) -> bytes:
    """With the bytes that could not be decoded as they were."""
    return text.encode(errors="surrogateescape")


def _count_lines(text: str) -> int:
    """Several times quicker than `str.count`."""
    return int(np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) == ord("\n")))


def open_bytes(path: Path) -> io.BufferedReader:
    # Not sys.stdin: Python aborts at exit if a thread is still waiting on that.
    return io.BufferedReader(io.FileIO(os.dup(0) if path == STANDARD_INPUT else path))


def require_files(paths: Sequence[Path]) -> None:
    """Finds a wrong name before the files ahead of it have been worked through."""
    for path in paths:
        if path != STANDARD_INPUT and not path.exists():
            raise ConfigError(f"{path} does not exist. Check the name and the working directory")


class _Unpacked(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes], name: str) -> None:
        self._read, self._name, self._position = read, name, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer, so that a file's format is told from as many bytes however a pipe delivers them."""
        filled = 0
        try:
            while filled < len(buffer) and (piece := self._read(min(len(buffer) - filled, _HEAD_BYTES))):
                buffer[filled : filled + len(piece)] = piece
                filled += len(piece)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise CutOff(f"{self._name} is cut off or damaged ({error}). Copy or pack it again") from None
        self._position += filled
        return filled


class OpenFile(closing[Any]):
    def __init__(self, path: Path) -> None:
        self.name = name_of(path)
        self.packed = packed = open_bytes(path)
        super().__init__(packed)
        self._size = os.fstat(packed.fileno()).st_size if packed.seekable() else 0
        unpack = next((unpack for start, unpack in _UNPACKERS.items() if re.match(start, packed.peek())), None)
        self.is_packed = unpack is not None
        read = unpack(packed).read if unpack else packed.read1
        self.bytes = io.BufferedReader(_Unpacked(read, self.name), _HEAD_BYTES)
        self.head = self.bytes.peek()

    @property
    def fraction_read(self) -> float | None:
        return self.packed.tell() / self._size if self._size else None

    def lines(self, encoding: str, size: int, longest: int) -> Iterator[Lines]:
        """Runs of about `size` characters, each ending in \\n. Of a line past `longest`, enough is kept to show it."""

        def whole_lines(text: io.TextIOWrapper) -> tuple[str, bool]:
            if not (run := text.read(size)):
                return "", False
            run += text.readline(longest + 1)
            if run.endswith("\n"):
                return run, False
            while (rest := text.readline(size)) and not rest.endswith("\n"):
                pass
            return run + "\n", not rest

        return self._runs(encoding, whole_lines)

    def pieces(self, encoding: str, size: int) -> Iterator[Lines]:
        """Runs of `size` characters, which may end anywhere in a line."""
        return self._runs(encoding, lambda text: (text.read(size), False))

    def _runs(self, encoding: str, read: Callable[[io.TextIOWrapper], tuple[str, bool]]) -> Iterator[Lines]:
        text = io.TextIOWrapper(self.bytes, encoding, errors="surrogateescape")
        first, mark = 1, "\ufeff"
        try:
            for run, lacks_line_end in iter(lambda: read(text), ("", False)):
                yield Lines(run.removeprefix(mark), first, self.fraction_read, lacks_line_end)
                first, mark = first + _count_lines(run), ""
        except UnicodeError as error:
            raise Failure(
                f"{self.name} is cut off, or is not {encoding} text ({error}). Check it, and [files] encoding"
            ) from None
