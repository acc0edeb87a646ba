"""Sampling of non-clicks. Weights put it back, so that scores and metrics are those of the unsampled traffic."""

from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.stream.settings import SamplingSettings


class Sampler:
    def __init__(self, settings: SamplingSettings) -> None:
        self._settings = settings
        self._offered = self._kept = 0

    @property
    def keeps_all(self) -> bool:
        return self._settings.keep_negatives == 1

    def events_to_fill(self, batch_size: int) -> int:
        """About how many events leave a sample of this size."""
        share = (self._kept + 1) / (self._offered + 1)
        return batch_size if self.keeps_all else round(batch_size / max(share, self._settings.keep_negatives))

    def weigh(self, batch: Batch) -> Batch:
        """Makes up for the non-clicks that were dropped upstream."""
        return _weighed(batch, self._settings.upstream_negatives)

    def sample(self, batch: Batch) -> Batch:
        """Every click and a share of the rest. The draw depends only on the place in the stream."""
        if self.keeps_all:
            return batch
        draws = np.random.default_rng(self._offered).random(len(batch))
        sample = batch[(batch.labels > 0) | (draws < self._settings.keep_negatives)]
        self._offered += len(batch)
        self._kept += len(sample)
        return _weighed(sample, self._settings.keep_negatives)

    def state(self) -> State:
        return State({"offered": self._offered, "kept": self._kept})

    def restore(self, state: State) -> None:
        self._offered, self._kept = state.values["offered"], state.values["kept"]


def _weighed(batch: Batch, share: float) -> Batch:
    if share == 1:
        return batch
    return replace(batch, weights=np.where(batch.labels > 0, batch.weights, batch.weights / np.float32(share)))
