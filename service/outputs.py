"""A file of results that a command writes as it goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def whole_or_absent(path: Path) -> Iterator[TextIO]:
    """A run that fails leaves no file that could pass for all its rows."""
    with path.open("w", newline="", encoding="utf-8") as file:
        try:
            yield file
        except Exception:
            if path.is_file() and not path.is_symlink():
                path.unlink()
            raise
