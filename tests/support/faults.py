"""Puts faults into encoded events, for the guard's tests and its benchmark."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import missing_keys

KINDS = {
    "half the clicks lost": "rate_shift",
    "clicks doubled": "rate_shift",
    "one value's clicks lost": "segment_shift",
    "a field emptied": "field_missing",
    "a field respelt": "field_unknown",
    "a stretch replayed": "time_reversed",
}


class Broken(NamedTuple):
    events: Batch
    kind: str
    field: str | None


def with_times(events):
    """Gives a log that has none rising times, ten events a second."""
    return events if not np.isnan(events.times[0]) else replace(events, times=1.7e9 + np.arange(len(events)) / 10)


def value_with_a_tenth(events, features):
    """The field's place and the key, of the category whose share of the events is nearest to a tenth."""
    nearest = []
    for place, missing in enumerate(missing_keys(features.categorical)):
        keys, counts = np.unique(events.keys[:, place], return_counts=True)
        gaps = np.where(keys == missing, 1, abs(counts / len(events) - 0.1))
        nearest.append((gaps.min(), place, keys[gaps.argmin()]))
    return min(nearest)[1:]


def break_from(start, end, log, features, fault):
    """The log's events from `start` until `end`, with the fault. One of a field goes into the field of that value."""
    events = log[np.arange(start, end)]
    place, key = value_with_a_tenth(log[start // 2 : end], features)
    luck, rate = np.random.default_rng(0).random(len(events)), events.labels.mean()
    is_missing = events.keys[:, place] == (missing := missing_keys(features.fields)[place])
    match fault:
        case "half the clicks lost":
            events.labels[luck < 0.5] = 0
        case "clicks doubled":
            events.labels[luck * (1 - rate) < rate] = 1
        case "one value's clicks lost":
            events.labels[events.keys[:, place] == key] = 0
        case "a field emptied":
            events.keys[:, place] = missing
        case "a field respelt":
            events.keys[~is_missing, place] *= np.uint64(0x9E3779B97F4A7C15)
        case "a stretch replayed":
            events = log[start // 5 : start // 5 + len(events)]
    kind = KINDS[fault]
    return Broken(events, kind, None if kind in ("rate_shift", "time_reversed") else features.fields[place])
