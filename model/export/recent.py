"""A scorer that knows only the IDs which were seen last, so that its export is small."""

import copy

import numpy as np

from onnstream.model.conversions import weights
from onnstream.model.conversions.served import ServedConversions
from onnstream.model.export.conversions import conversion_rows
from onnstream.model.history import records
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving.history import ServedHistory
from onnstream.model.serving.kernels import gather
from onnstream.model.serving.rows import ServedRows
from onnstream.model.table import evidence


def with_recent_ids(scorer: ModelScorer, most: int, fixed_keys: np.ndarray) -> ModelScorer:
    """Each of its tables keeps so many IDs, and the fixed keys beside them."""
    smaller = copy.copy(scorer)
    smaller.models = {output: copy.copy(model) for output, model in scorer.models.items()}
    for model in smaller.models.values():
        keys = np.setdiff1d(model.rows.keys(), fixed_keys, assume_unique=True)
        if isinstance(model, ServedConversions):
            seen = conversion_rows(model, keys)[:, weights.SERVED_SEEN]
        else:
            if model.history:
                keys = np.setdiff1d(keys, model.history.entries.bucket_keys, assume_unique=True)
                model.history = _with_recent_counts(model.history, most)
            seen = model.evidence.of(model.rows.find(keys))[:, evidence.SERVED_SEEN]
        model.rows = _without_oldest(model.rows, keys, seen, most)
    return smaller


def _with_recent_counts(history: ServedHistory, most: int) -> ServedHistory:
    smaller, keys = copy.copy(history), history.counts.keys()
    counts = np.empty((len(keys), records.SERVED_WIDTH), np.float32)
    gather(history.counts.find(keys), counts)
    smaller.counts = _without_oldest(history.counts, keys, records.from_served(counts)[:, records.LAST], most)
    return smaller


def _without_oldest(rows: ServedRows, keys: np.ndarray, seen: np.ndarray, most: int) -> ServedRows:
    return rows.without(keys[np.argsort(-seen, kind="stable")[most:]])
