"""A sample of the latest events, from which a snapshot's average rows are worked out."""

from collections import deque

import numpy as np

from onnstream.model.batch import NUMBER_COLUMNS, Batch
from onnstream.model.state import Arrays
from onnstream.model.table.forgotten import ForgottenValues

_PIECES, _PIECE_EVENTS, _EVERY_STEPS, _MOST_BAG_KEYS = 16, 32, 8, 1 << 13
_COLUMNS = ("keys", "scales", "bag_sizes", "bag_keys", "history_keys")


class RecentEvents:
    def __init__(self) -> None:
        self._pieces: deque[Arrays] = deque(maxlen=_PIECES)

    def add(self, batch: Batch, step: int) -> None:
        if step % _EVERY_STEPS == 0 or len(self._pieces) < _PIECES:
            piece = batch[:: -(-len(batch) // _PIECE_EVENTS)]
            if len(piece.bag_keys) > _MOST_BAG_KEYS:
                piece = piece[: np.searchsorted(piece.bag_sizes.sum(axis=1).cumsum(), _MOST_BAG_KEYS, "right")]
            self._pieces.append(_columns_of(piece))

    def forget(self, values: ForgottenValues) -> None:
        self._pieces = deque((_columns_of(values.taken_from(_batch_of(piece))) for piece in self._pieces), _PIECES)

    def batch(self) -> Batch | None:
        """With its fields alone."""
        if not any(len(piece["keys"]) for piece in self._pieces):
            return None
        return _batch_of({name: np.concatenate([piece[name] for piece in self._pieces]) for name in self._pieces[0]})

    def state(self) -> Arrays:
        return {f"recent:{n}:{name}": column for n, piece in enumerate(self._pieces) for name, column in piece.items()}

    def restore(self, state: Arrays) -> None:
        self._pieces.clear()
        for number in range(_PIECES):
            if piece := {name: state[key].copy() for name in _COLUMNS if (key := f"recent:{number}:{name}") in state}:
                self._pieces.append(piece)


def _columns_of(events: Batch) -> Arrays:
    return {name: column.copy() for name in _COLUMNS if (column := getattr(events, name)) is not None}


def _batch_of(columns: Arrays) -> Batch:
    events = len(columns["keys"])
    return Batch(carried=np.empty((events, 0), object), **dict.fromkeys(NUMBER_COLUMNS, np.empty(events)) | columns)
