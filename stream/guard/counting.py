"""Counts each field's missing and known values, in a table of fixed size however many there are."""

from collections.abc import Iterator

import numpy as np
from numba import uint64

from onnstream.model.batch import Batch, runs
from onnstream.model.kernels.compiling import kernel, part

SEEN_VALUES = 4096
_PRINT, _BORN, _LIVES = range(3)
_MOST_LIVES = 7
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
    sample = np.empty((len(keys) + stride - 1) // stride, np.uint64)
    for number in range(len(sample)):
        sample[number] = min(number * stride + (number * 7 // 3) % stride, len(keys) - 1)  # no fixed period
    values = np.empty(len(sample), np.uint64)
    for field in range(fields):
        missing, sampled = missing_keys[field], 0
        for row in sample:
            values[uint64(sampled)] = keys[row, field]
            sampled += keys[row, field] != missing
        known, changes, births = _meet(values, sampled, stretch, known_by[field], is_frozen[field], seen[field])
        counts[field, CELLS] += len(keys)
        counts[field, MISSING] += lacking[field]
        counts[field, RETURNS] += returns[field]
        counts[field, SAMPLED] += sampled
        counts[field, KNOWN] += known
        counts[field, CHANGES] += changes
        counts[field, BIRTHS] += births


@part
def _meet(
    values: np.ndarray, count: int, stretch: int, known_by: int, is_frozen: bool, seen: np.ndarray
) -> tuple[int, int, int]:
    """How many are known, differ from the one before, and get a place. It needs no branch, which would often miss."""
    known, changes, births, previous = 0, 0, 0, values[0]
    for number in range(count):
        key = values[number]
        place, mark = key & uint64(SEEN_VALUES - 1), np.int32(key >> uint64(33)) | 1
        there, born, lives = seen[place, _PRINT], seen[place, _BORN], seen[place, _LIVES]
        is_there = there == mark
        is_rival = (not is_there) & (not is_frozen)
        is_born = is_rival & (lives == 0)
        seen[place, _PRINT] = there + is_born * (mark - there)
        seen[place, _BORN] = born + is_born * (stretch - born)
        seen[place, _LIVES] = lives + (is_there & (lives < _MOST_LIVES)) - (is_rival & (lives > 0))
        known, births = known + (is_there & (born <= known_by)), births + is_born
        changes, previous = changes + (key != previous), key
    return known, changes, births
