"""The plain twins of the guard's kernels."""

import numpy as np

from onnstream.stream.guard import counting
from onnstream.stream.guard.common import COMMON_VALUES, WAYS
from onnstream.stream.guard.odds import CLICKS, EVENTS, log_odds
from onnstream.stream.guard.stretches import RECENT, REFERENCE


def count_common(keys, labels, weights, held, votes, ages, counts):
    for field in range(len(held)):
        for key, label, weight in zip(keys[:, field].tolist(), labels, weights, strict=True):
            bucket = [key % (COMMON_VALUES // WAYS) * WAYS + way for way in range(WAYS)]
            place = next((place for place in bucket if held[field, place] == key), None)
            if place is None:
                place = min(bucket, key=votes[field].__getitem__)
                held[field, place], ages[field, place], counts[field, place] = key, 0, 0
            votes[field, place] += 1
            counts[field, place] += np.array([1, label, weight, weight * label], np.float32)


def count_known(keys, stride, missing_keys, stretch, known_by, is_frozen, seen, counts):
    rows = [min(start + (start // stride * 7 // 3) % stride, len(keys) - 1) for start in range(0, len(keys), stride)]
    for field, (own, missing) in enumerate(zip(counts, missing_keys, strict=True)):
        lacks = keys[:, field] == missing
        values = keys[rows, field][~lacks[rows]]
        own[counting.CELLS] += len(keys)
        own[counting.MISSING] += lacks.sum()
        own[counting.RETURNS] += (lacks[:-1] & ~lacks[1:]).sum()
        own[counting.SAMPLED] += len(values)
        own[counting.CHANGES] += (values[:-1] != values[1:]).sum()
        for key in values.tolist():
            (there, born, lives), mark = (entry := seen[field, key % counting.SEEN_VALUES]), key >> 33 | 1
            if there == mark:
                own[counting.KNOWN] += born <= known_by[field]
                entry[:] = there, born, min(lives + 1, 7)
            elif not is_frozen[field]:
                own[counting.BIRTHS] += not lives
                entry[:] = (there, born, lives - 1) if lives else (mark, stretch, 0)


def find_falls(history, lifetime):
    cells, sampled = history[..., counting.CELLS], history[..., counting.SAMPLED]
    found = np.array([cells - history[..., counting.MISSING], history[..., counting.KNOWN]])  # [kind, stretch, field]
    sizes, fewest = np.array([cells, sampled]), history[REFERENCE].min(0)
    lowest = (found / np.maximum(sizes, 1))[:, REFERENCE].min(1)
    lowest[0] *= (lowest[0] > 0.5) | (fewest[:, counting.RETURNS] >= 16)
    lowest[1] *= lowest[1] * fewest[:, counting.CHANGES] >= 8
    births = history[REFERENCE.stop - 1 :, :, counting.BIRTHS].sum(0)
    lowest[1] *= births >= np.where(lifetime[:, counting.TURNOVERS], 24, 2)
    expected = lowest * sizes[:, RECENT].sum(1)
    return (np.log((expected + 1) / (found[:, RECENT].sum(1) + 1)) * (expected >= 50)).ravel()


def shift_of(history):
    """And its standard error."""
    before, after = history[REFERENCE].sum(0), history[RECENT].sum(0)
    rate = (before[CLICKS] + after[CLICKS] + 0.5) / (before[EVENTS] + after[EVENTS] + 1)
    variance = (1 / (before[EVENTS] + 1) + 1 / (after[EVENTS] + 1)) / (rate * (1 - rate))
    return log_odds(after) - log_odds(before), np.sqrt(variance)


def segment_of(own, totals):
    """One value's column of `find_moves`."""
    shares = own[:, EVENTS] / totals[:, EVENTS]
    earlier, later = shares[REFERENCE].mean(), shares[RECENT].mean()
    is_steady = shares.min() >= earlier / 4 and max(earlier, later) <= 3 * min(earlier, later)
    if not (is_steady and earlier >= 0.03 and max(earlier, later) <= 0.97):
        return 0, 0, 0, 0
    (shift, _), (rest_shift, _) = shift_of(own), shift_of(totals - own)
    apart = np.clip(np.sign(shift) * (shift - rest_shift), 0, abs(shift))
    sides = np.array([own[REFERENCE].sum(0), own[RECENT].sum(0)])
    clicks, events = sides[:, CLICKS], sides[:, EVENTS]
    rate = (clicks.sum() + 0.5) / (events.sum() + 1)
    expected = (events + 1e-9) * [1, 1 / (rate + (1 - rate) * np.exp(-rest_shift))]
    expected *= (clicks.sum() + 1e-9) / expected.sum()
    deviance = 2 * (clicks * np.log(np.maximum(clicks, 1e-9) / expected)).sum()
    return shift, rest_shift, apart, np.sqrt(max(deviance, 0) / (1 - rate)) * (apart > 0)
