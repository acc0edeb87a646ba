"""Finds the files that a list of paths stands for, and the columns that their folders' names hold."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from onnstream.model.errors import ConfigError
from onnstream.stream.files.opening import STANDARD_INPUT, require_files

_PARTITION = re.compile(r"[^=]+=.*")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_MARKER = re.compile(r"_(SUCCESS|temporary|(common_)?metadata|(started|committed)_\w+)|.*(\.crc|_\$folder\$)")
_NO_ROWS = re.compile(r"\..*|_[^=]*|readme(\.\w+)?|(.*[-.])?manifest(\.\w+)?|.*\.metadata", re.IGNORECASE)
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def files_in(paths: Sequence[Path]) -> list[Path]:
    require_files(paths)
    files = []
    for path in paths:
        if len(paths) > 1 and _MARKER.fullmatch(path.name):  # the shell found it for a *
            continue
        if path == STANDARD_INPUT or not path.is_dir():
            files.append(path)
        elif parts := list(_parts_of(path)):
            files += parts
        else:
            raise ConfigError(f"the folder {path} holds no files to read. Name one that does")
    return files


def partition_of(path: Path) -> dict[str, str]:
    """The values of the folders such as day=2025-03-01 that lie right above a file."""
    folders = list(takewhile(_PARTITION.fullmatch, reversed(path.parts[:-1])))
    pairs = (folder.split("=", 1) for folder in reversed(folders))
    return {unquote(name): "" if value == _NO_VALUE else unquote(value) for name, value in pairs}


def _parts_of(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=_by_name):
        if kind := _TABLE_LOGS.get(path.name):
            raise ConfigError(
                f"{folder} is a {kind} table, whose files also hold the rows that were deleted or replaced. "
                "Export it as plain Parquet, or name its current files"
            )
        if _MARKER.fullmatch(path.name) or _NO_ROWS.fullmatch(path.name):
            continue
        if path.suffix == ".toml":
            raise ConfigError(f"{folder} is a folder. Name the files in it, as {folder / '*.csv'}: {path} is no log")
        yield from _parts_of(path) if path.is_dir() else [path]


def _by_name(path: Path) -> tuple[list[str | int], str]:
    """Numbers count by their value, so that hour=2 comes before hour=10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", path.name))], path.name
