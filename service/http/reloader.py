"""Turns what the supervisor offers into a worker's model, off the request path."""

import gc
import logging
import mmap
import time
from collections.abc import MutableSequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.kernels.threads import available_memory
from onnstream.service.http.cache import Cache
from onnstream.service.http.field_counts import FieldCounts
from onnstream.service.http.metrics import RELOADS
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.served import Served

if TYPE_CHECKING:
    from onnstream.model.serving.layers import Precision

logger = logging.getLogger(__name__)

_LOG_SECONDS = 60  # between lines about one more delta


class Reloader:
    """`loaded` has a flag for each worker, in memory that they share, and `slot` is this worker's."""

    def __init__(
        self,
        cache: Cache,
        limits: LimitSettings,
        precision: "Precision",
        loaded: MutableSequence[bool],
        slot: int,
    ) -> None:
        self._cache, self._limits, self._precision = cache, limits, precision
        self._loaded, self._slot = loaded, slot
        self._served: Served | None = None
        self._logged_at = 0.0

    @property
    def served(self) -> Served | None:
        """None until every worker has a model: once one has said that it is ready, no other may refuse."""
        return self._served if all(self._loaded) else None

    def model_info(self) -> ModelInfo | None:
        if not (served := self.served):
            return None
        return ModelInfo(
            version=served.manifest.version,
            created=served.manifest.created,
            age_seconds=max(0.0, time.time() - served.manifest.created),
            events=served.manifest.events,
            ids=served.scorer.ids,
            pinned=self._cache.read_offer().pinned is not None,
            features=served.scorer.features,
            model=served.scorer.settings,
            name=served.name,
            conversion_window_seconds=served.manifest.definition.get("conversions", {}).get("window_seconds"),
            cvr_unfit_because=served.scorer.unfit.get("cvr"),
        )

    def refresh(self) -> None:
        # Here and not at the top, so that /healthz answers while torch loads.
        from onnstream.model.scorer import Scorer

        offer, before = self._cache.read_offer(), self._served
        chain = offer.chain
        if before and before.chain == chain and before.name != offer.name:
            self._served = replace(before, name=offer.name)
        if not chain or (before and before.chain == chain):
            return
        start = before if before and chain[: len(before.chain)] == before.chain else None
        scorer = start.scorer if start else None
        with suppress(FileNotFoundError):  # a newer offer has taken this one's place
            for name in chain[len(start.chain) if start else 0 :]:
                manifest, snapshot = self._cache.open(name)
                _touch_pages([array for part in snapshot.parts.values() for array in part.values()])
                scorer = scorer.with_delta(snapshot) if scorer else Scorer(snapshot, self._precision)
            assert scorer
            if before and (before.scorer.features, before.scorer.outputs) == (scorer.features, scorer.outputs):
                encoder, field_counts = before.encoder, before.field_counts
            else:
                encoder = Encoder(scorer.features, self._limits, scoring=True)
                field_counts = FieldCounts(scorer.features, scorer.outputs)
            self._put_in_service(Served(manifest, chain, scorer, encoder, field_counts, offer.name))

    def _put_in_service(self, served: Served) -> None:
        served.warm_up()
        before, manifest = self._served, served.manifest
        if not before:
            # A full collection that walked all of torch's objects would stall a request for many times its length.
            gc.freeze()
        self._served = served
        self._loaded[self._slot] = True
        RELOADS.inc()
        is_routine = before and before.encoder is served.encoder and before.manifest.version < manifest.version
        is_routine = is_routine and before and before.name == served.name
        if self._slot == 0 and (not is_routine or time.monotonic() - self._logged_at > _LOG_SECONDS):
            self._logged_at = time.monotonic()
            version = f'{manifest.version} of "{served.name}"' if served.name else manifest.version
            logger.info("Serving snapshot %s, which has learned %s events", version, f"{manifest.events:,}")


def _touch_pages(arrays: list[np.ndarray]) -> None:
    """Takes the page faults of a new map now, in place of the first requests. NumPy lets go of the GIL for it.

    A table that would not stay in memory is left on the disk, or reading it would push out the rows that are in use.
    """
    fits = 2 * sum(array.nbytes for array in arrays) < available_memory()
    for array in arrays if fits else ():
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)
