"""Opens a file or standard input, unpacks gzip, and cuts text into runs of whole lines."""

import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from model.errors import ConfigError, Failure

log = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")
UNDECODED = re.compile("[\udc80-\udcff]")
WRONG_ENCODING = 'is not UTF-8. Save the file so, or set [files] encoding, such as "cp1252"'
_GZIP_MAGIC = b"\x1f\x8b"


class Lines(NamedTuple):
    text: str  # each line ends in \n; a byte that the encoding lacks is a lone surrogate
    first: int  # the number of the first line, from 1
    fraction_read: float | None


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def open_bytes(path: Path) -> io.BufferedReader:
    # Not sys.stdin: Python aborts at exit if a thread is still waiting on that.
    return io.BufferedReader(io.FileIO(os.dup(0) if path == STANDARD_INPUT else path))


def require_files(paths: Sequence[Path]) -> None:
    """Finds a wrong name before the files ahead of it have been worked through."""
    for path in paths:
        if path.is_dir():
            raise ConfigError(f"{path} is a folder. Name the files in it, as {path / '*.csv'}")
        if path != STANDARD_INPUT and not path.exists():
            raise ConfigError(f"{path} does not exist. Check the name and the working directory")


class _Unpacked(io.RawIOBase):
    """Ends where a cut-off gzip stream does, so that all before that point is used."""

    def __init__(self, packed: io.BufferedReader, name: str) -> None:
        self._gzip = gzip.GzipFile(fileobj=packed)
        self._name = name
        self.cut_off = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.cut_off else self._gzip.readinto1(buffer)
        except EOFError:
            self.cut_off = True
            return 0
        except (gzip.BadGzipFile, zlib.error) as error:
            raise Failure(f"{self._name} is a damaged gzip file ({error}). Copy or pack it again") from None


class OpenFile(closing[Any]):
    def __init__(self, path: Path) -> None:
        self.name = name_of(path)
        self.packed = open_bytes(path)
        super().__init__(self.packed)
        self._size = os.fstat(self.packed.fileno()).st_size if self.packed.seekable() else 0
        self._unpacked = _Unpacked(self.packed, self.name) if self.packed.peek().startswith(_GZIP_MAGIC) else None
        self._bytes = io.BufferedReader(self._unpacked) if self._unpacked else self.packed
        self.head = self._bytes.peek()

    def lines(self, encoding: str, size: int, longest: int) -> Iterator[Lines]:
        """Runs of about `size` characters. Of a line past `longest`, only enough is kept to show that it is."""
        text = io.TextIOWrapper(self._bytes, encoding, errors="surrogateescape")
        first = 1
        try:
            while run := text.read(size):
                run += text.readline(longest + 1)
                if not run.endswith("\n"):
                    while (rest := text.readline(size)) and not rest.endswith("\n"):
                        pass
                    is_cut = not rest and self._unpacked and self._unpacked.cut_off
                    run = run[: run.rfind("\n") + 1] if is_cut else run + "\n"
                fraction_read = self.packed.tell() / self._size if self._size else None
                yield Lines(run.removeprefix("\ufeff") if first == 1 else run, first, fraction_read)
                first += run.count("\n")
        except UnicodeError as error:
            raise Failure(f"{self.name} is not {encoding} text ({error}). Check [files] encoding") from None
        if self._unpacked and self._unpacked.cut_off:
            log.warning("%s is cut off at line %d; the lines before that were read", self.name, first)
