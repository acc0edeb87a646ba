"""Takes a plan's rows to the products and back, one event at a time.

A row is updated after the last event that reads it, while it is still in the cache. Most rows have one event, so few
gradients are held at once: each group borrows a slot for its own.
"""

from typing import NamedTuple

import numpy as np

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import inlined_part, part
from onnstream.model.kernels.matrices import LINE, aligned, sum_rows
from onnstream.model.kernels.simd import FLOAT_BYTES, address_of, store
from onnstream.model.step.backends.cpu_updates import ONE, apply_gradient
from onnstream.model.step.narrow import pairs
from onnstream.model.table.plan import GROUPS, ROWS, Plan

# Rows of Groups.notes. By group: the address of its embeddings, its slot, and its terms whose row still waits.
SOURCE, SLOT, TERMS_LEFT = range(3)
# The groups in order of their first events, their embeddings' addresses, and where each event's start among them.
ARRIVING, ARRIVING_SOURCE, ARRIVALS_BEFORE = range(3, 6)
# For each event, a chain of the plan's rows that no later one reads. The last is a stack.
FIRST_DUE, NEXT_DUE, FREE_SLOTS = range(6, 9)
_INT_BYTES = 4


class RowArrays(NamedTuple):
    weights: np.ndarray
    optimizer: np.ndarray
    evidence: np.ndarray
    of_fields: np.ndarray
    inherited: np.ndarray
    noise: np.ndarray


class Groups(NamedTuple):
    """Room for the work on a plan's groups."""

    notes: np.ndarray
    sums: np.ndarray  # the embeddings of the groups that are not just one row
    slots: np.ndarray  # the first is for a row that has several groups
    of_event: np.ndarray  # [2, fields]: the addresses of the embeddings in hand, and of their gradients
    steps: np.ndarray  # [width], for the row in hand
    slots_of_row: np.ndarray


def groups_for(rows: RowArrays, terms: int, pooled_cells: int, learned_cells: int) -> Groups:
    fields, width = rows.inherited.shape
    sums, slots = (aligned(count, width + -width % LINE) for count in (pooled_cells, 1 + learned_cells))
    notes, of_event = np.zeros((FREE_SLOTS + 1, terms + 2), np.int64), np.zeros((2, fields), np.int64)
    return Groups(notes, sums, slots, of_event, aligned(width), np.zeros(terms, np.int32))


@part
def find_sources(table: np.ndarray, plan: Plan, groups: Groups, events: int) -> None:
    notes, rows, row_bytes, to = groups.notes, address_of(table), table.strides[0], address_of(groups.sums)
    for group in range(plan.counts[GROUPS]):
        term = np.uint32(plan.term_starts[group])
        count = notes[TERMS_LEFT, group] = plan.term_starts[group + 1] - term
        notes[SOURCE, group], notes[SLOT, group] = rows + plan.term_row[term] * row_bytes, 1
        if count > 1 or plan.term_weight[term] != ONE:
            members, weights = address_of(plan.term_row), address_of(plan.term_weight)
            members, weights = members + term * _INT_BYTES, weights + term * FLOAT_BYTES
            sum_rows(to, False, table.shape[1], rows, row_bytes, members, weights, count)
            notes[SOURCE, group], to = to, to + groups.sums.strides[0]
    count = notes[ARRIVALS_BEFORE, 0] = 0
    for event in range(events):
        for field in range(len(plan.group_of)):
            own, at = np.uint32(plan.group_of[field, event]), np.uint64(count)
            notes[ARRIVING, at], notes[ARRIVING_SOURCE, at] = own, notes[SOURCE, own]
            count, notes[SLOT, own] = count + notes[SLOT, own], 0  # it says here whether the group is still to come
        notes[ARRIVALS_BEFORE, event + 1] = notes[ARRIVALS_BEFORE, event + 2] = count


@inlined_part
def extract(
    vector: np.ndarray, group_of: np.ndarray, groups: Groups, event: int, inputs: int, share: np.float32
) -> np.float32:
    notes, rows = groups.notes, groups.of_event[0]
    for field in range(len(rows)):
        rows[field] = notes[SOURCE, np.uint32(group_of[field, event])]
    coming = notes[ARRIVING_SOURCE][notes[ARRIVALS_BEFORE, event + 1] : notes[ARRIVALS_BEFORE, event + 2]]
    return pairs.extract(vector, rows, coming, len(groups.steps), inputs, share)


@inlined_part
def _chain_rows(plan: Plan, notes: np.ndarray, events: int) -> None:
    """The shared rows are due after all events, since new rows read them."""
    for event in range(events + 1):
        notes[FIRST_DUE, event] = -1
    for at in range(plan.counts[ROWS]):
        last = plan.events[plan.event_starts[plan.use_group[plan.use_starts[at + 1] - 1] + 1] - 1]
        due = events if plan.row[at] == plan.row_field[at] else last
        notes[NEXT_DUE, at], notes[FIRST_DUE, due] = notes[FIRST_DUE, due], at


@inlined_part
def _gradient_of(plan: Plan, groups: Groups, at: int, free: int) -> tuple[int, int]:
    """The slot with a row's, and the count of free slots once its groups have given theirs back."""
    notes, first, width = groups.notes, plan.use_starts[at], len(groups.steps)
    count = np.int64(plan.use_starts[at + 1] - first)
    for use in range(count):
        group = np.uint32(plan.use_group[first + use])
        groups.slots_of_row[use] = notes[FREE_SLOTS, free] = notes[SLOT, group]
        notes[TERMS_LEFT, group] -= 1
        free += notes[TERMS_LEFT, group] == 0
    if count == 1 and plan.use_weight[first] == ONE:
        return groups.slots_of_row[0], free
    slots, weights = address_of(groups.slots), address_of(plan.use_weight) + first * FLOAT_BYTES
    members = address_of(groups.slots_of_row)
    sum_rows(slots, False, width, slots, groups.slots.strides[0], members, weights, count)
    return 0, free


@part
def _start_row(
    row: np.ndarray, state: np.ndarray, shared: np.ndarray, inherited: np.ndarray, noise: np.ndarray
) -> None:
    for place in range(len(row)):
        row[place] = shared[place] * inherited[place] + noise[place]
    for place in range(len(state)):
        state[place] = 0


@part
def update_rows(
    vector: np.ndarray,
    rows: RowArrays,
    plan: Plan,
    groups: Groups,
    slopes: np.ndarray,
    lessons: np.ndarray,
    events: int,
    share: np.float32,
    is_adam: bool,
    is_finite: bool,
) -> None:
    """Starts the new rows and, if the step is finite, applies the gradients. `slopes` has each event's inputs'."""
    table, notes, (fields, width) = rows.weights, groups.notes, rows.inherited.shape
    slots, slot_bytes, free, used = address_of(groups.slots), groups.slots.strides[0], 0, 1
    sources, gradients = groups.of_event[0], groups.of_event[1]
    _chain_rows(plan, notes, events)
    for event in range(events + 1):
        at = notes[FIRST_DUE, event]
        while at >= 0:
            simd.prefetch_floats(address_of(rows.optimizer[plan.row[at]]), rows.optimizer.shape[1] + 15)
            if plan.row_noise[at]:
                simd.prefetch_floats(address_of(table[plan.row[at]]), width + 15)
            at = notes[NEXT_DUE, at]
        if event < events:
            for arrival in range(notes[ARRIVALS_BEFORE, event], notes[ARRIVALS_BEFORE, event + 1]):
                slot = notes[SLOT, notes[ARRIVING, arrival]] = notes[FREE_SLOTS, free - 1] if free else used
                free, used = max(free - 1, 0), used + (free == 0)
                for place in range(groups.slots.shape[1]):
                    store(slots + slot * slot_bytes + place * FLOAT_BYTES, 0)
            for field in range(fields):
                group = np.uint32(plan.group_of[field, event])
                sources[field], gradients[field] = notes[SOURCE, group], slots + notes[SLOT, group] * slot_bytes
            coming = notes[ARRIVING_SOURCE][notes[ARRIVALS_BEFORE, event + 1] : notes[ARRIVALS_BEFORE, event + 2]]
            own = address_of(slopes[event])
            pairs.add_gradients(vector, sources, coming, width, gradients, own, lessons[event, 0], share)
        at = notes[FIRST_DUE, event]
        while at >= 0:
            slot, free = _gradient_of(plan, groups, at, free)
            row, state, field = table[plan.row[at]], rows.optimizer[plan.row[at]], plan.row_field[at]
            if plan.row_noise[at]:
                _start_row(row, state, table[field], rows.inherited[field], rows.noise[plan.row_noise[at]])
            if is_finite:
                gradient, memory = groups.slots[slot][:width], plan.row_memory[at]
                apply_gradient(vector, fields, row, gradient, state, memory, plan.rates, groups.steps, is_adam)
            at = notes[NEXT_DUE, at]
