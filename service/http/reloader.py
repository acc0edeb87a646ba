"""Turns what the supervisor offers into a worker's model, off the request path."""

import gc
import logging
import mmap
import time
from collections.abc import MutableSequence
from contextlib import suppress
from typing import Literal

import numpy as np

from model.encoding.encoder import Encoder
from model.encoding.settings import LimitSettings
from model.state import Arrays
from service.http.cache import Cache
from service.http.field_counts import FieldCounts
from service.http.metrics import RELOADS
from service.http.model_info import ModelInfo
from service.http.served import Served

logger = logging.getLogger(__name__)

_LOG_SECONDS = 60  # between lines about one more delta


class Reloader:
    """`loaded` has a flag for each worker, in memory that they share, and `slot` is this worker's."""

    def __init__(
        self,
        cache: Cache,
        limits: LimitSettings,
        precision: Literal["float32", "bfloat16"],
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
        )

    def refresh(self) -> None:
        # Here and not at the top, so that /healthz answers while torch loads.
        from model.scorer import Scorer

        chain, before = self._cache.read_offer().chain, self._served
        if not chain or (before and before.chain == chain):
            return
        start = before if before and chain[: len(before.chain)] == before.chain else None
        scorer = start.scorer if start else None
        with suppress(FileNotFoundError):  # a newer offer has taken this one's place
            for name in chain[len(start.chain) if start else 0 :]:
                manifest, snapshot = self._cache.open(name)
                _touch_pages(snapshot.parts["rows"])
                scorer = scorer.with_delta(snapshot) if scorer else Scorer(snapshot, self._precision)
            assert scorer
            if before and before.scorer.features == scorer.features:
                encoder, field_counts = before.encoder, before.field_counts
            else:
                encoder = Encoder(scorer.features, self._limits, scoring=True)
                field_counts = FieldCounts(scorer.features)
            self._put_in_service(Served(manifest, chain, scorer, encoder, field_counts))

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
        if self._slot == 0 and (not is_routine or time.monotonic() - self._logged_at > _LOG_SECONDS):
            self._logged_at = time.monotonic()
            logger.info("Serving snapshot %d, which has learned %s events", manifest.version, f"{manifest.events:,}")


def _touch_pages(arrays: Arrays) -> None:
    """Takes the page faults of a new map now, in place of the first requests. NumPy lets go of the GIL for it."""
    for array in arrays.values():
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)
