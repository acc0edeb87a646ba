"""Decides whether a new snapshot is published, or what holds it back."""

import logging
from collections.abc import Mapping

from onnstream.model.state import State
from onnstream.stream.status import Hold
from onnstream.stream.store.manifest import HeldBy, Manifest
from onnstream.stream.trainer import Trainer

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
    def fault_from(self) -> int | None:
        """Under a hold: the events learned before its fault. One that is met again after a crash may be long over."""
        guard = self._trainer.guard
        onsets = [since for since in (guard.hold.since, guard.doubted_since) if since is not None]
        return None if self.catching_up else min(onsets, default=None)

    def standing(self) -> tuple[Hold, ...]:
        guard = self._trainer.guard
        causes: dict[Hold, object] = {
            "gate": self.objection,
            "catch_up": self.catching_up,
            "warning": guard.hold.since is not None,
            "doubt": guard.doubted_since is not None and guard.hold.since is None,
        }
        return tuple(hold for hold, cause in causes.items() if cause)

    def reason(self, held_by: HeldBy | None) -> str | None:
        """Where the name of the hold doesn't say it all."""
        guard = self._trainer.guard
        if held_by == "doubt":
            return "the click rate seems to have leapt, and there are too few clicks yet to be sure"
        if held_by == "warning":
            kinds = " and ".join(dict.fromkeys(warning.kind for warning in guard.holding_warnings()))
            return f"the warning {kinds} stands" if kinds else "the model has yet to shed a fault that has ended"
        return self.objection if held_by == "gate" else None

    def note_published(self, manifest: Manifest) -> None:
        self._served_events = manifest.events

    def forget_served(self) -> None:
        """The model that the servers have is not one to wait for."""
        self._served_events = None

    def decide(self, rejected: Mapping[str, int]) -> HeldBy | None:
        """For a snapshot that is taken now."""
        trainer, guard, before = self._trainer, self._trainer.guard, self.objection
        self.objection = guard.objection(changes_are_finite=trainer.learner.is_finite(), rejected=rejected)
        if self.objection and not before:
            logger.warning("The gate holds the model back: %s. Servers keep the one that they have", self.objection)
        elif before and not self.objection:
            logger.info("The gate lets the model through")
        if guard.hold.since is not None:
            return "breaker" if guard.breaker.is_open else "warning"
        if self.objection:
            return "gate"
        if guard.doubted_since is not None:
            return "doubt"
        if self.catching_up:
            return "catch_up"
        # The model stands as it did before the trip. It is published once, as the last good one.
        return "breaker" if guard.breaker.is_open and trainer.events == self._served_events else None

    def state(self) -> State:
        return State({"objection": self.objection, "served_events": self._served_events})

    def restore(self, state: State) -> None:
        self.objection, self._served_events = state.values["objection"], state.values["served_events"]
