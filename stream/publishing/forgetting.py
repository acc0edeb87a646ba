"""Has a trainer follow the store's orders to forget, and carry each out once."""

import logging
from collections.abc import Iterable

from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.erasures import StandingErasures
from onnstream.stream.store.errors import DamagedOrder
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.trainer import Trainer

logger = logging.getLogger(__name__)


class Forgetting:
    def __init__(self, trainer: Trainer, carried_out: Iterable[str] = ()) -> None:
        self._trainer, self._followed = trainer, StandingErasures({}, {})
        self.carried_out = tuple(carried_out)  # the names of those that the model has been through

    @classmethod
    def from_checkpoint(
        cls, trainer: Trainer, checkpoint: Manifest | None, catalog: Catalog, standing: StandingErasures
    ) -> "Forgetting":
        """Refuses to go back to before an order that can no longer be read."""
        carried_out = checkpoint.forgotten if checkpoint else ()
        for name, damage in standing.damage.items():
            if name not in carried_out and any(name in later.forgotten for later in catalog.manifests.values()):
                raise DamagedOrder(f"cannot go back to a checkpoint that knows forgotten values: {damage}")
        return cls(trainer, carried_out)

    def follow(self, standing: StandingErasures) -> bool:
        """Says whether the model has had to forget anything. A checkpoint must then be its next snapshot."""
        before, self._followed = self._followed, standing
        if standing is before or standing.whole.keys() == before.whole.keys():
            return False
        done = standing.names.intersection(self.carried_out)
        self._trainer.keep_out([*standing.whole.values()])
        if new := {name: erasure for name, erasure in standing.whole.items() if name not in done}:
            asked, known = sum(len(erasure.keys) for erasure in new.values()), self._trainer.forget([*new.values()])
            logger.info("Forgot %s value(s), of which %s had a row", f"{asked:,}", f"{known:,}")
        self.carried_out = tuple(sorted(done | new.keys()))
        return bool(new)
