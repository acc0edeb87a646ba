"""Finds the rows of keys, and counts the sightings of keys that have no row yet."""

from typing import NamedTuple

import numpy as np
from numba import get_num_threads, prange, uint64

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel, part, threaded_kernel
from onnstream.model.table.keymap import AHEAD, prefetch, slot_of
from onnstream.model.table.plan import ROWS, Plan

WAYS = 4
SIGHTING_BUCKETS = 1 << 20
BUSY_SIGHTINGS = 200  # more than one user's visit has, and so few that a new ad loses little by waiting for them


class Patience(NamedTuple):
    """In some fields, an ID that is not busy also waits for so many events after its first sighting."""

    events: int = 0
    in_fields: np.ndarray = np.zeros(0, np.bool_)  # a mask


NO_PATIENCE = Patience()


class AdmissionRule(NamedTuple):
    after: int  # sightings
    events: int  # the model's count, with this step's
    patience: Patience = NO_PATIENCE

    @property
    def most_sightings(self) -> int:
        return max(self.after, BUSY_SIGHTINGS) if self.patience.events else self.after


def find_rows(slots: np.ndarray, keys: np.ndarray, field_starts: np.ndarray) -> np.ndarray:
    """Each key's row or, where it has none, its field's shared row, whose number is the field's."""
    rows = np.empty(len(keys), np.int32)
    (_find_on_threads if get_num_threads() > 1 else _find)(slots, keys, field_starts, rows)
    return rows


@part
def _find_in_field(slots: np.ndarray, keys: np.ndarray, field_starts: np.ndarray, rows: np.ndarray, field: int) -> None:
    last = uint64(len(keys) - 1)
    for at in range(uint64(field_starts[field]), uint64(field_starts[field + 1])):
        prefetch(slots, keys[min(at + uint64(AHEAD), last)])
        row = np.int64(slots[slot_of(slots, keys[at]), 1])
        rows[at] = row if row else field


@kernel
def _find(slots: np.ndarray, keys: np.ndarray, field_starts: np.ndarray, rows: np.ndarray) -> None:
    for field in range(len(field_starts) - 1):
        _find_in_field(slots, keys, field_starts, rows, field)


@threaded_kernel
def _find_on_threads(slots: np.ndarray, keys: np.ndarray, field_starts: np.ndarray, rows: np.ndarray) -> None:
    for field in prange(len(field_starts) - 1):
        _find_in_field(slots, keys, field_starts, rows, np.int64(field))


@part
def _age(first_seen: np.ndarray, bucket: int, way: int, events: int) -> int:
    return int(events - np.int64(first_seen[bucket, way])) & 0xFFFFFFFF


@part
def _least_missed(sightings: np.ndarray, first_seen: np.ndarray, bucket: int, events: int, patience: int) -> int:
    """The entry that has been due the longest and has not come back, or else the one with the fewest sightings."""
    oldest = fewest = 0
    for way in range(1, WAYS):
        if _age(first_seen, bucket, way, events) > _age(first_seen, bucket, oldest, events):
            oldest = way
        if sightings[bucket, way] & 0xFF < sightings[bucket, fewest] & 0xFF:
            fewest = way
    return oldest if _age(first_seen, bucket, oldest, events) >= patience else fewest


@part
def _is_due(
    sightings: np.ndarray, first_seen: np.ndarray, key: np.uint64, field: int, rule: AdmissionRule, at: int
) -> bool:
    """Counts one sighting. An entry is 24 bits of the key and an 8-bit count; a full bucket forgets one in turn."""
    bucket = np.int64(key & uint64(len(sightings) - 1))
    mark = np.int64(key >> uint64(40)) << 8
    way, count, patience = -1, 1, rule.patience.events
    for other in range(WAYS):
        entry = np.int64(sightings[bucket, other])
        if entry == 0:
            way = other
        elif entry & ~0xFF == mark:
            way, count = other, int(entry & 0xFF) + 1
            break
    if way < 0 and patience:
        way = _least_missed(sightings, first_seen, bucket, rule.events, patience)
    elif way < 0:
        way = (rule.events + at) % WAYS
    is_due = count >= rule.after
    if patience and count == 1:
        first_seen[bucket, way] = rule.events & 0xFFFFFFFF
    if patience and rule.patience.in_fields[field] and count < BUSY_SIGHTINGS:
        is_due &= _age(first_seen, bucket, way, rule.events) >= patience
    sightings[bucket, way] = 0 if is_due else mark | count
    return is_due


def forget_sightings(sightings: np.ndarray, keys: np.ndarray) -> None:
    buckets, marks = (keys & np.uint64(len(sightings) - 1)).astype(np.int64), (keys >> np.uint64(40)).astype(np.uint32)
    found, ways = np.nonzero(sightings[buckets] >> 8 == marks[:, None])
    sightings[buckets[found], ways] = 0


@kernel
def admit(
    slots: np.ndarray,
    sightings: np.ndarray,
    first_seen: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    fields: int,
    free_rows: np.ndarray,
    row_keys: np.ndarray,
    rule: AdmissionRule,
) -> int:
    """Gives free rows, from the front, to the keys that are due one, and says how many it took."""
    unknown, count, taken = np.empty(len(keys), np.int32), 0, 0
    for at in range(len(keys)):
        unknown[count] = at
        count += rows[at] < fields
    for number in range(count):
        at, later = int(np.int64(unknown[number])), keys[unknown[min(number + AHEAD, count - 1)]]
        prefetch(slots, later)
        prefetch(sightings, later)
        slot = slot_of(slots, keys[at])
        if slots[slot, 1] == 0:
            if not _is_due(sightings, first_seen, keys[at], rows[at], rule, at) or taken == len(free_rows):
                continue
            slots[slot, 0], slots[slot, 1] = keys[at], free_rows[taken]
            row_keys[free_rows[taken]] = keys[at]
            taken += 1
        rows[at] = slots[slot, 1]
    return taken


@kernel
def visit(
    plan: Plan,
    last_seen: np.ndarray,
    row_keys: np.ndarray,
    row_fields: np.ndarray,
    events: int,
    horizons: tuple[float, float],
    noise_kinds: int,
    has_terms: bool,
) -> None:
    """Marks the plan's rows as seen. Writes their gaps, how much of its past each keeps, and a new one's noise.

    A row forgets over the longer of two horizons: so many events of the stream, and so many sightings of its own.
    """
    count = plan.counts[ROWS]
    for at in range(count):
        simd.prefetch(simd.address_of(last_seen) + plan.row[min(at + AHEAD, count - 1)] * last_seen.itemsize)
        row, field = np.uint32(plan.row[at]), plan.row_field[at]
        before, last_seen[row] = last_seen[row], events
        plan.row_memory[at] = 1 / (1 + min((events - before) / horizons[0], plan.row_sightings[at] / horizons[1]))
        plan.row_gap[at], plan.row_noise[at] = events - before if before else 0, 0
        if before or row == field:
            continue
        row_fields[row], plan.row_noise[at] = field, 1 + np.int64(row_keys[row] >> uint64(32)) % (noise_kinds - 1)
        if has_terms:  # which then read the shared row, as the new one holds nothing yet
            for use in range(plan.use_starts[at], plan.use_starts[at + 1]):
                for term in range(plan.term_starts[plan.use_group[use]], plan.term_starts[plan.use_group[use] + 1]):
                    if plan.term_row[term] == row:
                        plan.term_row[term] = field
