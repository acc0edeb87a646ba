"""A batch as terms: a field's embedding for an event is the weighted sum of its terms' rows."""

from typing import NamedTuple

import numpy as np

from model.batch import Batch


class Terms(NamedTuple):
    """Field by field, and event by event within a field. The plain fields come first, with one term of weight 1."""

    events: int
    plain_fields: int
    keys: np.ndarray  # uint64 [terms]
    field_starts: np.ndarray  # int64 [fields + 1]
    weights: np.ndarray  # float32, for the terms of the other fields only
    counts: np.ndarray  # int32 [other fields, events]: how many terms each cell has


def terms_of(batch: Batch) -> Terms:
    events, fields = batch.keys.shape
    bags = batch.bag_sizes.shape[1]
    plain = fields - batch.scales.shape[1] - bags
    keys, weights = batch.keys[:, : fields - bags].T.ravel(), batch.scales.T.ravel()
    counts = np.ones((fields - plain, events), np.int32)
    field_starts = np.arange(fields + 1) * events
    if bags:
        counts[-bags:] = batch.bag_sizes.T
        bag_of_key = np.tile(np.arange(bags, dtype=np.int16), events).repeat(batch.bag_sizes.ravel())
        keys = np.concatenate([keys, batch.bag_keys[np.argsort(bag_of_key, kind="stable")]])
        sizes = counts[-bags:].ravel()
        weights = np.concatenate([weights, (1 / sizes).repeat(sizes)], dtype=np.float32)
        field_starts[-bags:] = field_starts[-bags - 1] + counts[-bags:].sum(axis=1).cumsum()
    return Terms(events, plain, keys, field_starts, weights, counts)
