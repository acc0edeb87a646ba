"""An open-addressed map from keys to numbers: to rows in a learner, and to their addresses in a server.

A map is uint64 [slots, 2]: a key and its value. The slots are a power of two, and the value 0 marks an empty one.
Keys are hashes already, so their low bits pick the slot.
"""

import numpy as np
from numba import uint64

from onnstream.model.kernels.compiling import kernel, part


def empty_map(keys: int) -> np.ndarray:
    """A map with room for so many keys, at most half full."""
    return np.zeros((1 << (2 * keys).bit_length(), 2), np.uint64)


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
        slot = slot_of(slots, keys[at])
        slots[slot, 0], slots[slot, 1] = keys[at], values[at]


@kernel
def fill_in(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Looks up the keys whose value is still 0."""
    for at in range(len(keys)):
        if values[at] == 0:
            values[at] = slots[slot_of(slots, keys[at]), 1]
