"""Tells by their times which of a run's rows the topic has taught, and which an earlier run may have."""

import math
from collections.abc import Sequence

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.errors import Failure
from onnstream.stream.history import History
from onnstream.stream.period import MOST_TIES, Period
from onnstream.stream.status import spell_time


class Overlap:
    def __init__(self, history: History | None, fields: Sequence[str]) -> None:
        self._of_topic = history.topic_period() if history else Period(fields)
        self._crowded_times = self._of_topic.crowded_times()
        is_ahead_of_topic = history and history.files_period().last >= self._of_topic.last
        self.period = history.files_period() if history and is_ahead_of_topic else Period(fields)
        self._taught_by_files = self.period.first, self.period.last
        self.from_taught_times = 0  # of the events that were noted

    def taught_by_topic(self, batch: Batch, source: str) -> np.ndarray:
        """A mask of the events to pass over. `source` names where they are from."""
        if self._of_topic.last == -math.inf:
            return np.zeros(len(batch), bool)
        for crowded in self._crowded_times:
            if crowded in batch.times:
                raise Failure(
                    f"{source} has rows dated {spell_time(crowded)}. The topic "
                    f"has taught over {MOST_TIES:,} events of that time, too many to tell which. Leave those rows out"
                )
        return self._of_topic.match(batch)

    def note(self, batch: Batch) -> None:
        """As the events go to the learner."""
        first, last = self._taught_by_files
        self.from_taught_times += int(np.count_nonzero((first < batch.times) & (batch.times < last)))
        is_behind = batch.times < self._of_topic.last  # and so behind the learner's offsets too
        self.period.add(batch[~is_behind] if is_behind.any() else batch)
