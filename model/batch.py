"""Encoded events, held by column."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np


def runs(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions in each run, one run after another."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


@dataclass(frozen=True)
class Batch:
    keys: np.ndarray  # uint64 [events, fields]; a multi-valued field's keys are in bag_keys instead
    scales: np.ndarray  # float32 [events, scaled fields]; NaN where missing
    bag_sizes: np.ndarray  # int32 [events, multi-valued fields], each at least 1
    bag_keys: np.ndarray  # uint64 [sum of bag_sizes], event by event and then field by field
    labels: np.ndarray  # float32 [events], 0 or 1; 0 where the encoder reads no label
    weights: np.ndarray  # float32 [events]: how many events of the real traffic each stands for
    times: np.ndarray  # float64 [events], seconds since 1970; NaN where unknown
    logged_ctr: np.ndarray  # float32 [events]; NaN where absent
    carried: np.ndarray  # object [events, carried names]: each value as category text, "" where missing

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, events: slice | np.ndarray) -> "Batch":
        """The events that a slice, a mask or an array of positions picks."""
        columns = {field.name: getattr(self, field.name)[events] for field in fields(self) if field.name != "bag_keys"}
        return Batch(bag_keys=self._bag_keys_of(events), **columns)

    def _bag_keys_of(self, events: slice | np.ndarray) -> np.ndarray:
        if not len(self.bag_keys):
            return self.bag_keys
        sizes = self.bag_sizes.sum(axis=1)
        return self.bag_keys[runs((np.cumsum(sizes) - sizes)[events], sizes[events])]

    @staticmethod
    def none() -> "Batch":
        """No events, and no fields either."""
        return Batch(*(np.empty(0) for _ in fields(Batch)))

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        return Batch(*(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(Batch)))


class ScoresToCome(Protocol):
    """A batch's scores. Looking at them may take work or a wait."""

    @property
    def ctr(self) -> np.ndarray: ...
