"""Decides whether a new snapshot is published, or what holds it back."""

import logging
from collections.abc import Mapping

from model.state import State
from stream.store.manifest import HeldBy, Manifest
from stream.trainer import Trainer

logger = logging.getLogger(__name__)


class Holds:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.objection: str | None = None  # the gate's, to the newest snapshot
        self._served_events: int | None = None  # what the newest published model had learned

    @property
    def catching_up(self) -> bool:
        """After a crash, the servers have a model that has learned more than this one."""
        return self._trainer.events < (self._served_events or 0)

    @property
    def reason(self) -> str | None:
        """Why the newest snapshot is held back, where the name of the hold doesn't say it all."""
        warning = self._trainer.guard.holding_warning()
        return self.objection or (f"{warning.kind} stands, and [guard] hold_on names it" if warning else None)

    def note_published(self, manifest: Manifest) -> None:
        self._served_events = manifest.events

    def forget_served(self) -> None:
        """The model that the servers have is not one to wait for."""
        self._served_events = None

    def decide(self, rejected: Mapping[str, int]) -> HeldBy | None:
        """For a snapshot that is taken now."""
        trainer = self._trainer
        before = self.objection
        self.objection = trainer.guard.objection(changes_are_finite=trainer.learner.is_finite(), rejected=rejected)
        if self.objection:
            if not before:
                logger.warning("The gate holds the model back: %s. Servers keep the one that they have", self.objection)
            return "gate"
        if before:
            logger.info("The gate lets the model through")
        if trainer.guard.holding_warning():
            return "warning"
        if self.catching_up:
            return "catch_up"
        # The model stands as it did before the trip. It is published once, as the last good one.
        return "breaker" if trainer.guard.breaker.status().open and trainer.events == self._served_events else None

    def state(self) -> State:
        return State({"objection": self.objection, "served_events": self._served_events})

    def restore(self, state: State) -> None:
        self.objection, self._served_events = state.values["objection"], state.values["served_events"]
