"""Logged choices, encoded: each event as it was shown, with all that could have been."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnstream.model.batch import Batch, SharedBags, runs

MOST_CANDIDATES = 1 << 15  # that are encoded at a time, unless one event has more
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class LoggedChoices:
    events: Batch  # with the fields of what was shown
    lines: np.ndarray  # int64 [events]: in their file
    propensities: np.ndarray  # float64 [events]: the logged chance of all the candidates that `is_shown` marks
    choices: np.ndarray  # int64 [events]: a place among its own candidates
    sizes: np.ndarray  # int64 [events], each at least 1
    candidates: Batch  # one event's after another's, each laid over its context
    shared: SharedBags | None
    values: np.ndarray  # float64 [candidates]
    is_shown: np.ndarray  # bool [candidates]: the choice, and those of its duplicates that the propensity counts

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    def __getitem__(self, events: slice | np.ndarray) -> Self:
        rows = runs(self.starts[events], self.sizes[events])
        return type(self)(
            self.events[events],
            self.lines[events],
            self.propensities[events],
            self.choices[events],
            self.sizes[events],
            *rows_of(self.candidates, self.shared, rows),
            self.values[rows],
            self.is_shown[rows],
        )


def rows_of(batch: Batch, shared: SharedBags | None, rows: np.ndarray) -> tuple[Batch, SharedBags | None]:
    return batch[rows], shared and shared._replace(context_of=shared.context_of[rows])


def with_own_bags(batch: Batch, shared: SharedBags | None) -> Batch:
    """A learner knows nothing of contexts, so each row gets a copy of its context's lists."""
    if not shared:
        return batch
    is_own = batch.bag_sizes > 0
    sizes = np.where(is_own, batch.bag_sizes, shared.sizes[shared.context_of])
    firsts = np.where(is_own, _firsts(batch.bag_sizes), len(batch.bag_keys) + _firsts(shared.sizes)[shared.context_of])
    keys = np.concatenate([batch.bag_keys, shared.keys])[runs(firsts.ravel(), sizes.ravel())]
    return replace(batch, bag_sizes=sizes, bag_keys=keys)


def _firsts(sizes: np.ndarray) -> np.ndarray:
    return (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)


def marks_of(batch: Batch) -> np.ndarray:
    """uint64 [rows, fields]: alike for the same value, whatever the field's kind. It is 0 for a context's list."""
    marks, bags = batch.keys.copy(), batch.bag_sizes.shape[1]
    plain = marks.shape[1] - bags
    marks[:, plain - batch.scales.shape[1] : plain] ^= np.nan_to_num(batch.scales).view(np.uint32)
    sums = np.append(np.uint64(0), batch.bag_keys.cumsum(dtype=np.uint64))
    firsts = _firsts(batch.bag_sizes)
    marks[:, plain:] = sums[firsts + batch.bag_sizes] - sums[firsts]
    return marks


def digests_of(marks: np.ndarray) -> np.ndarray:
    """One number for each row."""
    digests = np.zeros(len(marks), np.uint64)
    for column in marks.T:
        digests = (digests ^ digests >> np.uint64(29) ^ column) * _MIXER
    return digests
