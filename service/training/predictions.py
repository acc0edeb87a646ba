"""The file of `train --predictions`: a line for each row, with its scores from before it was learned."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.conversions.slots import slots_of
from onnstream.model.learner import Learner
from onnstream.stream.conversions.matching import converts


@contextmanager
def whole_or_absent(path: Path) -> Iterator[TextIO]:
    """A run that fails leaves no file that could pass for all its rows."""
    with path.open("w", newline="") as file:
        try:
            yield file
        except Exception:
            if path.is_file() and not path.is_symlink():
                path.unlink()
            raise


class PredictionsFile:
    def __init__(self, file: TextIO, learner: Learner) -> None:
        self._file, self._conversions = file, learner.conversions
        self._has_clicks = learner.features.label is not None
        self._waiting: deque[list[list[float]]] = deque()  # a GPU's click scores come a step later
        columns = ("label", "ctr") * self._has_clicks + ("cvr", "converted") * bool(self._conversions)
        file.write(",".join(columns) + "\n")

    def note_conversions(self, batch: Batch) -> None:
        """As the batch is read. Only this file is told how its rows turned out in the end."""
        assert self._conversions and batch.converted_at is not None
        converted = converts(
            batch.converted_at - batch.times, self._conversions.settings.window_seconds, batch.converted_at
        ).astype(int)
        self._waiting.append(
            [self._conversions.score(slots_of(batch)).tolist(), (converted * (batch.labels > 0)).tolist()]
        )

    def write(self, batch: Batch, ctr: np.ndarray) -> None:
        columns = [batch.labels.astype(int).tolist(), ctr.tolist()] * self._has_clicks
        columns += self._waiting.popleft() if self._conversions else []
        line = ",".join(["%r"] * len(columns)) + "\n"
        self._file.writelines(line % row for row in zip(*columns, strict=True))
