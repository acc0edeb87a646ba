"""Puts each model that a worker's follower loads into service."""

import gc
import logging
import time
from collections.abc import MutableSequence

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.serving.layers import Precision
from onnstream.service.http.field_counts import FieldCounts
from onnstream.service.http.metrics import RELOADS, reserve_room
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.served import Served
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.follower import Follower, LoadedModel

logger = logging.getLogger(__name__)

_LOG_SECONDS = 60  # between lines about one more delta


class Reloader:
    """`loaded` has a flag for each worker, in memory that they share, and `slot` is this worker's."""

    def __init__(
        self, cache: Cache, limits: LimitSettings, precision: Precision, loaded: MutableSequence[bool], slot: int
    ) -> None:
        self._cache, self._follower = cache, Follower(cache, limits, precision, slot)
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
        manifest, scorer = served.model.manifest, served.model.scorer
        return ModelInfo(
            version=manifest.version,
            created=manifest.created,
            age_seconds=max(0.0, time.time() - manifest.created),
            events=manifest.events,
            ids=scorer.ids,
            pinned=self._cache.read_offer().pinned is not None,
            features=scorer.features,
            model=scorer.settings,
            name=served.model.name,
            conversion_window_seconds=manifest.definition.get("conversions", {}).get("window_seconds"),
            cvr_unfit_because=scorer.unfit.get("cvr"),
        )

    def refresh(self) -> None:
        self._follower.refresh()
        model, before = self._follower.model, self._served
        if not model or (before and before.model is model):
            return
        if before and before.model.manifest.definition == model.manifest.definition:
            field_counts = before.field_counts
        else:
            field_counts = FieldCounts(model.scorer.features, model.scorer.outputs)
            reserve_room(self._cache)
            # Another kind of model may have loaded kernels or torch. A collection that walked their objects would
            # stall a request for many times its length.
            gc.freeze()
        self._served = Served(model, field_counts)
        self._loaded[self._slot] = True
        if not before or before.model.chain != model.chain:
            RELOADS.inc()
            self._log(model, before.model if before else None)

    def _log(self, model: LoadedModel, before: LoadedModel | None) -> None:
        manifest = model.manifest
        is_same_model = before and before.encoder is model.encoder and before.name == model.name
        is_routine = before and is_same_model and before.manifest.version < manifest.version
        if self._slot == 0 and (not is_routine or time.monotonic() - self._logged_at > _LOG_SECONDS):
            self._logged_at = time.monotonic()
            version = f'{manifest.version} of "{model.name}"' if model.name else manifest.version
            logger.info("Serving snapshot %s, which has learned %s events", version, f"{manifest.events:,}")
