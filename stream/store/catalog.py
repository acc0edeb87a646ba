"""One look at what a store holds, and what follows from it."""

from dataclasses import dataclass

from model.errors import Failure
from stream.store.errors import Damaged
from stream.store.manifest import Manifest
from stream.store.orders import Pin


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

    def candidates(self) -> list[Manifest]:
        """What to serve, best first. Nothing newer than a pin stands in for it: that is what it was set against."""
        if self.pin_damage:
            return []
        if self.pinned is None:
            return self.published()
        older = [manifest for manifest in self.published() if manifest.version < self.pinned]
        return [self.manifests[self.pinned], *older] if self.pinned in self.manifests else older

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
