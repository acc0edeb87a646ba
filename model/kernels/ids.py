"""An open-addressed map from keys to rows, and the sightings of keys that have no row yet."""

import numpy as np
from numba import njit, prange, uint64

from model.plan import ROWS, Plan

# A map is uint64 [slots, 2]: a key and its value. The slots are a power of two, and the value 0 marks an empty one.
# Keys are hashes already, so their low bits pick the slot.

WAYS = 4
SIGHTING_BUCKETS = 1 << 20


@njit(_nrt=False)
def _slot_of(slots: np.ndarray, key: np.uint64) -> np.uint64:
    mask = uint64(len(slots) - 1)
    slot = key & mask
    while slots[slot, 0] != key and slots[slot, 1] != 0:
        slot = (slot + uint64(1)) & mask
    return slot


@njit(cache=True, nogil=True)
def put(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    for at in range(len(keys)):
        slot = _slot_of(slots, keys[at])
        slots[slot, 0], slots[slot, 1] = keys[at], values[at]


@njit(cache=True, nogil=True)
def fill_in(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Looks up the keys whose value is still 0."""
    for at in range(len(keys)):
        if values[at] == 0:
            values[at] = slots[_slot_of(slots, keys[at]), 1]


@njit(cache=True, nogil=True, parallel=True)
def find_rows(slots: np.ndarray, keys: np.ndarray, field_starts: np.ndarray) -> np.ndarray:
    """Each key's row or, where it has none, its field's shared row, whose number is the field's."""
    rows = np.empty(len(keys), np.int32)
    for field in prange(len(field_starts) - 1):
        for at in range(field_starts[field], field_starts[field + 1]):
            row = np.int64(slots[_slot_of(slots, keys[at]), 1])
            rows[at] = row if row else np.int64(field)
    return rows


@njit(_nrt=False)
def _is_due(sightings: np.ndarray, key: np.uint64, admit_after: int, turn: int) -> bool:
    """Counts one sighting. An entry is 24 bits of the key and an 8-bit count; a full bucket forgets one in turn."""
    bucket = np.int64(key & uint64(len(sightings) - 1))
    mark = np.int64(key >> uint64(40)) << 8
    way, count = turn % WAYS, 1
    for other in range(WAYS):
        entry = np.int64(sightings[bucket, other])
        if entry == 0:
            way = other
        elif entry & ~0xFF == mark:
            way, count = other, (entry & 0xFF) + 1
            break
    sightings[bucket, way] = 0 if count >= admit_after else mark | count
    return count >= admit_after


@njit(cache=True, nogil=True)
def admit(
    slots: np.ndarray,
    sightings: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    fields: int,
    free_rows: np.ndarray,
    row_keys: np.ndarray,
    admit_after: int,
    turn: int,
) -> int:
    """Gives free rows, from the front, to the keys that are due one, and says how many it took."""
    taken = 0
    for at in range(len(keys)):
        if rows[at] >= fields:
            continue
        slot = _slot_of(slots, keys[at])
        if slots[slot, 1] == 0:
            if not _is_due(sightings, keys[at], admit_after, turn + at) or taken == len(free_rows):
                continue
            slots[slot, 0], slots[slot, 1] = keys[at], free_rows[taken]
            row_keys[free_rows[taken]] = keys[at]
            taken += 1
        rows[at] = slots[slot, 1]
    return taken


@njit(cache=True, nogil=True, parallel={"prange": True})
def visit(
    plan: Plan,
    sightings: np.ndarray,
    row_keys: np.ndarray,
    row_fields: np.ndarray,
    last_seen: np.ndarray,
    events: int,
    noise_kinds: int,
    memory_events: float,
    memory_sightings: float,
) -> None:
    """Marks a plan's rows as seen, says how much each forgets, and points the terms of new rows at the shared row."""
    for at in prange(plan.counts[ROWS]):
        _visit(
            plan,
            np.int64(at),
            sightings[at],
            row_keys,
            row_fields,
            last_seen,
            events,
            noise_kinds,
            memory_events,
            memory_sightings,
        )


@njit(_nrt=False)
def _visit(
    plan: Plan,
    at: int,
    sightings: int,
    row_keys: np.ndarray,
    row_fields: np.ndarray,
    last_seen: np.ndarray,
    events: int,
    noise_kinds: int,
    memory_events: float,
    memory_sightings: float,
) -> None:
    row, field = plan.row[at], plan.row_field[at]
    plan.row_memory[at] = 1 / (1 + min((events - last_seen[row]) / memory_events, sightings / memory_sightings))
    plan.row_noise[at] = 0
    if last_seen[row] == 0 and row != field:
        row_fields[row] = field
        plan.row_noise[at] = 1 + np.int64(row_keys[row] >> uint64(32)) % (noise_kinds - 1)
        for group in plan.use_group[plan.use_starts[at] : plan.use_starts[at + 1]]:
            for term in range(plan.term_starts[group], plan.term_starts[group + 1]):
                if plan.term_row[term] == row:
                    plan.term_row[term] = field
    last_seen[row] = events


def empty_map(keys: int) -> np.ndarray:
    """A map with room for so many keys, at most half full."""
    return np.zeros((1 << (2 * keys).bit_length(), 2), np.uint64)
