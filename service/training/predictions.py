"""The file of `train --predictions`: a line for each row, with its scores from before it was learned."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TextIO

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.conversions.slots import slots_of
from onnstream.model.learner import ModelLearner
from onnstream.service.csv_lines import EMPTY, line_of
from onnstream.stream.conversions.matching import converts
from onnstream.stream.files.backlog import RejectedRow


class _Unscored(NamedTuple):
    conversions: list[list[float]]  # columns
    rejected: list[RejectedRow]


class PredictionsFile:
    """A rejected row keeps its line, with no scores."""

    def __init__(self, file: TextIO, learner: ModelLearner, keep: Sequence[str]) -> None:
        self._file, self._conversions = file, learner.conversions
        self._has_clicks = learner.features.label is not None
        self._waiting: deque[_Unscored] = deque()  # a GPU's click scores come a step later
        columns = ("label", "ctr") * self._has_clicks + ("cvr", "converted") * bool(self._conversions)
        columns += ("impressions",) * bool(learner.features.impressions)
        self._no_scores = (EMPTY,) * len(columns)
        file.write(line_of(keep, columns))

    def note(self, batch: Batch, rejected: list[RejectedRow]) -> None:
        """As the batch is read."""
        if len(batch):
            self._waiting.append(_Unscored(self._conversions_of(batch), list(rejected)))
        elif self._waiting:
            self._waiting[-1].rejected.extend(row._replace(events_before=sys.maxsize) for row in rejected)
        else:
            self._file.writelines(line_of(row.kept, self._no_scores) for row in rejected)

    def write(self, batch: Batch, ctr: np.ndarray) -> None:
        conversions, rejected = self._waiting.popleft()
        clicks = batch.labels if batch.impressions is None else batch.labels * batch.impressions
        columns = [np.rint(clicks).astype(int).tolist(), ctr.tolist()] * self._has_clicks + conversions
        if batch.impressions is not None:
            columns.append(np.rint(batch.impressions).astype(int).tolist())
        kept = [()] * len(batch) if batch.kept is None else batch.kept.tolist()
        lines = list(map(line_of, kept, zip(*(map(repr, column) for column in columns), strict=True)))
        start = 0
        for row in rejected:
            self._file.writelines([*lines[start : row.events_before], line_of(row.kept, self._no_scores)])
            start = row.events_before
        self._file.writelines(lines[start:])

    def _conversions_of(self, batch: Batch) -> list[list[float]]:
        """Only this file is told how its rows turned out in the end."""
        if not self._conversions:
            return []
        assert batch.converted_at is not None
        converted = converts(
            batch.converted_at - batch.times, self._conversions.settings.window_seconds, batch.converted_at
        ).astype(int)
        return [self._conversions.score(slots_of(batch)).tolist(), (converted * (batch.labels > 0)).tolist()]
