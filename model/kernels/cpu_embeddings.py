"""ONN's copies and inner products on a CPU, and their gradients, straight from the rows.

A row holds one embedding for each field: its copy at its own field's place, and at each other field's place the
embedding for the product with that field. A linear weight may follow.
"""

import numpy as np
from numba import prange

from model.kernels import simd
from model.kernels.compiling import part, threaded_kernel
from model.kernels.simd import FLOAT_BYTES
from model.plan import GROUPS, Plan

STRIPES = 64  # threads take every 64th piece of work, since neighbouring pieces are alike in cost
PIECE = 16


@part
def weighted_sum(total: np.ndarray, rows: np.ndarray, members: np.ndarray, weights: np.ndarray) -> None:
    row, weight = rows[members[0]], weights[0]
    for at in range(len(total)):
        total[at] = weight * row[at]
    for member in range(1, len(members)):
        row, weight = rows[members[member]], weights[member]
        for at in range(len(total)):
            total[at] += weight * row[at]


@threaded_kernel
def gather(table: np.ndarray, plan: Plan, groups: np.ndarray) -> None:
    starts, rows, weights = plan.term_starts, plan.term_row, plan.term_weight
    for group in prange(plan.counts[GROUPS]):
        low, high = starts[group], starts[group + 1]
        weighted_sum(groups[group], table, rows[low:high], weights[low:high])


@part
def extract_event(vector: np.ndarray, rows: np.ndarray, copied: np.ndarray, pairs: np.ndarray, out: np.ndarray) -> None:
    """Writes the copies of some fields, then the products of some pairs. `rows` has each field's row's address."""
    step = simd.size_of(vector) * FLOAT_BYTES
    for at, field in enumerate(copied):
        simd.copy(vector, np.int64(out.ctypes.data) + at * step, rows[field] + field * step)
    products = out[len(copied) * simd.size_of(vector) :]
    for at in range(len(pairs)):
        left, right = pairs[at, 0], pairs[at, 1]
        products[at] = simd.dot(vector, rows[left] + right * step, rows[right] + left * step)


@threaded_kernel
def extract(
    vector: np.ndarray,
    groups: np.ndarray,
    group_of: np.ndarray,
    pairs: np.ndarray,
    inputs: np.ndarray,
    linear: np.ndarray,
) -> None:
    fields, width = group_of.shape[1], groups.shape[1]
    copied = np.arange(fields, dtype=np.uint32)
    has_linear = width > fields * simd.size_of(vector)
    rows = np.empty(group_of.shape, np.int64)
    for event in prange(len(group_of)):
        total = np.float32(0)
        for field in range(fields):
            rows[event, field] = np.int64(groups.ctypes.data) + group_of[event, field] * width * FLOAT_BYTES
            if has_linear:
                total += groups[group_of[event, field], width - 1]
        extract_event(vector, rows[event], copied, pairs, inputs[event])
        linear[event] = total


@part
def _group_gradient(
    vector: np.ndarray,
    groups: np.ndarray,
    plan: Plan,
    input_of: np.ndarray,
    input_gradient: np.ndarray,
    linear_gradient: np.ndarray,
    group: int,
    gradient: np.ndarray,
) -> None:
    field, fields, step = plan.group_field[group], len(input_of), simd.size_of(vector) * FLOAT_BYTES
    target, row_bytes = np.int64(gradient.ctypes.data), len(gradient) * FLOAT_BYTES
    facing = np.int64(groups.ctypes.data) + field * step  # in any group's row, the embedding that meets this field
    places = input_of[field]
    for at in range(len(gradient)):
        gradient[at] = 0
    linear = np.float32(0)
    for event in plan.events[plan.event_starts[group] : plan.event_starts[group + 1]]:
        slopes, partners = input_gradient[event], plan.group_of[event]
        for other in range(fields):
            if other != field:
                simd.add_scaled(
                    vector, target + other * step, slopes[places[other]], facing + partners[other] * row_bytes
                )
        simd.add_scaled(vector, target + field * step, 1.0, np.int64(slopes.ctypes.data) + field * step)
        linear += linear_gradient[event]
    if row_bytes > fields * step:
        gradient[-1] = linear


@threaded_kernel
def group_gradients(
    vector: np.ndarray,
    groups: np.ndarray,
    plan: Plan,
    input_of: np.ndarray,
    input_gradient: np.ndarray,
    linear_gradient: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """`input_of[i, j]` is the place of the product of fields i and j among the inputs."""
    count = plan.counts[GROUPS]
    for stripe in prange(STRIPES):
        for piece in range(np.int64(stripe) * PIECE, count, STRIPES * PIECE):
            for group in range(piece, min(piece + PIECE, count)):
                _group_gradient(
                    vector, groups, plan, input_of, input_gradient, linear_gradient, group, gradients[group]
                )
