"""Which of a log's events a stored model has learned. It knows their clicks, so they would flatter its choices."""

import math
from collections.abc import Sequence

import numpy as np

from onnstream.model.batch import Batch
from onnstream.stream.files.marks import Marks
from onnstream.stream.history import History
from onnstream.stream.store.manifest import STREAM_PART, Manifest
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store


class LearnedEvents:
    """By the rows of the files that it has read, and by the times that those and its topic have taught."""

    def __init__(self, history: History, up_to: float | None = None) -> None:
        """`up_to` is how far a snapshot had come that is later than the history's checkpoint."""
        self._history, self._periods = history, [history.files_period(), history.topic_period()]
        self._spans = [(period.first, period.last) for period in self._periods]
        if up_to is not None:
            self._spans.append((max(last for _, last in self._spans), up_to))

    @classmethod
    def of(cls, store: Store, snapshot: Manifest, fields: Sequence[str]) -> "LearnedEvents":
        """Only a checkpoint has a history."""
        earlier = (each for each in store.catalog().lineage() if each.version < snapshot.version)
        checkpoint = snapshot if snapshot.checkpoint else next(earlier, None)
        stream = checkpoint.stream_of(StoredParts(store.url, checkpoint)[STREAM_PART]) if checkpoint else {}
        return cls(
            History.of(stream.get("source"), fields), None if snapshot.checkpoint else snapshot.traffic.event_time
        )

    def marks(self) -> Marks:
        return Marks(self._history.marks)

    @property
    def knows_times(self) -> bool:
        return any(last > -math.inf for _, last in self._spans)

    def match(self, events: Batch) -> np.ndarray:
        """A span's ends go whole, since leaving events out by what was shown would tilt the estimate."""
        spans = ((first <= events.times) & (events.times <= last) for first, last in self._spans)
        return np.any([*spans, *(period.match(events) for period in self._periods)], axis=0)
