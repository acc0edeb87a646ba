"""History in plain Python, straight from its description in the manual."""

import math

import numpy as np

from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.encoding.keys import bucket_key, field_seed

HALF_LIVES = 300, 7200, 172_800


def inputs_of(features, event_keys, seen):
    """`seen` has (keys, time, label, weight) for each showing that is known, in order of time."""
    missing, inputs = missing_keys(features.fields), np.zeros((len(features.history), 4), np.uint64)
    for entry, (name, fields) in enumerate(features.history_entries.items()):
        columns = [features.fields.index(field) for field in fields]
        own = [each for each in seen if (each[0][columns] == event_keys[columns]).all()]
        if (event_keys[columns] == missing[columns]).any():
            inputs[entry, 0] = missing_keys([name])[0]
            continue
        buckets = _buckets(own, seen) if own else [1]
        inputs[entry, : len(buckets)] = [bucket_key(bucket, field_seed(name)) for bucket in buckets]
    return inputs


def _buckets(own, seen):
    now, buckets = seen[-1][1], []
    for horizon, half_life in enumerate(HALF_LIVES):
        (showings, clicks), (all_showings, all_clicks) = (_faded(each, now, half_life) for each in (own, seen))
        count = min(math.floor((math.log2(showings + 0.25) + 3) / 1.5), 27)
        rate = math.floor(3 * math.log2((clicks + 1) / (showings * all_clicks / all_showings + 1)) + 0.5)
        buckets.append(31 + (horizon * 28 + count) * 25 + min(max(rate, -12), 12) + 12)
    return [*buckets, 3 + min(math.floor(math.log2(1 + (now - own[-1][1]) / 10)), 27)]


def _faded(showings, now, half_life):
    amounts = [(float(weight) * 0.5 ** ((now - time) / half_life), label) for _, time, label, weight in showings]
    return sum(amount for amount, _ in amounts), sum(amount for amount, label in amounts if label)


def showings_of(batch):
    return list(zip(batch.keys, batch.times.tolist(), batch.labels, batch.weights, strict=True))
