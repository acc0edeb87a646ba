"""Puts each model that a worker's follower loads into service."""

import ctypes
import gc
import logging
import time

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.field_counts import FieldCounts
from onnstream.service.http.metrics import RELOADS, reserve_room
from onnstream.service.http.model_counts import counts_of
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.served import Served
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.following.cache import Cache, Offer
from onnstream.stream.following.follower import Follower, LoadedModel
from onnstream.stream.store.settings import MAIN

logger = logging.getLogger(__name__)

_LOG_SECONDS = 60  # between lines about one more delta


class Reloader:
    def __init__(self, cache: Cache, settings: ServeSettings, limits: LimitSettings, slot: int) -> None:
        self.cache, self._follower = cache, Follower(cache, limits, settings.precision, slot)
        self._exploration, self._slot = settings.exploration, slot
        self.served: Served | None = None
        self._offer = Offer()  # as it last was while nothing was served
        self._logged_at = 0.0

    @property
    def is_on_its_way(self) -> bool:
        offer = self._offer
        return not self.served and not offer.fault and (offer.store_up is None or bool(offer.chain))

    @property
    def why_absent(self) -> str:
        offer = self._offer
        if offer.fault:
            return "this server has failed to take it up, and its log says why"
        if self.is_on_its_way:
            return "it is on its way. Try again in a moment"
        if not offer.store_up:
            return "this server cannot read the store, and its log says why"
        if offer.damaged or offer.damaged_orders:
            return "its files in the store are damaged, and the server's log says which"
        if offer.is_removed:
            return "it was removed from the store"
        return "the store has no published snapshot of it. See `onnstream models list`"

    def model_info(self) -> ModelInfo | None:
        return served.info() if (served := self.served) else None

    def refresh(self) -> None:
        try:
            self._follower.refresh()
            self._put_in_service(self._follower.model)
        finally:
            if not self.served:
                self._offer = self.cache.read_offer()

    def _put_in_service(self, model: LoadedModel | None) -> None:
        before = self.served
        if not model:
            self.served = None
        if not model or (before and before.model is model):
            return
        if before and before.model.manifest.definition == model.manifest.definition:
            field_counts = before.field_counts
        else:
            field_counts = FieldCounts(model.scorer.features, model.scorer.outputs)
            reserve_room(self.cache)
        served = Served(model, self.cache, self._exploration, field_counts, counts_of(model.name or MAIN))
        served.warm_up()
        if not before or field_counts is not before.field_counts:
            # Another kind of model may have loaded kernels or torch. A collection that walked their objects would
            # stall a request for many times its length.
            gc.freeze()
        if not before or before.model.chain[0] != model.chain[0]:
            _hand_back_freed_memory()
        self.served = served
        if not before or before.model.chain != model.chain:
            RELOADS.inc(not self.cache.listed)
            self._log(model, before.model if before else None)

    def _log(self, model: LoadedModel, before: LoadedModel | None) -> None:
        manifest = model.manifest
        is_same_model = before and before.encoder is model.encoder and before.name == model.name
        is_routine = before and is_same_model and before.manifest.version < manifest.version
        if self._slot == 0 and (not is_routine or time.monotonic() - self._logged_at > _LOG_SECONDS):
            self._logged_at = time.monotonic()
            version = f'{manifest.version} of "{model.name}"' if model.name else manifest.version
            serving = "Serving by name" if self.cache.listed else "Serving"
            logger.info("%s snapshot %s, which has learned %s events", serving, version, f"{manifest.events:,}")


def _hand_back_freed_memory() -> None:
    """A new index leaves about its own size of scratch behind, which glibc is told to keep for requests' sake."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
