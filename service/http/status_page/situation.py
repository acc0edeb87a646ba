"""What a server knows at one moment, of itself and of the learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from onnstream.service.http.model_info import ModelInfo
from onnstream.stream.following.cache import Offer
from onnstream.stream.status import Status
from onnstream.stream.store.standings import ModelStanding

# `silent` has missed its reports. `cut_off` is the same while this server cannot read the store, and so cannot tell.
LearnerState = Literal["absent", "trained", "stopped", "silent", "cut_off", "idle", "learning"]

_MISSED_REPORTS, _GRACE_SECONDS = 2, 10


@dataclass(frozen=True)
class Situation:
    now: float  # seconds since 1970
    offer: Offer
    model: ModelInfo | None
    status: Status | None
    standings: Sequence[ModelStanding] = ()  # where the store has several models
    listed: Mapping[str, ModelInfo | str] = field(default_factory=dict)  # each of `[serve] models`, or why it is absent
    counts: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # see read_model_counts

    @property
    def store_lost(self) -> bool:
        return self.offer.store_up is False

    @property
    def status_age(self) -> float:
        return max(0.0, self.now - self.status.time) if self.status else 0.0

    @property
    def learner(self) -> LearnerState:
        status = self.status
        if status is None:
            return "absent"
        if status.phase != "learning":
            return status.phase
        if self.status_age > _MISSED_REPORTS * status.every_seconds + _GRACE_SECONDS:
            return "cut_off" if self.store_lost else "silent"
        return "learning" if status.events_per_second else "idle"

    @property
    def learner_runs(self) -> bool:
        return self.learner in ("idle", "learning")
