"""Writes a plan from a batch's terms and their rows. Fields share no row, so each is worked on alone."""

import numpy as np
from numba import get_num_threads, prange

from onnstream.model.kernels.compiling import kernel, part, threaded_kernel
from onnstream.model.table.plan import GROUPS, ROWS, Plan
from onnstream.model.table.terms import Terms

GROUP_EVENTS = 32  # a frequent ID is split into groups of this many events, so that no thread waits on it
SLOTS_PER_TERM = 2


# Rows of the scratch array, which has a column for each term. A field uses the columns of its own terms.
NUMBER, DISTINCT, SIGHTINGS, NEXT_PLACE, FIRST_PLACE, FIRST_GROUP = range(6)
WORK_PER_TERM = 6 + SLOTS_PER_TERM


@part
def _number_rows(rows: np.ndarray, scratch: np.ndarray, slots: np.ndarray, low: int, high: int) -> tuple[int, int]:
    """Numbers a field's distinct rows in order of first sight, so that nothing depends on a row's place in the table.

    Returns how many there are, and how many groups they make in a plain field.
    """
    numbers, distinct, sightings = scratch[NUMBER, low:high], scratch[DISTINCT, low:high], scratch[SIGHTINGS, low:high]
    rows, slots = rows[low:high], slots[SLOTS_PER_TERM * low : SLOTS_PER_TERM * high]
    for slot in range(len(slots)):
        slots[slot] = -1
    found = groups = 0
    for term in range(len(rows)):
        slot = int((((np.int64(rows[term]) * 0x9E3779B1) & 0xFFFFFFFF) * len(slots)) >> 32)
        while slots[slot] >= 0 and distinct[slots[slot]] != rows[term]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if slots[slot] < 0:
            slots[slot], distinct[found], sightings[found] = found, rows[term], 0
            found += 1
        number = numbers[term] = slots[slot]
        groups += sightings[number] % GROUP_EVENTS == 0
        sightings[number] += 1
    return found, groups


@part
def _count_field(
    terms: Terms, rows: np.ndarray, scratch: np.ndarray, slots: np.ndarray, firsts: np.ndarray, field: int
) -> None:
    """Writes its count of rows, groups and terms in the next field's row of `firsts`."""
    low, high = terms.field_starts[field], terms.field_starts[field + 1]
    found, groups = _number_rows(rows, scratch, slots, low, high)
    firsts[field + 1, 0] = found
    firsts[field + 1, 1] = groups if field < terms.plain_fields else terms.events
    firsts[field + 1, 2] = groups if field < terms.plain_fields else high - low


@part
def _add_up(plan: Plan, events: int, firsts: np.ndarray) -> None:
    """Turns the fields' counts into where each starts, and ends the plan's lists."""
    fields = len(firsts) - 1
    for field in range(fields):
        for column in range(3):
            firsts[field + 1, column] += firsts[field, column]
    rows, groups = firsts[fields, 0], firsts[fields, 1]
    plan.counts[GROUPS], plan.counts[ROWS], plan.event_starts[groups] = groups, rows, events * fields
    plan.term_starts[groups] = plan.use_starts[rows] = firsts[fields, 2]


@part
def _group_field(plan: Plan, terms: Terms, scratch: np.ndarray, firsts: np.ndarray, field: int) -> None:
    events, low, high = terms.events, terms.field_starts[field], terms.field_starts[field + 1]
    numbers, distinct, sightings = scratch[NUMBER, low:high], scratch[DISTINCT, low:high], scratch[SIGHTINGS, low:high]
    next_place, first_place = scratch[NEXT_PLACE, low:high], scratch[FIRST_PLACE, low:high]
    first_group = scratch[FIRST_GROUP, low:high]
    first_row, group, first_term = firsts[field, 0], firsts[field, 1], firsts[field, 2]
    is_plain = field < terms.plain_fields

    place = field * events if is_plain else first_term  # among the events, or among the uses
    for number in range(firsts[field + 1, 0] - first_row):
        at = first_row + number
        plan.row[at], plan.row_field[at], plan.row_sightings[at] = distinct[number], field, sightings[number]
        plan.use_starts[at] = group if is_plain else place
        first_group[number], first_place[number], next_place[number] = group, place, place
        if is_plain:  # each group has one term and one use, so that all three have the same number
            for start in range(place, place + sightings[number], GROUP_EVENTS):
                plan.group_field[group], plan.event_starts[group], plan.term_starts[group] = field, start, group
                plan.term_row[group], plan.use_group[group] = distinct[number], group
                plan.term_weight[group] = plan.use_weight[group] = 1.0
                group += 1
        place += sightings[number]

    if is_plain:
        for event in range(events):
            number = numbers[event]
            plan.events[next_place[number]] = event
            before = next_place[number] - first_place[number]
            plan.group_of[field, event] = first_group[number] + before // GROUP_EVENTS
            next_place[number] += 1
        return

    weights, start = terms.weights[low - terms.plain_fields * events :], 0
    for event in range(events):  # each is a group of its own
        cell, count = field * events + event, terms.counts[field - terms.plain_fields, event]
        plan.group_of[field, event], plan.group_field[group], plan.events[cell] = group, field, event
        plan.event_starts[group], plan.term_starts[group] = cell, first_term + start
        for term in range(start, start + count):
            use = next_place[numbers[term]]
            plan.term_row[first_term + term], plan.use_group[use] = distinct[numbers[term]], group
            plan.term_weight[first_term + term] = plan.use_weight[use] = weights[term]
            next_place[numbers[term]] += 1
        group, start = group + 1, start + count


@kernel
def _write(
    plan: Plan, terms: Terms, rows: np.ndarray, scratch: np.ndarray, slots: np.ndarray, firsts: np.ndarray
) -> None:
    for field in range(len(firsts) - 1):
        _count_field(terms, rows, scratch, slots, firsts, field)
    _add_up(plan, terms.events, firsts)
    for field in range(len(firsts) - 1):
        _group_field(plan, terms, scratch, firsts, field)


@threaded_kernel
def _write_on_threads(
    plan: Plan, terms: Terms, rows: np.ndarray, scratch: np.ndarray, slots: np.ndarray, firsts: np.ndarray
) -> None:
    for field in prange(len(firsts) - 1):
        _count_field(terms, rows, scratch, slots, firsts, np.int64(field))
    _add_up(plan, terms.events, firsts)
    for field in prange(len(firsts) - 1):
        _group_field(plan, terms, scratch, firsts, np.int64(field))


@kernel
def plan_uses(plan: Plan, rows: np.ndarray, fields: np.ndarray, sightings: np.ndarray) -> None:
    """Writes the part of a plan that an update reads, with a group of one event for each of these rows."""
    scratch, slots = np.empty((6, len(rows)), np.int32), np.empty(SLOTS_PER_TERM * len(rows), np.int32)
    groups = np.flatnonzero(sightings)
    count, _ = _number_rows(rows[groups], scratch, slots, 0, len(groups))
    plan.counts[GROUPS], plan.counts[ROWS], plan.use_starts[0] = len(rows), count, 0
    for event in range(len(rows) + 1):
        plan.event_starts[event] = plan.events[event] = event
    for number in range(count):
        plan.row[number], plan.row_sightings[number] = scratch[DISTINCT, number], 0
        scratch[NEXT_PLACE, number] = plan.use_starts[number]
        plan.use_starts[number + 1] = plan.use_starts[number] + scratch[SIGHTINGS, number]
    for at, group in enumerate(groups):
        number = scratch[NUMBER, at]
        use, scratch[NEXT_PLACE, number] = scratch[NEXT_PLACE, number], scratch[NEXT_PLACE, number] + 1
        plan.use_group[use], plan.use_weight[use], plan.row_field[number] = group, 1.0, fields[group]
        plan.row_sightings[number] += sightings[group]


class PlanWriter:
    def __init__(self) -> None:
        self._work = np.empty(0, np.int32)

    def write(self, plan: Plan, terms: Terms, rows: np.ndarray) -> None:
        """`rows` has each term's row."""
        if len(self._work) < WORK_PER_TERM * len(rows):
            self._work = np.empty(WORK_PER_TERM * len(rows), np.int32)
        scratch, slots = self._work[: 6 * len(rows)].reshape(6, -1), self._work[6 * len(rows) :]
        firsts = np.zeros((len(terms.field_starts), 3), np.int64)  # each field's first row, group and term
        (_write_on_threads if get_num_threads() > 1 else _write)(plan, terms, rows, scratch, slots, firsts)
