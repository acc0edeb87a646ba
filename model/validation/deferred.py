"""Lets small batches be measured together, since each time has a fixed cost."""

import numpy as np

PIECE_EVENTS = 8192


class Deferred:
    """Some columns of each batch, which are not copied meanwhile."""

    def __init__(self) -> None:
        self._batches: list[tuple[np.ndarray, ...]] = []
        self.events = 0

    def add(self, *columns: np.ndarray) -> None:
        self._batches.append(columns)
        self.events += len(columns[0])

    def take(self, dtype: type | None = None) -> list[np.ndarray]:
        """Each column, with the batches end to end."""
        batches, self._batches, self.events = self._batches, [], 0
        return [np.concatenate(column, dtype=dtype) for column in zip(*batches, strict=True)]
