"""The events and the rejected rows that have been read and not yet handed on, each with its place in its file."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.stream.files.blocks import Fault
from onnstream.stream.files.marks import Mark, RowPlace
from onnstream.stream.files.unread import Piece, contents_of
from onnstream.stream.source import sortable

LoggedCtr = Callable[[int, np.ndarray], np.ndarray]  # from outside the files: by a file's number and its lines


class RejectedRow(NamedTuple):
    place: RowPlace
    where: str  # as the log names it
    fault: Fault
    kept: tuple[str, ...]
    events_before: int = 0  # in the batch that it is taken with


@dataclass(frozen=True)
class EncodedPiece:
    piece: Piece
    batch: Batch
    places: np.ndarray  # int64 [events, 2]
    rejected: list[RejectedRow]

    @classmethod
    def of(
        cls, piece: Piece, encoder: Encoder, empty: Batch, keep: Sequence[str] = (), logged: LoggedCtr | None = None
    ) -> Self:
        """From the file's first unread row on."""
        if not (block := piece.block):
            return cls(piece, empty, np.empty((0, 2), np.int64), [])
        encoded, fault_lines = block.encode(encoder), np.array([fault.line for fault in block.faults], np.int64)
        rows = piece.trail.rows + np.arange(len(block.lines)) + np.searchsorted(fault_lines, block.lines)
        fault_rows = piece.trail.rows + np.arange(len(fault_lines)) + np.searchsorted(block.lines, fault_lines)
        faults = [(RowPlace(int(rows[bad.origin]), bad.item), block.fault_of(bad)) for bad in encoded.rejections]
        faults += [(RowPlace(row), fault) for row, fault in zip(fault_rows.tolist(), block.faults, strict=True)]
        batch, kept = encoded.batch, [("",) * len(keep)] * len(faults)
        if logged:
            batch = replace(batch, logged_ctr=logged(piece.file, block.lines[encoded.origins]))
        if keep:
            cells = block.cells(keep, encoded)
            kept[: len(encoded.rejections)] = cells[len(batch) :]
            batch = replace(batch, kept=np.array(cells[: len(batch)], object).reshape(-1, len(keep)))
        in_order = sorted(zip(faults, kept, strict=True))
        rejected = [RejectedRow(at, block.place_of(bad), bad, own) for (at, bad), own in in_order if at >= piece.start]
        places = np.column_stack([rows[encoded.origins], encoded.items])
        seen = int(np.searchsorted(sortable(*places.T), sortable(*np.array(piece.start))))
        return cls(piece, batch[seen:], places[seen:], rejected)

    def without(self, events: np.ndarray) -> Self:
        return replace(self, batch=self.batch[~events], places=self.places[~events])

    def events_before_rejected(self) -> list[int]:
        places = np.array([rejected.place for rejected in self.rejected], np.int64).reshape(-1, 2)
        return np.searchsorted(sortable(*self.places.T), sortable(*places.T)).tolist()


class _Held(NamedTuple):
    encoded: EncodedPiece
    events_before: int  # in all the pieces
    rejected_before: int


class Backlog:
    def __init__(self, empty: Batch) -> None:
        self.found: list[Mark] = []  # the earlier marks of the files that have been reached
        self._events = empty
        self._rejected: deque[tuple[int, RejectedRow]] = deque()  # each after the count of all the events before it
        self._pieces: deque[_Held] = deque()
        self._taken_events = self._taken_rejected = 0
        self._reached: dict[int, Mark] = {}  # by file

    def __len__(self) -> int:
        return len(self._events)

    @property
    def rejected_rows(self) -> int:
        return len(self._rejected)

    def add(self, encoded: EncodedPiece) -> None:
        events = self._taken_events + len(self._events)
        self._pieces.append(_Held(encoded, events, self._taken_rejected + len(self._rejected)))
        if encoded.rejected:
            counts = (events + count for count in encoded.events_before_rejected())
            self._rejected.extend(zip(counts, encoded.rejected, strict=True))
        if len(encoded.batch):
            self._events = Batch.concat([self._events, encoded.batch])
        self._pass_pieces()

    def take(self, count: int, most_rejected: int) -> tuple[Batch, list[RejectedRow]]:
        """Up to `count` events, and the rejected rows up to the next. It ends early after `most_rejected` of those."""
        end, rejected = self._taken_events + min(count, len(self._events)), []
        while self._rejected and self._rejected[0][0] <= end:
            events_before, row = self._rejected.popleft()
            rejected.append(row._replace(events_before=events_before - self._taken_events))
            if len(rejected) == most_rejected:
                end = events_before
                break
        count = end - self._taken_events
        batch, self._events = self._events[:count], self._events[count:]
        self._taken_events, self._taken_rejected = end, self._taken_rejected + len(rejected)
        self._pass_pieces()
        return batch, rejected

    def marks(self) -> list[Mark]:
        """For each file that has been reached, the place of what is to be taken next."""
        reached = dict(self._reached)
        if self._pieces:
            encoded, event, row = self._place_in_first_piece()
            places = [*map(RowPlace._make, encoded.places[event : event + 1].tolist())]
            places += [rejected.place for rejected in encoded.rejected[row : row + 1]]
            piece = encoded.piece
            assert piece.block
            reached[piece.file] = piece.trail.mark_at(min(places), contents_of(piece.block))
        return [mark for mark in reached.values() if mark.size]

    def _place_in_first_piece(self) -> tuple[EncodedPiece, int, int]:
        """With how many of its events, and of its rejected rows, have been taken."""
        encoded, events_before, rejected_before = self._pieces[0]
        return encoded, self._taken_events - events_before, self._taken_rejected - rejected_before

    def _pass_pieces(self) -> None:
        while self._pieces:
            encoded, events, rejected = self._place_in_first_piece()
            if events < len(encoded.batch) or rejected < len(encoded.rejected):
                return
            piece = self._pieces.popleft().encoded.piece
            if piece.found:
                self.found.append(piece.found)
            if reached := piece.reached or piece.found:
                self._reached[piece.file] = reached
