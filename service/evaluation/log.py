"""One pass over the files of logged choices, which counts what it leaves out."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from onnstream.model.errors import Failure
from onnstream.service.config import Config
from onnstream.service.evaluation.choices import LoggedChoices
from onnstream.service.evaluation.learned import LearnedEvents
from onnstream.stream.files.blocks import Block, Fault
from onnstream.stream.files.folders import files_in
from onnstream.stream.files.marks import Marks
from onnstream.stream.files.opening import name_of
from onnstream.stream.files.read_ahead import ReadAhead
from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.unread import Piece, contents_of, unread_pieces
from onnstream.stream.rejections import Rejections

STOPPED = "stopped before the log's end, so there is no estimate"


class LogForm(Protocol):
    """Where a log's candidates come from."""

    selection: Selection

    def choices_in(self, block: Block, first_line: int, faults: list[Fault]) -> Iterator[LoggedChoices]: ...


class ChoiceLog:
    """A file that is given twice is read once. `quiet` logs no bad rows, for a second pass."""

    def __init__(
        self, paths: Sequence[Path], config: Config, form: LogForm, learned: LearnedEvents | None, *, quiet: bool
    ) -> None:
        self._name, self._form, self._learned = ", ".join(map(name_of, paths)), form, learned
        selection = replace(form.selection, with_contents=bool(learned) or len(files_in(paths)) > 1)
        self._files = Files(paths, config.files, config.limits, selection, quiet=quiet)
        self._log = None if quiet else Rejections()
        self._examples: dict[str, str] = {}
        self.rejected: Counter[str] = Counter()
        self.events = 0  # that were handed on
        self.already_learned = 0
        self.repeated = 0  # rows that an earlier file held too
        self.unchecked = 0  # of the events, those whose time could not show whether they were learned
        self.fraction_read: float | None = None

    def read(self, stopping: threading.Event) -> Iterator[LoggedChoices]:
        """Fails at the end if most rows were rejected."""
        with closing(ReadAhead(self._choices(), lambda logged: logged, workers=1)) as ahead:
            yield from ahead.until(stopping)
        if stopping.is_set():
            raise Failure(STOPPED)
        self._require_events()

    def _require_events(self) -> None:
        rejected = self.rejected.total()
        rows = rejected + self.events + self.already_learned
        if not rows:
            raise Failure(f"nothing to evaluate in {self._name}: it has no rows")
        if 2 * rejected > rows:
            reason, count = self.rejected.most_common(1)[0]
            raise Failure(
                f"{rejected:,} of {rows:,} rows were rejected, {count:,} of them as {reason}, so there is no estimate. "
                f"The first is {self._examples[reason]}"
            )

    def _choices(self) -> Iterator[LoggedChoices]:
        of_model = self._learned.marks() if self._learned else Marks()
        part = None  # the number of a file that is a part of a learned one
        for piece in unread_pieces(self._files, self._learned.marks() if self._learned else Marks(), quiet=True):
            self.fraction_read = piece.fraction_read or self.fraction_read
            if found := piece.found:
                start = found.row + (found.item > 0)
                if found in of_model.with_head(found.head, found.partition):
                    self.already_learned += start
                else:
                    self.repeated += start
            if not (block := piece.block):
                continue
            if not piece.trail.rows:  # a file that begins as a learned one does, and fits no mark, is a part of it
                head = piece.trail.head_with(contents_of(block))
                part = piece.file if not any(piece.start) and of_model.with_head(head, piece.trail.partition) else None
            if piece.file == part:
                self.already_learned += len(block.lines)
            else:
                yield from self._choices_in(block, _first_line(piece, block))

    def _choices_in(self, block: Block, first_line: int) -> Iterator[LoggedChoices]:
        faults = list(block.faults)
        for logged in self._form.choices_in(block, first_line, faults):
            if self._learned:
                is_learned = self._learned.match(logged.events)
                logged = logged[~is_learned] if is_learned.any() else logged
                self.already_learned += int(is_learned.sum())
                self.unchecked += int(np.isnan(logged.events.times).sum()) if self._learned.knows_times else len(logged)
            if len(logged):
                self.events += len(logged)
                yield logged
        for fault in sorted(fault for fault in faults if fault.line >= first_line):
            self.rejected[fault.reason] += 1
            self._examples.setdefault(fault.reason, f"{block.place_of(fault)}: {fault.detail}")
            if self._log:
                self._log.add(fault.reason, block.place_of(fault), fault.detail)


def _first_line(piece: Piece, block: Block) -> int:
    """Of the block's rows that have not been read before. A row of several events goes whole."""
    if (passed := piece.start.row + (piece.start.item > 0) - piece.trail.rows) <= 0:
        return 0
    return sorted([*block.lines.tolist(), *(fault.line for fault in block.faults)])[passed - 1] + 1
