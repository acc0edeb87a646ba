"""Counts each field's missing and known values, in a table of fixed size however many there are."""

from collections.abc import Iterator

import numpy as np
from numba import uint64

from onnstream.model.batch import Batch, runs
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.simd import address_of, prefetch

SEEN_VALUES = 4096
_PRINT, _BORN, _LIVES = range(3)
_MOST_LIVES = 7
_AHEAD = 16  # values, whose places are being fetched
# What is counted of a field. RETURNS are values that follow a missing one. The next four cover a sample of values.
# The last two count stretches: those whose values were interleaved, and those in which many were new.
CELLS, MISSING, RETURNS, SAMPLED, KNOWN, CHANGES, BIRTHS, MIXED, TURNOVERS = range(FIELD_COUNTS := 9)


def blocks_of(batch: Batch) -> Iterator[tuple[slice, np.ndarray, slice | np.ndarray]]:
    """Some fields, their keys as [values, fields or more], and the event of each row. A list is a block of its own."""
    plain = batch.keys.shape[1] - batch.bag_sizes.shape[1]
    yield slice(0, plain), batch.keys, slice(None)
    if plain < batch.keys.shape[1]:
        starts = (batch.bag_sizes.cumsum() - batch.bag_sizes.ravel()).reshape(batch.bag_sizes.shape)
        for bag, sizes in enumerate(batch.bag_sizes.T):
            keys = batch.bag_keys[runs(starts[:, bag], sizes)].reshape(-1, 1)
            yield slice(plain + bag, plain + bag + 1), keys, np.arange(len(batch)).repeat(sizes)


def forget_known(seen: np.ndarray, keys: np.ndarray) -> None:
    """`seen` is one field's share of that of `count_known`."""
    places, marks = (keys & np.uint64(SEEN_VALUES - 1)).astype(np.int64), (keys >> np.uint64(33)).astype(np.int32) | 1
    seen[places[seen[places, _PRINT] == marks]] = 0


@kernel
def count_known(
    keys: np.ndarray,
    stride: int,
    missing_keys: np.ndarray,
    stretch: int,
    known_by: np.ndarray,
    is_frozen: np.ndarray,
    seen: np.ndarray,
    counts: np.ndarray,
) -> None:
    """A value is known if it was first seen by the stretch `known_by`. `seen` is [fields, SEEN_VALUES, 3].

    A value that comes often gains lives, and loses one whenever another value wants its place.
    """
    fields, rows = uint64(len(seen)), uint64(len(keys))
    lacking, returns = np.zeros(len(seen), np.int64), np.zeros(len(seen), np.int64)
    for row in range(rows):
        before = max(row, uint64(1)) - uint64(1)
        for field in range(fields):
            lacks = keys[row, field] == missing_keys[field]
            lacking[field] += lacks
            returns[field] += (keys[before, field] == missing_keys[field]) > lacks
    samples = (len(keys) + stride - 1) // stride
    values, sampled = np.empty((len(seen), samples), np.uint64), np.zeros(len(seen), np.int64)
    for number in range(samples):
        row = uint64(min(number * stride + (number * 7 // 3) % stride, len(keys) - 1))  # no fixed period
        for field in range(fields):
            values[field, uint64(sampled[field])] = keys[row, field]
            sampled[field] += keys[row, field] != missing_keys[field]
    for field in range(fields):
        rules = stretch, known_by[field], is_frozen[field]
        known, changes, births = _meet(values[field], sampled[field], *rules, seen[field])
        counts[field, CELLS] += len(keys)
        counts[field, MISSING] += lacking[field]
        counts[field, RETURNS] += returns[field]
        counts[field, SAMPLED] += sampled[field]
        counts[field, KNOWN] += known
        counts[field, CHANGES] += changes
        counts[field, BIRTHS] += births


@part
def _meet(
    values: np.ndarray, count: int, stretch: int, known_by: int, is_frozen: bool, seen: np.ndarray
) -> tuple[int, int, int]:
    """How many are known, differ from the one before, and get a place."""
    known, changes, births, previous = 0, 0, 0, values[0] if count else uint64(0)
    for number in range(count):
        coming = values[uint64(min(number + _AHEAD, count - 1))] & uint64(SEEN_VALUES - 1)
        prefetch(address_of(seen) + np.int64(coming) * seen.strides[0])
        key = values[number]
        place, mark = key & uint64(SEEN_VALUES - 1), np.int32(key >> uint64(33)) | 1
        there, born, lives = seen[place, _PRINT], seen[place, _BORN], seen[place, _LIVES]
        is_there = there == mark
        known, changes, previous = known + (is_there & (born <= known_by)), changes + (key != previous), key
        if (there ^ mark) | (lives ^ _MOST_LIVES):  # one branch and no more, since each would often be missed
            is_rival = (not is_there) & (not is_frozen)
            is_born = is_rival & (lives == 0)
            seen[place, _PRINT] = there + is_born * (mark - there)
            seen[place, _BORN] = born + is_born * (stretch - born)
            seen[place, _LIVES] = lives + is_there - (is_rival & (lives > 0))
            births += is_born
    return known, changes, births
