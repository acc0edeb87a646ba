"""An open-addressed map from keys to numbers: to rows in a learner, and to their addresses in a server.

A map is uint64 [slots, 2]: a key and its value. The slots are a power of two, and the value 0 marks an empty one.
Keys are hashes already, so their low bits pick the slot.
"""

import numpy as np
from numba import uint64

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel, part

AHEAD = 16  # lookups miss the cache, so each starts this many turns early


def empty_map(keys: int) -> np.ndarray:
    """A map with room for so many keys, at most half full."""
    return np.zeros((1 << (2 * keys).bit_length(), 2), np.uint64)


@part
def prefetch(buckets: np.ndarray, key: np.uint64) -> None:
    simd.prefetch(simd.address_of(buckets) + np.int64(key & uint64(len(buckets) - 1)) * buckets.strides[0])


@part
def slot_of(slots: np.ndarray, key: np.uint64) -> np.uint64:
    mask = uint64(len(slots) - 1)
    slot = key & mask
    while slots[slot, 0] != key and slots[slot, 1] != 0:
        slot = (slot + uint64(1)) & mask
    return slot


@kernel
def put(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    for at in range(len(keys)):
        prefetch(slots, keys[min(at + AHEAD, len(keys) - 1)])
        slot = slot_of(slots, keys[at])
        slots[slot, 0], slots[slot, 1] = keys[at], values[at]


@kernel
def remove(slots: np.ndarray, keys: np.ndarray) -> None:
    """Later keys that were pushed past a gap move back into it, or a lookup would stop short of them."""
    mask, one = uint64(len(slots) - 1), uint64(1)
    for at in range(len(keys)):
        prefetch(slots, keys[min(at + AHEAD, len(keys) - 1)])
        gap = slot_of(slots, keys[at])
        slot = (gap + one) & mask
        while slots[slot, 1] != 0:
            if (slot - slots[slot, 0]) & mask >= (slot - gap) & mask:
                slots[gap, 0], slots[gap, 1], gap = slots[slot, 0], slots[slot, 1], slot
            slot = (slot + one) & mask
        slots[gap, 0] = slots[gap, 1] = 0


@kernel
def fill_in(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Looks up the keys whose value is still 0."""
    for at in range(len(keys)):
        if values[at] == 0:
            values[at] = slots[slot_of(slots, keys[at]), 1]
