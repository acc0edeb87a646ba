"""A server's view of the ID table: the rows of a base and its deltas, read where they lie."""

from dataclasses import dataclass

import numpy as np

from model.state import Arrays
from model.table import ids

REMOVED = 1  # no row has this address


def addresses_of(rows: np.ndarray) -> np.ndarray:
    if rows.dtype != np.float32 or not rows.flags.c_contiguous:
        raise ValueError("rows must be contiguous float32")
    return rows.ctypes.data + np.arange(len(rows), dtype=np.uint64) * np.uint64(4 * rows.shape[1])


@dataclass(frozen=True)
class ServedRows:
    """Never changed, so a request in flight keeps the version that it began with."""

    shared: np.ndarray  # the address of each field's shared row
    count: int
    _maps: tuple[np.ndarray, ...]  # from key to address, newest first
    _held: tuple[np.ndarray, ...]  # keeps the memory behind those addresses alive

    @staticmethod
    def of(base: Arrays) -> "ServedRows":
        return ServedRows(np.empty(0, np.uint64), 0, (), ()).with_delta(base)

    def with_delta(self, delta: Arrays) -> "ServedRows":
        removed, keys = np.setdiff1d(delta["removed"], delta["keys"]), np.array(delta["keys"])
        count = (
            self.count + np.count_nonzero(self.find(keys) <= REMOVED) - np.count_nonzero(self.find(removed) > REMOVED)
        )
        entries = [(removed, np.full(len(removed), REMOVED, np.uint64)), (keys, addresses_of(delta["weights"]))]
        # Maps of like size are merged. A key is then copied a logarithmic number of times, and there are as few maps.
        maps = list(self._maps)
        while maps and len(maps[0]) <= 8 * sum(len(keys) for keys, _ in entries) + 1:
            older = maps.pop(0)
            entries.insert(0, tuple(np.ascontiguousarray(older[older[:, 1] != 0].T)))
        newest = ids.empty_map(sum(len(keys) for keys, _ in entries))
        for keys, addresses in entries:
            ids.put(newest, keys, addresses)
        held = (delta["shared"], delta["weights"], *self._held[1:])
        return ServedRows(addresses_of(delta["shared"]), int(count), (newest, *maps), held)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's address; at most REMOVED where it has none."""
        addresses = np.zeros(len(keys), np.uint64)
        for slots in self._maps:
            ids.fill_in(slots, keys, addresses)
        return addresses
