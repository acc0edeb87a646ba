"""Writes a plan from a batch's terms and their rows. Fields share no row, so each is worked on alone."""

import math

import numpy as np
from numba import njit, prange

from model.plan import EVENTS, GROUPS, ROWS, Plan
from model.terms import Terms

GROUP_EVENTS = 32  # a frequent ID is split into groups of this many events, so that no thread waits on it


@njit
def _number_rows(rows: np.ndarray, numbers: np.ndarray, sightings: np.ndarray, distinct: np.ndarray) -> int:
    """Numbers the distinct rows in order of first sight, so that nothing depends on where a row lies in the table."""
    bits = int(math.log2(len(rows) + 1)) + 2
    number_at = np.full(1 << bits, -1, np.int32)
    found = 0
    for term in range(len(rows)):
        slot = ((np.int64(rows[term]) * 0x9E3779B1) & 0xFFFFFFFF) >> (32 - bits)
        while number_at[slot] >= 0 and distinct[number_at[slot]] != rows[term]:
            slot = (slot + 1) & (len(number_at) - 1)
        if number_at[slot] < 0:
            number_at[slot], distinct[found], sightings[found] = found, rows[term], 0
            found += 1
        numbers[term] = number_at[slot]
        sightings[number_at[slot]] += 1
    return found


@njit
def _group_plain(
    plan: Plan, field: int, numbers: np.ndarray, sightings: np.ndarray, first_row: int, group: int
) -> None:
    """One term and one use for each group, so that all three have the same number."""
    first_group, first_event = np.empty(len(sightings), np.int32), np.empty(len(sightings), np.int32)
    at = field * len(numbers)
    for number in range(len(sightings)):
        first_group[number], first_event[number] = group, at
        plan.use_starts[first_row + number] = group
        for start in range(at, at + sightings[number], GROUP_EVENTS):
            plan.group_field[group], plan.event_starts[group], plan.term_starts[group] = field, start, group
            plan.term_row[group], plan.term_weight[group] = plan.row[first_row + number], 1.0
            plan.use_group[group], plan.use_weight[group] = group, 1.0
            group += 1
        at += sightings[number]
    placed = np.zeros(len(sightings), np.int32)
    for event, number in enumerate(numbers):
        plan.events[first_event[number] + placed[number]] = event
        plan.group_of[event, field] = first_group[number] + placed[number] // GROUP_EVENTS
        placed[number] += 1


@njit
def _group_weighted(
    plan: Plan,
    field: int,
    numbers: np.ndarray,
    sightings: np.ndarray,
    first_row: int,
    first_group: int,
    first_term: int,
    counts: np.ndarray,
    weights: np.ndarray,
) -> None:
    """One group for each event."""
    next_use = np.empty(len(sightings), np.int32)
    use = first_term
    for number in range(len(sightings)):
        plan.use_starts[first_row + number] = next_use[number] = use
        use += sightings[number]
    start = 0
    for event, count in enumerate(counts):
        group, cell = first_group + event, field * len(counts) + event
        plan.group_of[event, field], plan.group_field[group] = group, field
        plan.event_starts[group], plan.events[cell], plan.term_starts[group] = cell, event, first_term + start
        for term in range(start, start + count):
            number = numbers[term]
            plan.term_row[first_term + term] = plan.row[first_row + number]
            plan.use_group[next_use[number]] = group
            plan.term_weight[first_term + term] = plan.use_weight[next_use[number]] = weights[term]
            next_use[number] += 1
        start += count


@njit(cache=True, nogil=True, parallel={"prange": True})
def write_plan(plan: Plan, terms: Terms, rows: np.ndarray) -> np.ndarray:
    """Returns how many terms each distinct row has."""
    events, plain, _, starts, weights, counts = terms
    fields = len(starts) - 1
    numbers, sightings, distinct = np.empty_like(rows), np.empty_like(rows), np.empty_like(rows)
    firsts = np.zeros((fields + 1, 3), np.int64)  # of each field: its first row, group and term
    for field in prange(fields):
        low, high = starts[field], starts[field + 1]
        found = _number_rows(rows[low:high], numbers[low:high], sightings[low:high], distinct[low:high])
        groups = 0
        for number in range(low, low + found):
            groups += (sightings[number] + GROUP_EVENTS - 1) // GROUP_EVENTS
        firsts[field + 1, 0] = found
        firsts[field + 1, 1] = groups if field < plain else events
        firsts[field + 1, 2] = groups if field < plain else high - low
    for before in range(fields):
        for kind in range(3):
            firsts[before + 1, kind] += firsts[before, kind]

    row_count, group_count, term_count = firsts[fields, 0], firsts[fields, 1], firsts[fields, 2]
    row_sightings = np.empty(row_count, np.int32)
    for index in prange(fields):
        field = np.int64(index)
        low, high = starts[field], starts[field + 1]
        row, group, term, found = firsts[field, 0], firsts[field, 1], firsts[field, 2], firsts[field + 1, 0]
        _list_rows(plan, field, row, found, distinct[low:high], sightings[low:high], row_sightings)
        if field < plain:
            _group_plain(plan, field, numbers[low:high], row_sightings[row:found], row, group)
        else:
            own_weights = weights[low - starts[plain] :]
            own_counts = counts[field - plain]
            _group_weighted(
                plan, field, numbers[low:high], row_sightings[row:found], row, group, term, own_counts, own_weights
            )
    plan.counts[EVENTS], plan.counts[GROUPS], plan.counts[ROWS] = events, group_count, row_count
    plan.event_starts[group_count] = events * fields
    plan.term_starts[group_count] = plan.use_starts[row_count] = term_count
    return row_sightings


@njit
def _list_rows(
    plan: Plan, field: int, first: int, end: int, distinct: np.ndarray, sightings: np.ndarray, row_sightings: np.ndarray
) -> None:
    for at in range(first, end):
        plan.row[at], plan.row_field[at], row_sightings[at] = distinct[at - first], field, sightings[at - first]
