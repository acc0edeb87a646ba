"""When a snapshot or a checkpoint is due. Neither is while there is nothing new to put in it."""

import time
from typing import NamedTuple, Self

from onnstream.stream.status import Status, Totals
from onnstream.stream.store.settings import StoreSettings

_FIRST_EVENTS = 2000


class Headway(NamedTuple):
    totals: Totals  # they change as the stream is read
    cvr: object  # it changes with the conversion model and its verdict, which move also while events pause

    @classmethod
    def of(cls, status: Status) -> Self:
        cvr = status.conversions
        lessons = status.totals.conversions.expected_so_far
        return cls(status.totals, cvr and (lessons, cvr.unfit_because, cvr.held_by))


class Schedule:
    """`events` counts what has been learned."""

    def __init__(self, settings: StoreSettings, events: int, progress: Headway, *, has_checkpoint: bool) -> None:
        self._settings = settings
        self.saved(events, progress, checkpoint=True)
        self.has_checkpoint = has_checkpoint
        if not has_checkpoint:  # until it has one, a crash loses the place where the learner started
            self._checkpoint_at: float = min(self._checkpoint_at, self._snapshot_at)

    def has_doubled(self, events: int) -> bool:
        """A new model can read a long backlog between two snapshots, and a hold needs one from before a fault."""
        return self._saved_events is not None and events >= max(2 * self._saved_events, _FIRST_EVENTS)

    def snapshot_due(self, events: int, progress: Headway) -> bool:
        is_new = events != self._saved_events or progress.cvr != self._saved_cvr
        return is_new and time.monotonic() >= self._snapshot_at

    def checkpoint_due(self, events: int, progress: Headway) -> bool:
        return time.monotonic() >= self._checkpoint_at and (events, progress) != self._checkpointed

    def saved(self, events: int, progress: Headway, *, checkpoint: bool) -> None:
        now = time.monotonic()
        self._snapshot_at = now + self._settings.every_seconds
        self._saved_events: int | None = events
        self._saved_cvr = progress.cvr
        if checkpoint:
            self._checkpoint_at = now + self._settings.checkpoint_seconds
            self._checkpointed: object = events, progress
            self.has_checkpoint = True

    def again(self, *, checkpoint: bool) -> None:
        """Has the last save made again, even with nothing new, when the next snapshot is due."""
        self._saved_events = None
        if checkpoint:
            self._checkpoint_at, self._checkpointed = self._snapshot_at, None

    def now(self, *, checkpoint: bool) -> None:
        """The same at once."""
        self._snapshot_at = 0.0
        self.again(checkpoint=checkpoint)
