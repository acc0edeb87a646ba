"""Turns what a mirror offers into a model that is ready to score."""

import mmap
import time
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.kernels.threads import available_memory
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving.envelopes import find_bare_word
from onnstream.model.serving.layers import Precision
from onnstream.model.serving.query import parse_query
from onnstream.model.serving.rows import INDEX, index_of
from onnstream.model.state import CVR, HISTORY, ModelSnapshot, part_of_rank
from onnstream.stream.following.cache import Cache, Offer
from onnstream.stream.following.health import FIRST_WORKER
from onnstream.stream.store.manifest import Manifest

_FEW_IDS = 10_000


@dataclass(frozen=True)
class LoadedModel:
    """It never changes, so whoever holds it gets every score from the version that it names."""

    manifest: Manifest
    chain: tuple[str, ...]
    scorer: ModelScorer
    encoder: Encoder
    name: str | None  # where the store has several models


class Follower:
    """One thread calls `refresh`, and any may read `model`."""

    def __init__(self, cache: Cache, limits: LimitSettings, precision: Precision, number: int = 0) -> None:
        self._cache, self._limits, self._precision = cache, limits, precision
        self._slot = FIRST_WORKER + number
        self.model: LoadedModel | None = None

    def refresh(self) -> None:
        with self._cache.attempt(self._slot):
            while not self._follow(self._cache.read_offer()):
                pass

    def _follow(self, offer: Offer) -> bool:
        """False if a newer offer has taken this one's place."""
        if offer.is_removed:
            self.model = None
        elif self.model and self.model.chain == offer.chain:
            if self.model.name != offer.name:
                self.model = replace(self.model, name=offer.name)
        elif offer.chain:
            self._cache.health.fall_behind(self._slot)
            try:
                self.model = self._load(offer.chain, offer.name)
            except FileNotFoundError:
                if self._cache.read_offer().chain == offer.chain:
                    raise
                return False
        return True

    def _load(self, chain: tuple[str, ...], name: str | None) -> LoadedModel:
        """Where the chain goes on from the present model's, only the new deltas are read."""
        before = self.model
        start = before if before and chain[: len(before.chain)] == before.chain else None
        scorer = start.scorer if start else None
        for folder in chain[len(start.chain) if start else 0 :]:
            manifest, snapshot = self._cache.open(folder)
            snapshot = snapshot if scorer else self._with_shared_indexes(folder, snapshot)
            _touch_pages([array for part in snapshot.parts.values() for array in part.values()])
            scorer = scorer.with_delta(snapshot) if scorer else ModelScorer(snapshot, self._precision)
        assert scorer
        if before and before.scorer.features == scorer.features:
            encoder = before.encoder
        else:
            encoder = Encoder(scorer.features, self._limits, scoring=True)
        warm_up(scorer, encoder)
        return LoadedModel(manifest, chain, scorer, encoder, name)

    def _with_shared_indexes(self, folder: str, base: ModelSnapshot) -> ModelSnapshot:
        """That of a full table is larger than all else in a worker."""
        parts = dict(base.parts)
        for table in parts.keys() & {"rows", CVR, HISTORY}:
            files = [parts[part_of_rank(table, rank)] for rank in range(base.ranks if table == "rows" else 1)]
            if sum(len(file["keys"]) for file in files) > _FEW_IDS:
                parts[table] = files[0] | {INDEX: self._cache.share_index(folder, table, partial(index_of, files))}
        return replace(base, parts=parts)


def warm_up(scorer: ModelScorer, encoder: Encoder) -> None:
    """Has the kernels compiled or loaded before a caller has to wait for that."""
    find_bare_word(b"", encoder.limits)
    for request in ({}, {"candidates": [{}, {encoder.fields[0]: 1}]}):
        query = parse_query(msgspec.json.encode(request), encoder.reader, LimitSettings())
        scorer.score(*query.candidates(encoder, time.time()))
    scorer.warm_up()


def _touch_pages(arrays: list[np.ndarray]) -> None:
    """Takes the page faults of a new map now, in place of the first requests. NumPy lets go of the GIL for it.

    A table that would not stay in memory is left on the disk, or reading it would push out the rows that are in use.
    """
    fits = 2 * sum(array.nbytes for array in arrays) < available_memory()
    for array in arrays if fits else ():
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)
