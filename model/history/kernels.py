"""The learner's passes over a batch. Row 0 holds the whole stream's record, and stands for a key that has none.

Each pass is one call, since a call costs as much as a small batch's arithmetic.
"""

from typing import NamedTuple

import numpy as np

from onnstream.model.history.entries import NO_KEY, Combining, combine
from onnstream.model.history.line import Showings
from onnstream.model.history.records import LAST, MISSING, MOST_INPUTS, NEVER_SHOWN, WIDTH, add_showing, write_inputs
from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import inlined_part, kernel, part
from onnstream.model.table.keymap import prefetch, slot_of

_AHEAD = 8  # events
Events = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # a batch's keys, times, labels and weights


class Timing(NamedTuple):
    reached: float  # how far the events' time is believed to have come. It stands in where an event has none
    shift: float  # from that time to the counts' own


class Owners(NamedTuple):
    """What is known of each row."""

    keys: np.ndarray
    entries: np.ndarray
    members: np.ndarray  # [rows, fields of the longest entry]: its fields' keys
    last_seen: np.ndarray


@inlined_part
def _time_of(events: Events, event: int, timing: Timing) -> float:
    time = events[1][event]
    return (timing.reached if np.isnan(time) else time) + timing.shift


@inlined_part
def _amount_of(events: Events, event: int) -> np.float32:
    return np.float32(events[3][event] * (1 - 2 * events[2][event]))


@inlined_part
def _prefetch_rows(records: np.ndarray, rows: np.ndarray) -> None:
    for entry in range(len(rows)):
        address = simd.address_of(records) + rows[entry] * records.strides[0]
        simd.prefetch(address)
        simd.prefetch(address + records.strides[0] - 1)


@inlined_part
def _count_one(records: np.ndarray, rows: np.ndarray, time: float, amount: float) -> None:
    time = max(time, records[0, LAST])
    add_showing(records[0], time, amount)
    for entry in range(len(rows)):
        if rows[entry]:
            add_showing(records[rows[entry]], time, amount)


@kernel
def find_rows(slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
    rows = np.empty(keys.shape, np.int32)
    for event in range(len(keys)):
        for entry in range(keys.shape[1]):
            prefetch(slots, keys[min(event + _AHEAD, len(keys) - 1), entry])
            rows[event, entry] = slots[slot_of(slots, keys[event, entry]), 1]
    return rows


@kernel
def count(
    events: Events,
    combining: Combining,
    timing: Timing,
    slots: np.ndarray,
    free: np.ndarray,
    owners: Owners,
    turn: int,
    records: np.ndarray,
    ring: Showings,
    end: int,
) -> int:
    """Adds the events to the records, and to the ring from `end` on. Says how many of the `free` rows it took."""
    keys = combine(events[0], combining)
    rows = find_rows(slots, keys)
    taken = _admit(events[0], combining.columns, keys, rows, slots, free, owners, turn)
    _count_all(events, rows, timing, records, ring, end % len(ring.times))
    return taken


@part
def _admit(
    field_keys: np.ndarray,
    columns: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    free: np.ndarray,
    owners: Owners,
    turn: int,
) -> int:
    taken = 0
    for event in range(len(keys)):
        for entry in range(len(columns)):
            key = keys[event, entry]
            if key != NO_KEY and not rows[event, entry]:
                slot = slot_of(slots, key)
                if not slots[slot, 1] and taken < len(free):
                    new = free[taken]
                    taken += 1
                    slots[slot, 0], slots[slot, 1], owners.keys[new], owners.entries[new] = key, new, key, entry
                    for at, column in enumerate(columns[entry]):
                        owners.members[new, at] = field_keys[event, column if column >= 0 else columns[entry, 0]]
                rows[event, entry] = slots[slot, 1]
            if rows[event, entry]:
                owners.last_seen[rows[event, entry]] = turn
    return taken


@part
def _count_all(
    events: Events, rows: np.ndarray, timing: Timing, records: np.ndarray, ring: Showings, place: int
) -> None:
    for event in range(len(rows)):
        _prefetch_rows(records, rows[min(event + _AHEAD, len(rows) - 1)])
        time, amount = _time_of(events, event, timing), _amount_of(events, event)
        _count_one(records, rows[event], min(time, timing.reached + timing.shift), amount)
        ring.times[place], ring.amounts[place] = time, amount
        for entry in range(rows.shape[1]):
            ring.rows[place, entry] = rows[event, entry]
        place = place + 1 if place + 1 < len(ring.times) else 0


@kernel
def read_in_turn(
    events: Events,
    combining: Combining,
    timing: Timing,
    delay: float,
    slots: np.ndarray,
    records: np.ndarray,
    ring: Showings,
    first: int,
    end: int,
    bucket_keys: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Gives the inputs, and the new first of the ring, which the showings leave as they are seen."""
    keys = combine(events[0], combining)
    limits, earliest = np.empty(len(keys)), timing.reached + timing.shift
    for event in range(len(keys) - 1, -1, -1):  # all that follow an event see what it has, and some may be earlier
        earliest = min(earliest, _time_of(events, event, timing))
        limits[event] = earliest - delay
    rows, reading = find_rows(slots, keys), (keys, limits, bucket_keys, np.zeros((*keys.shape, MOST_INPUTS), np.uint64))
    if not len(keys):
        return reading[-1], first
    read, first = _read_from(0, reading, records, rows, ring, first, end, _time_of(events, 0, timing))
    if read < len(keys):
        copies, rows = _apart(records, rows, keys)
        own = Showings(np.empty(len(keys)), np.empty(len(keys), np.float32), rows)
        for event in range(len(keys)):
            own.times[event], own.amounts[event] = _time_of(events, event, timing), _amount_of(events, event)
        _read_from(read, reading, copies, rows, own, 0, len(keys), np.inf)
    return reading[-1], first


@part
def _read_from(
    start: int,
    reading: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    records: np.ndarray,
    rows: np.ndarray,
    ring: Showings,
    first: int,
    end: int,
    next_time: float,
) -> tuple[int, int]:
    """Gives the next event and the ring's new first. It stops where one may see the showing after the ring's last."""
    (keys, limits, bucket_keys, inputs), size = reading, len(ring.times)
    place = first % size
    for event in range(start, len(keys)):
        while first < end and ring.times[place] < limits[event]:
            _prefetch_rows(records, ring.rows[min(place + _AHEAD, size - 1)])
            _count_one(records, ring.rows[place], ring.times[place], ring.amounts[place])
            first, place = first + 1, place + 1 if place + 1 < size else 0
        if first == end and next_time < limits[event]:
            return event, first
        _prefetch_rows(records, rows[min(event + _AHEAD, len(rows) - 1)])
        _write_event(records, rows[event], keys[event], bucket_keys, inputs[event])
    return len(keys), first


@kernel
def read(records: np.ndarray, rows: np.ndarray, keys: np.ndarray, bucket_keys: np.ndarray) -> np.ndarray:
    inputs = np.zeros((*keys.shape, MOST_INPUTS), np.uint64)
    for event in range(len(keys)):
        _write_event(records, rows[event], keys[event], bucket_keys, inputs[event])
    return inputs


@inlined_part
def _write_event(
    records: np.ndarray, rows: np.ndarray, keys: np.ndarray, bucket_keys: np.ndarray, inputs: np.ndarray
) -> None:
    for entry in range(len(rows)):
        if rows[entry]:
            write_inputs(records[rows[entry]], records[0], bucket_keys[entry], inputs[entry])
        else:
            inputs[entry, 0] = bucket_keys[entry, MISSING if keys[entry] == NO_KEY else NEVER_SHOWN]


@kernel
def _apart(records: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A table of the batch's keys alone, and their rows in it.

    On a slow stream, a batch lasts longer than the delay. Its first events then count for its last, before the guard
    has said whether they count at all.
    """
    room = 2
    while room <= 2 * keys.size:
        room *= 2
    slots, copies = np.zeros((room, 2), np.uint64), np.zeros((1 + keys.size, WIDTH))
    own_rows, used = np.zeros(rows.shape, np.int32), 1
    for column in range(WIDTH):
        copies[0, column] = records[0, column]
    for event in range(len(keys)):
        for entry in range(keys.shape[1]):
            key, row = keys[event, entry], rows[event, entry]
            slot = slot_of(slots, key)
            if key != NO_KEY and not slots[slot, 1]:
                for column in range(WIDTH if row else 0):
                    copies[used, column] = records[row, column]
                slots[slot, 0] = key
                slots[slot, 1] = used
                used += 1
            own_rows[event, entry] = slots[slot, 1]
    return copies, own_rows
