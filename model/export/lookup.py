"""Finds a key's row inside a graph, by a perfect hash: two fetches and one comparison, however many keys there are.

A key's group is `key mod groups`, and its slot is `(key xor its group's mask) mod slots`. The masks are so chosen that
no two keys share a slot. Keys are signed here, as a bidder sends them.
"""

from itertools import count

import numpy as np
from numba import int64, uint64

from onnstream.model.export.graph import Graph
from onnstream.model.kernels.compiling import kernel

_KEYS_A_GROUP, _SPARE_SLOTS = 3, 0.03
_MOST_TRIES = 100_000
_STEP = 0x9E3779B97F4A7C15


class KeyIndex:
    """The first `reserved` slots hold no key, and an unknown key is given slot 0."""

    def __init__(self, graph: Graph, keys: np.ndarray, reserved: int = 1) -> None:
        keys, self._graph = keys.view(np.int64), graph
        self.size = int((len(keys) + reserved) * (1 + _SPARE_SLOTS)) + 64 | 1  # odd, so that every bit of a key counts
        self.slots = np.empty(len(keys), np.int64)  # of each key
        for groups in count(len(keys) // _KEYS_A_GROUP + 1):
            masks, group_of = np.zeros(groups, np.int64), keys % groups
            sizes = np.bincount(group_of, minlength=groups)
            members, turns = np.argsort(group_of), np.argsort(-sizes, kind="stable")
            if _place(
                keys, members, np.r_[0, sizes.cumsum()], turns, np.arange(self.size) < reserved, masks, self.slots
            ):
                break
        # A free slot holds a key that belongs in another, so nothing is ever found there.
        held = np.full(self.size, keys[0]) if len(keys) else np.arange(1, self.size + 1)
        held[self.slots] = keys
        self._groups, self._masks, self._held = len(masks), graph.constant(masks), graph.constant(held)

    def table(self, values: np.ndarray) -> np.ndarray:
        """Each key's value in its slot, and zeros elsewhere."""
        table = np.zeros((self.size, *values.shape[1:]), values.dtype)
        table[self.slots] = values
        return table

    def find(self, keys: str) -> str:
        """The slots, in one line."""
        graph = self._graph
        keys = graph.reshape(keys, -1)
        masks = graph.GatherElements(self._masks, graph.Mod(keys, np.int64(self._groups)))
        slots = graph.Mod(graph.BitwiseXor(keys, masks), np.int64(self.size))
        return graph.Where(graph.Equal(graph.GatherElements(self._held, slots), keys), slots, np.int64(0))


@kernel
def _place(
    keys: np.ndarray,
    members: np.ndarray,
    starts: np.ndarray,
    turns: np.ndarray,
    is_taken: np.ndarray,
    masks: np.ndarray,
    slots: np.ndarray,
) -> bool:
    """The groups take their turns, the largest first. False if no mask suits one."""
    for group in turns:
        first, end, placed, mask = starts[group], starts[group + 1], starts[group], uint64(0)
        for _ in range(_MOST_TRIES):
            while placed < end:
                slot = (keys[members[placed]] ^ int64(mask)) % len(is_taken)
                if is_taken[slot]:
                    break
                is_taken[slot], slots[members[placed]] = True, slot
                placed += 1
            if placed == end:
                break
            for at in range(first, placed):
                is_taken[slots[members[at]]] = False
            placed, mask = first, mask + uint64(_STEP)
        if placed < end:
            return False
        masks[group] = int64(mask)
    return True
