"""Tells a change in the mix of the traffic from a change in how the same traffic clicks.

It has a sample of the events from before the change, and one from after it. There are two kinds of excuse:

- The live model scores both. Whatever it has absorbed, it gives both the same, so the difference is due to the mix.
- The traffic has moved to other values of one field, such as a new ad. Their click rates are known only as well as
  their clicks so far allow, so a value that has just arrived may explain a lot, and an old one very little.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import missing_keys
from onnstream.stream.guard.kept import has_value
from onnstream.stream.guard.odds import logit

Score = Callable[[Batch], np.ndarray]

_PRIOR_CLICKS = 2.0  # an unknown value's log odds lie about 0.7 from the others'
_LEAST_SHARE = 0.02  # rarer values are too many to move the rate together
_EMPTIED = 0.3  # a field's share of missing values has moved by so much


class FieldRoles(NamedTuple):
    """Masks over the fields."""

    is_clock: np.ndarray  # it has one value at a time, as the date does, and each new value is the same traffic
    is_broken: np.ndarray  # a warning stands for it


class Mix:
    def __init__(self, fields: Sequence[str], score: Score, roles: Callable[[], FieldRoles]) -> None:
        self._missing_keys, self._score, self._roles = missing_keys(fields), score, roles

    def excuses(self, before: Batch, after: Batch, direction: float, deviations: float) -> tuple[float, float]:
        """How far the mix may have moved the log odds in that direction, 1 or -1: by the model, and by any field.

        A value's click rate may lie so many standard `deviations` from what its clicks suggest.
        """
        if min(len(before), len(after)) < 8:
            return 0.0, 0.0
        roles = self._roles()
        is_broken = roles.is_broken | (abs(self._missing_shares(after) - self._missing_shares(before)) > _EMPTIED)
        plain = np.flatnonzero(~(is_broken | roles.is_clock)[: before.keys.shape[1] - before.bag_sizes.shape[1]])
        by_values = [_explained_by_values(before, after, field, direction, deviations) for field in plain.tolist()]
        return direction * self._foreseen(before, after, is_broken), max([0.0, *by_values])

    def foreseen(self, before: Batch, after: Batch) -> float:
        """How far the log odds should have moved, going by the live model alone."""
        return self._foreseen(before, after, self._roles().is_broken) if min(len(before), len(after)) >= 8 else 0.0

    def _foreseen(self, before: Batch, after: Batch, is_broken: np.ndarray) -> float:
        """A broken field is left out of both, or the model would put down to it any fault that came with it."""
        earlier, later = (
            np.average(self._score(self._without(events, is_broken)), weights=events.weights.astype(np.float64))
            for events in (before, after)
        )
        return logit(later) - logit(earlier)

    def _missing_shares(self, events: Batch) -> np.ndarray:
        masks = (has_value(events, field, key) for field, key in enumerate(self._missing_keys))
        return np.array([np.average(mask, weights=events.weights) for mask in masks])

    def _without(self, events: Batch, fields: np.ndarray) -> Batch:
        plain = len(fields) - events.bag_sizes.shape[1]
        keys, bag_keys = events.keys.copy(), events.bag_keys.copy()
        keys[:, :plain][:, fields[:plain]] = self._missing_keys[:plain][fields[:plain]]
        owners = np.tile(np.arange(plain, len(fields)), len(events)).repeat(events.bag_sizes.ravel())
        bag_keys[fields[owners]] = self._missing_keys[owners[fields[owners]]]
        return replace(events, keys=keys, bag_keys=bag_keys)


def _explained_by_values(before: Batch, after: Batch, field: int, direction: float, deviations: float) -> float:
    values, places = np.unique(np.concatenate([before.keys[:, field], after.keys[:, field]]), return_inverse=True)
    old, new = places[: len(before)], places[len(before) :]
    shares = np.array([np.bincount(old, before.weights, len(values)), np.bincount(new, after.weights, len(values))])
    shares = shares / shares.sum(axis=1, keepdims=True)
    is_large = shares.max(axis=0) >= _LEAST_SHARE
    # Counted as many as the sample has, since the evidence is theirs.
    clicks, others = (np.bincount(old, before.weights * (before.labels == label), len(values)) for label in (1, 0))
    sampled = np.count_nonzero(before.labels)
    clicks, expected = (each * sampled / max(each.sum(), 1e-30) for each in (clicks, others))
    ratios = np.where(is_large, (clicks + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS), 1.0)
    earlier, later = shares * ratios
    moved, variances = later / later.sum() - earlier / earlier.sum(), 1 / (clicks + _PRIOR_CLICKS)
    # Values with few clicks are taken to be like the rest. That may be far off for all of them at once, where the rest
    # was one value that has now gone.
    gone, come = moved.clip(max=0)[is_large], moved.clip(min=0)
    together = gone.dot(gone) * come.dot(variances) / max(come.sum(), 1e-30)
    deviation = np.sqrt((moved**2 * variances)[is_large].sum() + together)
    return float(direction * np.log(later.sum() / earlier.sum()) + deviations * deviation)
