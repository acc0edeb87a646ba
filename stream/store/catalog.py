"""One look at what a store holds, and what follows from it."""

from dataclasses import dataclass
from typing import NamedTuple

from onnstream.model.errors import Failure
from onnstream.stream.store.errors import Damaged
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.orders import Pin


class Milestone(NamedTuple):
    """A published snapshot that a repair could go back to."""

    version: int
    checkpoint: bool
    events_read: int
    event_time: float | None


@dataclass(frozen=True)
class Catalog:
    manifests: dict[int, Manifest]  # by version, oldest first
    unreadable: dict[int, Damaged]
    pinned: int | None
    unreadable_pin: str | None = None  # what is wrong with its file

    @property
    def pin_damage(self) -> str | None:
        """Why it is not known what the pin asks for."""
        if self.pinned is None or self.pinned in self.manifests or self.pinned in self.unreadable:
            return self.unreadable_pin
        return Pin.naming_nothing(self.pinned)

    @property
    def held_at(self) -> int | None:
        """The version that the learner has sent the servers back to."""
        return next((manifest.held_at for manifest in reversed(self.manifests.values())), None)

    @property
    def ceiling(self) -> int | None:
        """No later version may be served."""
        return self.held_at if self.pinned is None else self.pinned

    @property
    def versions(self) -> list[int]:
        return sorted([*self.manifests, *self.unreadable])

    def manifest(self, version: int) -> Manifest:
        if version in self.unreadable:
            raise self.unreadable[version].with_traceback(None)
        if version not in self.manifests:
            raise Failure(f"the store has no snapshot {version}. `onnstream snapshots list` shows those that it has")
        return self.manifests[version]

    def published(self) -> list[Manifest]:
        """Newest first."""
        return [manifest for manifest in reversed(self.manifests.values()) if manifest.published]

    def checkpoints(self) -> list[Manifest]:
        """Newest first."""
        return [manifest for manifest in reversed(self.manifests.values()) if manifest.checkpoint]

    def lineage(self) -> list[Manifest]:
        """The checkpoints that led to the present model, and that no rewind has undone. Newest first."""
        return self._not_undone(self.checkpoints())

    def milestones(self) -> list[Milestone]:
        """Those that led to the present model, newest first."""
        return [
            Milestone(each.version, each.checkpoint, each.traffic.events_read or each.events, each.traffic.event_time)
            for each in self._not_undone(self.published())
        ]

    def before_trip(self, opened_at: int) -> Manifest | None:
        """The newest checkpoint from which all that this trip of the breaker skipped can be read again."""
        return next((each for each in self.lineage() if each.breaker[0] <= opened_at), None)

    def followed(self) -> list[Manifest]:
        """What to serve where nothing is pinned, best first."""
        return self._up_to(self.held_at)

    def candidates(self) -> list[Manifest]:
        """What to serve, best first. Nothing newer than a pin stands in for it: that is what it was set against."""
        return [] if self.pin_damage else self._up_to(self.ceiling)

    def served(self) -> Manifest | None:
        """What servers use, unless they find one of its files damaged."""
        return next(iter(self.candidates()), None)

    def chain(self, manifest: Manifest) -> list[Manifest]:
        """A base and the deltas that lead from it to this snapshot."""
        chain = [manifest]
        while (parent := chain[-1].parent) is not None:
            if parent not in self.manifests:
                raise Damaged(f"snapshot {manifest.version} builds on snapshot {parent}, which is missing or damaged")
            chain.append(self.manifests[parent])
        return chain[::-1]

    def _not_undone(self, manifests: list[Manifest]) -> list[Manifest]:
        undone = next((checkpoint.undone for checkpoint in self.checkpoints()), [])
        return [each for each in manifests if not any(first <= each.version <= last for first, last in undone)]

    def _up_to(self, version: int | None) -> list[Manifest]:
        if version is None:
            return self.published()
        older = [manifest for manifest in self.published() if manifest.version < version]
        return [self.manifests[version], *older] if version in self.manifests else older
