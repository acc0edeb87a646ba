"""The watches' kernels. Each counts a field's values in a table of fixed size, however many there are."""

from collections.abc import Iterator

import numpy as np
from numba import prange, uint64

from onnstream.model.batch import Batch, runs
from onnstream.model.kernels.compiling import threaded_kernel
from onnstream.stream.guard.odds import CLICK_WEIGHT, CLICKS, EVENTS, WEIGHT

COMMON_VALUES, _WAYS = 256, 4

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


@threaded_kernel
def count_common(
    keys: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    held: np.ndarray,
    votes: np.ndarray,
    ages: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Space-Saving (Metwally and others, 2005), in buckets: a new value takes the place with the fewest votes.

    `held`, `votes` and `ages` are [fields, COMMON_VALUES], and `counts` has four numbers for each of those.
    """
    for field in prange(uint64(len(held))):
        for row in range(uint64(len(keys))):
            key = keys[row, field]
            first = (key & uint64(COMMON_VALUES // _WAYS - 1)) * uint64(_WAYS)
            place, fewest = first, np.int32(2**31 - 1)
            for way in range(_WAYS):  # written so that it needs no branch
                other = first + uint64(way)
                rank = np.int32(-1) if held[field, other] == key else votes[field, other]
                place, fewest = (other if rank < fewest else place), min(rank, fewest)
            stays = fewest < 0
            held[field, place] = key
            ages[field, place] *= stays
            votes[field, place] += 1
            kept, label, weight, sums = np.float32(stays), labels[row], weights[row], counts[field, place]
            sums[EVENTS], sums[CLICKS] = kept * sums[EVENTS] + np.float32(1), kept * sums[CLICKS] + label
            sums[WEIGHT], sums[CLICK_WEIGHT] = kept * sums[WEIGHT] + weight, kept * sums[CLICK_WEIGHT] + weight * label


def forget_known(seen: np.ndarray, keys: np.ndarray) -> None:
    """`seen` is one field's share of that of `count_known`."""
    places, marks = (keys & np.uint64(SEEN_VALUES - 1)).astype(np.int64), (keys >> np.uint64(33)).astype(np.int32) | 1
    seen[places[seen[places, _PRINT] == marks]] = 0


@threaded_kernel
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
    for field in prange(uint64(len(seen))):
        missing = previous = missing_keys[field]
        counts[field, CELLS] += len(keys)
        lacking, returns, lacked = 0, 0, False
        for row in range(uint64(len(keys))):
            lacks = keys[row, field] == missing
            lacking, returns, lacked = lacking + lacks, returns + (lacked > lacks), lacks
        counts[field, MISSING] += lacking
        counts[field, RETURNS] += returns
        for start in range(0, len(keys), stride):
            key = keys[min(start + (start // stride * 7 // 3) % stride, len(keys) - 1), field]  # no fixed period
            if key == missing:
                continue
            counts[field, SAMPLED] += 1
            counts[field, CHANGES] += key != previous and previous != missing
            previous, place, mark = key, key & uint64(SEEN_VALUES - 1), np.int32(key >> uint64(33)) | 1
            if seen[field, place, _PRINT] == mark:
                counts[field, KNOWN] += seen[field, place, _BORN] <= known_by[field]
                seen[field, place, _LIVES] = min(seen[field, place, _LIVES] + 1, _MOST_LIVES)
            elif is_frozen[field]:
                continue
            elif seen[field, place, _LIVES] > 0:
                seen[field, place, _LIVES] -= 1
            else:
                seen[field, place, _PRINT], seen[field, place, _BORN] = mark, stretch
                counts[field, BIRTHS] += 1
