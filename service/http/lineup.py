"""The models that a worker holds: the one in service, and those that a request may ask by name."""

import threading
import time
from collections.abc import MutableSequence, Sequence

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.serving.envelopes import BadQuery
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.reloader import Reloader
from onnstream.service.http.served import Served
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.polling import poll
from onnstream.stream.store.standings import waiting_for_promotion

_NO_MODEL = "no model is loaded yet; the server's status page and its log say what it is waiting for"
_PATIENCE_SECONDS = 30  # of a worker that could serve, for listed models that are on their way
_QUOTED_LETTERS = 64


class Lineup:
    """`loaded` has a flag for each worker, in memory that they share, and `slot` is this worker's."""

    def __init__(
        self,
        settings: ServeSettings,
        limits: LimitSettings,
        caches: Sequence[Cache],
        loaded: MutableSequence[bool],
        slot: int,
    ) -> None:
        """The first cache is that of the model in service."""
        self.limits, self._loaded, self._slot = limits, loaded, slot
        self._default = Reloader(caches[0], settings, limits, slot)
        self.listed = {cache.listed: Reloader(cache, settings, limits, slot) for cache in caches if cache.listed}
        self._is_ready, self._waiting_since = False, 0.0
        self._unpromoted: list[str] = []  # as it last was while nothing was served

    @property
    def served(self) -> Served | None:
        """None until every worker has a model: once one has said that it is ready, no other may refuse."""
        return self._default.served if self._is_ready and all(self._loaded) else None

    def find(self, name: str | None) -> Served:
        if name is None:
            if not (served := self.served):
                raise BadQuery("unavailable", self.why_no_model())
        elif not (reloader := self.listed.get(name)):
            on_offer = f"lists {', '.join(self.listed)}" if self.listed else "lists none, so leave `name` out"
            raise BadQuery("invalid", f"the name {name[:_QUOTED_LETTERS]!r} is not on offer: [serve] models {on_offer}")
        elif not (served := reloader.served):
            raise BadQuery("unavailable", f'the model "{name}" is not loaded: {reloader.why_absent}')
        return served

    def why_no_model(self, *, may_name: bool = True) -> str:
        if not self._unpromoted:
            return _NO_MODEL
        name = self._unpromoted[0] if may_name and len(self._unpromoted) == 1 else "NAME"
        return f"no model is in service, though the store has one under another name. Run `onnstream promote {name}`"

    def model_info(self) -> ModelInfo | None:
        return self._default.model_info() if self.served else None

    def follow(self, seconds: float) -> None:
        """Each model has a thread, so that none waits for another's load or failure."""
        poll("load the snapshot", self.refresh, seconds, threading.Event())
        for name, reloader in self.listed.items():
            poll(f'load the snapshot of "{name}"', reloader.refresh, seconds, threading.Event())

    def refresh(self) -> None:
        """Of the model in service. A restart would refuse one arm of a test, were it ready before the others."""
        self._default.refresh()
        standings = [] if self._default.served else self._default.cache.read_standings()
        self._unpromoted = [each.name for each in waiting_for_promotion(standings)]
        if self._default.served and not self._is_ready:
            self._waiting_since = self._waiting_since or time.monotonic()
            is_overdue = time.monotonic() - self._waiting_since > _PATIENCE_SECONDS
            if is_overdue or not any(each.is_on_its_way for each in self.listed.values()):
                self._is_ready = self._loaded[self._slot] = True
