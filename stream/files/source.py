"""Files as a source for the learning loop."""

import queue
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.kernels.threads import available_cpus
from onnstream.model.state import State
from onnstream.stream.files.backlog import Backlog, EncodedPiece, LoggedCtr, RejectedRow
from onnstream.stream.files.conversion_column import ConversionColumn
from onnstream.stream.files.folders import files_in
from onnstream.stream.files.marks import Marks
from onnstream.stream.files.opening import name_of
from onnstream.stream.files.overlap import Overlap
from onnstream.stream.files.read_ahead import ReadAhead
from onnstream.stream.files.reading import BLOCK_CHARACTERS, Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.files.unread import unread_pieces
from onnstream.stream.history import History
from onnstream.stream.rejections import Rejections
from onnstream.stream.source import Cause, News, SourceStats

MOST_REJECTED = 10_000  # in one read, so that a long stretch of them neither fills the memory nor goes unnoticed
_MOST_WORKERS = 6
_PATIENCE_SECONDS = 0.2


class FileSource:
    """The events of several files, in order, but for those that `history` or an earlier file has taught.

    Only with a history is there a position. `quiet` logs neither bad rows nor doubts, for a second pass.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        settings: FileSettings,
        features: FeatureSettings,
        limits: LimitSettings,
        *,
        carried: tuple[str, ...] = (),
        keep: Sequence[str] = (),
        converted_at: str | None = None,
        history: History | None = None,
        logged: LoggedCtr | None = None,
        quiet: bool = False,
    ) -> None:
        encoder = Encoder(features, limits, carried=carried, converted_at=converted_at)
        self._empty = empty = replace(encoder.empty(), kept=np.empty((0, len(keep)), object) if keep else None)
        self._conversions = ConversionColumn(converted_at, features, limits) if converted_at else None
        self._log = None if quiet else Rejections()
        self._rejected: Counter[str] = Counter()
        self._news: Counter[Cause] = Counter()
        self._backlog = Backlog(empty)
        self._fractions: tuple[float | None, float | None] = (None, None)  # before and after the newest block
        self._block_events = 0
        self._ended = False
        self.last_rejected: list[RejectedRow] = []  # along with the last read
        self.taught_by_topic = 0  # rows that were passed over for their time

        self._history = history
        self._marks = Marks(history.marks if history else None)
        self._overlap = Overlap(history, features.fields)

        workers = min(_MOST_WORKERS, max(1, available_cpus() // 2))
        selection = Selection.for_learning(features, carried, converted_at=converted_at).keeping(keep)
        selection = replace(selection, with_contents=history is not None or len(files_in(paths)) > 1)
        self._files = Files(paths, settings, limits, selection, workers * BLOCK_CHARACTERS, quiet=quiet)
        pieces = unread_pieces(self._files, Marks(history.marks if history else None), quiet=quiet)
        self._ahead = ReadAhead(pieces, lambda piece: EncodedPiece.of(piece, encoder, empty, keep, logged), workers)

    @property
    def rejected(self) -> int:
        """By this source, where `stats` counts over the model's life."""
        return self._rejected.total()

    @property
    def already_read(self) -> int:
        """The rows that were passed over because a file with the same ones had been read."""
        return sum(mark.row for mark in self._backlog.found)

    @property
    def from_taught_times(self) -> int:
        """The events that may be an earlier run's, in a joined or rolled file. A stopped run's rest is no such."""
        return self._overlap.from_taught_times if all(mark.is_end for mark in self._backlog.found) else 0

    def read(self, count: int) -> Batch | None:
        """A batch is short only at the end, or where MOST_REJECTED rows were rejected along with it."""
        backlog, deadline = self._backlog, time.monotonic() + _PATIENCE_SECONDS
        self.last_rejected = []
        # One event more shows which rejected rows lie before it.
        while len(backlog) <= count and backlog.rejected_rows < MOST_REJECTED and not self._ended:
            if time.monotonic() > deadline or not self._fetch():
                return self._empty  # a short batch here would make the model depend on timing
        batch, self.last_rejected = backlog.take(count, MOST_REJECTED)
        for _, where, fault, *_ in self.last_rejected:
            self._rejected[fault.reason] += 1
            self._news[Cause(fault.reason, fault.field)] += 1
            if self._log:
                self._log.add(fault.reason, where, fault.detail)
        if self._history:
            self._overlap.note(batch)
        return batch if len(batch) or self.last_rejected else None

    def news(self) -> News:
        rejected, self._news = self._news, Counter()
        return News(rejected)

    def position(self) -> State:
        """A checkpoint's place on the topic is kept, or the learner would read the topic all over again."""
        assert self._history
        marks = self._marks.as_array(self._backlog.marks(), outrun=self._backlog.found)
        return self._history.after_files(marks, self._overlap.period, self.stats().rejected).position()

    def checkpointed(self, position: State) -> None:
        pass

    def stats(self) -> SourceStats:
        before, after = self._fractions
        unread = min(1.0, len(self._backlog) / max(1, self._block_events))
        fraction = None if after is None else after - unread * (after - (before or 0.0))
        rejected = self._rejected + Counter(self._history.rejected if self._history else ())
        return SourceStats(rejected=dict(rejected), fraction_read=fraction)

    def close(self) -> None:
        self._ahead.close()

    def _fetch(self) -> bool:
        """Says whether anything came in time."""
        try:
            encoded = self._ahead.next()
        except queue.Empty:
            return False
        if encoded is None:
            self._ended = True
            return True
        if self._conversions and encoded.piece.block:
            self._conversions.watch(encoded.piece.block)
        is_taught = self._overlap.taught_by_topic(encoded.batch, name_of(self._files.paths[encoded.piece.file]))
        if is_taught.any():
            self.taught_by_topic += int(is_taught.sum())
            encoded = encoded.without(is_taught)
        self._backlog.add(encoded)
        if (fraction := encoded.piece.fraction_read) is not None:
            self._fractions, self._block_events = (self._fractions[1], fraction), len(encoded.batch)
        return True
