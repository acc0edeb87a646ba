"""What a server knows at one moment, of itself and of the learner."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from onnstream.service.http.model_info import ModelInfo
from onnstream.stream.following.cache import Offer
from onnstream.stream.status import Status, running_until
from onnstream.stream.store.catalog import Milestone
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.standings import ModelStanding, waiting_for_promotion

# `silent` has missed its reports. `cut_off` is the same while this server cannot read the store, and so cannot tell.
LearnerState = Literal["absent", "trained", "stopped", "silent", "cut_off", "idle", "learning"]


@dataclass(frozen=True)
class Situation:
    now: float  # seconds since 1970
    offer: Offer
    model: ModelInfo | None
    status: Status | None
    standings: Sequence[ModelStanding] = ()  # where the store has several models
    listed: Mapping[str, ModelInfo | str] = field(default_factory=dict)  # each of `[serve] models`, or why it is absent
    counts: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # see read_model_counts
    name: str = MAIN  # of the model that the status and the milestones are of
    milestones: Sequence[Milestone] | None = None  # None until they are known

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
        if self.now > running_until(status):
            return "cut_off" if self.store_lost else "silent"
        return "learning" if status.events_per_second else "idle"

    @property
    def learner_runs(self) -> bool:
        return self.learner in ("idle", "learning")

    @property
    def unpromoted(self) -> list[ModelStanding]:
        """The store's other models, while nothing is served and only a promotion can change that."""
        return [] if self.model or self.offer.chain or self.learner_runs else waiting_for_promotion(self.standings)

    def command(self, *words: object) -> str:
        """For this model, also if another is promoted before it is run, and with its learner's own configuration."""
        name = ["--name", self.name] if self.offer.name or self.name != MAIN else []
        config = ["--config", file] if self.status and (file := self.status.config_file) else []
        return shlex.join(["onnstream", *map(str, words), *name, *config])
