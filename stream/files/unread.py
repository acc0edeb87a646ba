"""Finds the part of each file that has not been read before."""

import logging
import pickle
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import IO, NamedTuple

from xxhash import xxh3_64_intdigest

from onnstream.stream.files.blocks import Block, Contents
from onnstream.stream.files.folders import partition_of
from onnstream.stream.files.marks import Mark, Marks, RowPlace, Trail
from onnstream.stream.files.opening import is_rereadable, name_of
from onnstream.stream.files.reading import Files

log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """A step through a file. With no block, it only tells of progress."""

    file: int
    fraction_read: float | None = None
    block: Block | None = None
    trail: Trail = Trail(0)  # before the block
    start: RowPlace = RowPlace(0)  # of the file's first unread row
    found: Mark | None = None  # given once, where the file was read before
    reached: Mark | None = None  # at the end of this piece


def contents_of(block: Block) -> Contents:
    return block.contents or Contents.of([])


def unread_pieces(files: Files, marks: Marks, *, quiet: bool) -> Iterator[Piece]:
    """Each file is added to `marks` in turn, so that one that is given twice is read once."""
    for number in range(len(files.paths)):
        with ExitStack() as stack:
            found, rest = yield from _Search(files, number, stack).run(marks, quiet=quiet)
            start, trail = found.place if found else RowPlace(0), _first_trail(files, number)
            yield Piece(number, found=found)
            for before, block, trail in rest:
                if found and RowPlace(trail.rows) <= start:
                    yield Piece(number, block.fraction_read)
                else:
                    yield Piece(number, block.fraction_read, block, before, start, reached=trail.mark(is_end=False))
        if trail.rows:
            marks.add(end := trail.mark(is_end=True))
            yield Piece(number, reached=end)


class _TracedBlock(NamedTuple):
    before: Trail
    block: Block
    after: Trail


def _first_trail(files: Files, number: int) -> Trail:
    partition = sorted(partition_of(files.paths[number].absolute()).items())
    return Trail(xxh3_64_intdigest(ascii(partition).encode()) if partition else 0)


def _traced(trail: Trail, blocks: Iterator[Block]) -> Iterator[_TracedBlock]:
    for block in blocks:
        before, trail = trail, trail.after(contents_of(block))
        yield _TracedBlock(before, block, trail)


class _Search:
    """Looks for the furthest mark that fits one file. No row is passed over until all up to a mark have been seen."""

    def __init__(self, files: Files, number: int, stack: ExitStack) -> None:
        self._files, self._number, self._stack = files, number, stack
        self._path = files.paths[number]
        self._blocks = stack.enter_context(closing(files.blocks_of(number)))
        # The blocks from the last mark that fitted on: the trail before them, their number, and a pipe's copy of them.
        self._doubted_from, self._doubted = _first_trail(files, number), 0
        self._copy: IO[bytes] | None = None

    def run(self, marks: Marks, *, quiet: bool) -> Generator[Piece, None, tuple[Mark | None, Iterator[_TracedBlock]]]:
        """Returns that mark, and the file from its block or an earlier one."""
        found, waiting, is_alike = None, [], False
        for step in (steps := _traced(self._doubted_from, self._blocks)):
            if not step.before.rows:
                waiting = marks.with_head(step.after.head, step.after.partition) if step.after.rows else []
                is_alike = bool(waiting)
            while waiting and waiting[0].size <= step.after.size:
                if step.before.fits(mark := waiting.pop(0), contents_of(step.block)):
                    found, self._doubted_from, self._doubted = mark, step.before, 0
            if step.after.rows and not waiting and not self._doubted:
                rest: Iterator[_TracedBlock] = chain([step], steps)
                break
            if not is_alike:
                if step.block.contents is None:  # nothing is to be recognised
                    return None, chain([step], steps)
                continue
            self._keep(step.block)
            if not waiting:
                rest = self._again()
                break
            yield Piece(self._number, step.block.fraction_read)
        else:
            rest = self._again() if self._doubted else iter(())
        if is_alike and not found and not quiet:
            log.warning(
                "%s begins like a file that was learned, but is shorter or differs further on. It is learned whole",
                name_of(self._path),
            )
        return found, rest

    def _keep(self, block: Block) -> None:
        if not is_rereadable(self._path):
            self._copy = self._copy or self._stack.enter_context(tempfile.TemporaryFile(prefix="onnstream-"))  # noqa: SIM115
            if not self._doubted:
                self._copy.seek(0)
            pickle.dump(block, self._copy)
        self._doubted += 1

    def _again(self) -> Iterator[_TracedBlock]:
        if copy := self._copy:
            copy.seek(0)
            return _traced(self._doubted_from, chain((pickle.load(copy) for _ in range(self._doubted)), self._blocks))
        blocks = self._stack.enter_context(closing(self._files.blocks_of(self._number)))
        return _traced(_first_trail(self._files, self._number), blocks)
