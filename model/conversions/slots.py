"""An event as the conversion model reads it: a fixed number of keys, so that a waiting click has a known size."""

from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch, SharedBags
from onnstream.model.kernels.compiling import kernel

BAG_SLOTS = 8  # a longer list is stood for by its members with the smallest keys, which is a fair sample
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Slots(NamedTuple):
    keys: np.ndarray  # uint64 [events, slots]: one for each plain field, and then each list's, with 0 where unused
    plain: int


def fields_of_slots(slots: Slots) -> np.ndarray:
    at = np.arange(slots.keys.shape[1])
    return np.minimum(at, slots.plain + (at - slots.plain) // BAG_SLOTS)


def bucketed(keys: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A scaled field is read like a numeric one, so that no unit has to be kept."""
    return keys ^ (2 * size_buckets(scales) + (scales < 0)).astype(np.int64).view(np.uint64) * _SPREAD


def size_buckets(scales: np.ndarray) -> np.ndarray:
    return np.floor(2 * np.log(np.abs(np.nan_to_num(scales)).clip(1e-30)))


def slots_of(batch: Batch, shared: SharedBags | None = None) -> Slots:
    events, bags = batch.bag_sizes.shape
    plain = batch.keys.shape[1] - bags
    keys = batch.keys[:, :plain]
    if scaled := batch.scales.shape[1]:
        keys = np.hstack([keys[:, :-scaled], bucketed(keys[:, -scaled:], batch.scales)])
    if not bags:
        return Slots(np.ascontiguousarray(keys), plain)
    members = _smallest(batch.bag_keys, batch.bag_sizes.ravel()).reshape(events, bags, BAG_SLOTS)
    if shared:
        of_contexts = _smallest(shared.keys, shared.sizes.ravel()).reshape(-1, bags, BAG_SLOTS)
        members = np.where(batch.bag_sizes[:, :, None] == 0, of_contexts[shared.context_of], members)
    return Slots(np.hstack([keys, members.reshape(events, bags * BAG_SLOTS)]), plain)


@kernel
def _smallest(keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    slots, first = np.zeros((len(sizes), BAG_SLOTS), np.uint64), 0
    for bag in range(len(sizes)):
        for seen in range(sizes[bag]):
            key = keys[first + seen]
            for slot in range(min(seen, BAG_SLOTS)):
                slots[bag, slot], key = min(slots[bag, slot], key), max(slots[bag, slot], key)
            if seen < BAG_SLOTS:
                slots[bag, seen] = key
        first += sizes[bag]
    return slots
