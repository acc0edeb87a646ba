"""Knows a file again by what its rows hold, whatever its name, packing or line ends."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from onnstream.stream.files.blocks import Contents


class RowPlace(NamedTuple):
    row: int  # from 0, counting the bad ones too
    item: int = 0  # the index in a row that is an array of events


class Mark(NamedTuple):
    """How far a file was read. It fits every file that begins with the same rows."""

    head: int  # a digest of the first row, to find the mark by
    partition: int  # a digest of the folders such as day=1 above the file, or 0
    row: int
    item: int
    size: int  # of the contents up to that place, and of its row too if it lies inside one
    digest: int  # of those contents
    is_end: bool

    @property
    def place(self) -> RowPlace:
        return RowPlace(self.row, self.item)


class Marks:
    def __init__(self, saved: np.ndarray | None = None) -> None:
        self._by_head: dict[int, set[Mark]] = defaultdict(set)
        for *numbers, is_end in saved.tolist() if saved is not None else ():
            self.add(Mark._make([*numbers, bool(is_end)]))

    def add(self, mark: Mark) -> None:
        self._by_head[mark.head].add(mark)

    def with_head(self, head: int, partition: int) -> list[Mark]:
        """The shortest first. The same rows are other events under day=2 than under day=1, but not under neither."""
        marks = [mark for mark in self._by_head.get(head, ()) if not partition or mark.partition in (0, partition)]
        return sorted(marks, key=lambda mark: (mark.size, mark.place, mark.is_end))

    def as_array(self, added: Iterable[Mark], outrun: Iterable[Mark]) -> np.ndarray:
        """A file's end is kept when the file has grown, since a copy from before that may turn up."""
        kept = set().union(*self._by_head.values()) - {mark for mark in outrun if not mark.is_end}
        return np.array(sorted(kept.union(added)), np.uint64).reshape(-1, len(Mark._fields))


@dataclass(frozen=True)
class Trail:
    """What a file holds before one of its blocks."""

    partition: int
    head: int = 0
    rows: int = 0
    size: int = 0
    hasher: xxh3_64 = field(default_factory=xxh3_64)

    def head_with(self, contents: Contents) -> int:
        if self.rows or not len(contents.ends):
            return self.head
        return xxh3_64_intdigest(contents.data[: contents.ends[0]].rstrip(b"\n"))

    def after(self, contents: Contents) -> Self:
        rows, size = self.rows + len(contents.ends), self.size + len(contents.data)
        return type(self)(self.partition, self.head_with(contents), rows, size, self._hasher_at(contents, size))

    def fits(self, mark: Mark, contents: Contents) -> bool:
        """For a mark that lies in the block."""
        return self._hasher_at(contents, mark.size).intdigest() == mark.digest

    def mark_at(self, place: RowPlace, contents: Contents) -> Mark:
        """For a place in the block."""
        rows = place.row + (place.item > 0) - self.rows
        size = self.size + (int(contents.ends[rows - 1]) if rows else 0)
        digest = self._hasher_at(contents, size).intdigest()
        return Mark(self.head_with(contents), self.partition, *place, size, digest, False)

    def mark(self, *, is_end: bool) -> Mark:
        return Mark(self.head, self.partition, self.rows, 0, self.size, self.hasher.intdigest(), is_end)

    def _hasher_at(self, contents: Contents, size: int) -> xxh3_64:
        hasher = self.hasher.copy()
        hasher.update(memoryview(contents.data)[: size - self.size])
        return hasher
