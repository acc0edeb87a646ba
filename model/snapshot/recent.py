"""A sample of the latest events, from which a snapshot's average rows are worked out."""

from collections import deque

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import Arrays

_PIECES, _PIECE_EVENTS, _EVERY_STEPS, _MOST_BAG_KEYS = 16, 32, 8, 1 << 13
_COLUMNS = ("keys", "scales", "bag_sizes", "bag_keys")


class RecentEvents:
    def __init__(self) -> None:
        self._pieces: deque[list[np.ndarray]] = deque(maxlen=_PIECES)

    def add(self, batch: Batch, step: int) -> None:
        if step % _EVERY_STEPS == 0 or len(self._pieces) < _PIECES:
            piece = batch[np.arange(0, len(batch), -(-len(batch) // _PIECE_EVENTS))]
            fitting = np.searchsorted(piece.bag_sizes.sum(axis=1).cumsum(), _MOST_BAG_KEYS, "right")
            self._pieces.append([getattr(piece[:fitting], name).copy() for name in _COLUMNS])

    def batch(self) -> Batch | None:
        """With its fields alone."""
        if not any(len(piece[0]) for piece in self._pieces):
            return None
        columns = [np.concatenate(column) for column in zip(*self._pieces, strict=True)]
        return Batch(*columns, *[np.empty(len(columns[0]))] * 5)

    def state(self) -> Arrays:
        return {
            f"recent:{number}:{name}": column
            for number, piece in enumerate(self._pieces)
            for name, column in zip(_COLUMNS, piece, strict=True)
        }

    def restore(self, state: Arrays) -> None:
        self._pieces.clear()
        for number in range(_PIECES):
            if f"recent:{number}:keys" in state:
                self._pieces.append([state[f"recent:{number}:{name}"].copy() for name in _COLUMNS])
