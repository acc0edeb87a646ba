"""A batch as terms: a field's embedding for an event is the weighted sum of its terms' rows."""

from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.kernels.compiling import kernel, part

MAX_UNITS = 20.0  # a scaled value counts for at most this many times its field's usual size


class Terms(NamedTuple):
    """Field by field, and event by event within a field. The plain fields come first, with one term of weight 1."""

    events: int
    plain_fields: int
    keys: np.ndarray  # uint64 [terms]
    field_starts: np.ndarray  # int64 [fields + 1]
    weights: np.ndarray  # float32, for the terms of the other fields only
    counts: np.ndarray  # int32 [other fields, events]: how many terms each cell has


def _scaled_fields(batch: Batch) -> slice:
    end = batch.keys.shape[1] - batch.bag_sizes.shape[1]
    return slice(end - batch.scales.shape[1], end)


def note_magnitudes(batch: Batch, magnitudes: np.ndarray) -> None:
    """Adds to each scaled field's sum and count of ln |value|.

    Values are taken in units of their geometric mean, so that one learning rate suits cents and millions alike.
    """
    if batch.scales.size:
        sizes = np.abs(batch.scales, dtype=np.float64)
        is_counted = sizes > 0
        magnitudes[_scaled_fields(batch)] += np.c_[np.log(np.where(is_counted, sizes, 1)).sum(0), is_counted.sum(0)]


def units_of(magnitudes: np.ndarray) -> np.ndarray:
    log_sums, sightings = magnitudes.T
    return np.exp(log_sums / np.maximum(sightings, 1))


def terms_of(batch: Batch, magnitudes: np.ndarray) -> Terms:
    own = own_terms_of(batch, magnitudes)
    return (
        own
        if batch.history_keys is None
        else Terms(own.events, own.plain_fields, *_with_history(*own[2:], batch.history_keys))
    )


def own_terms_of(batch: Batch, magnitudes: np.ndarray) -> Terms:
    """Without those of its history."""
    events, fields = batch.keys.shape
    scaled, bags = _scaled_fields(batch), batch.bag_sizes.shape[1]
    keys, weights = batch.keys[:, : scaled.stop].T.ravel(), np.empty(0, np.float32)
    counts = np.ones((fields - scaled.start, events), np.int32)
    field_starts = np.arange(fields + 1) * events
    if batch.scales.size:
        in_units = (batch.scales / units_of(magnitudes[scaled])).clip(-MAX_UNITS, MAX_UNITS)
        weights = np.nan_to_num(in_units.T.ravel(), nan=1.0).astype(np.float32)  # the missing value has its own row
    if bags:
        counts[-bags:] = batch.bag_sizes.T
        bag_of_key = np.tile(np.arange(bags, dtype=np.int16), events).repeat(batch.bag_sizes.ravel())
        keys = np.concatenate([keys, batch.bag_keys[np.argsort(bag_of_key, kind="stable")]])
        sizes = counts[-bags:].ravel()
        weights = np.concatenate([weights, (1 / np.maximum(sizes, 1)).repeat(sizes)], dtype=np.float32)
        field_starts[-bags:] = field_starts[-bags - 1] + counts[-bags:].sum(axis=1).cumsum()
    return Terms(events, scaled.start, keys, field_starts, weights, counts)


@kernel
def _with_history(
    keys: np.ndarray, field_starts: np.ndarray, weights: np.ndarray, counts: np.ndarray, history: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each entry is one more multi-valued field."""
    events, entries, most = history.shape
    all_keys, all_weights = (
        np.empty(len(keys) + history.size, np.uint64),
        np.empty(len(weights) + history.size, np.float32),
    )
    all_starts, all_counts = (
        np.empty(len(field_starts) + entries, np.int64),
        np.empty((len(counts) + entries, events), np.int32),
    )
    _copy(keys, all_keys)
    _copy(weights, all_weights)
    _copy(field_starts, all_starts)
    _copy(counts.reshape(-1), all_counts.reshape(-1))
    added = 0
    for entry in range(entries):
        for event in range(events):
            size = all_counts[len(counts) + entry, event] = most if history[event, entry, most - 1] else 1
            for at in range(size):
                all_keys[len(keys) + added], all_weights[len(weights) + added] = history[event, entry, at], 1 / size
                added += 1
        all_starts[len(field_starts) + entry] = len(keys) + added
    return all_keys[: len(keys) + added], all_starts, all_weights[: len(weights) + added], all_counts


@part
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for at in range(len(source)):
        target[at] = source[at]
