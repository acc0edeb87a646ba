"""ONN's copies and inner products on a CPU, and their gradients.

A row holds one embedding for each field: its copy at its own field's place, and at each other field's place the
embedding for the product with that field. A linear weight may follow.

The groups lie in planes, [places in a row, groups, size], with any linear weight first in the last plane. The inputs
lie as [inputs, events]. The work is done one pair of fields at a time, which then reads two short runs of memory.
"""

import numpy as np
from numba import prange

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import part, threaded_kernel
from onnstream.model.kernels.simd import FLOAT_BYTES, LINE_BYTES, address_of
from onnstream.model.table.plan import Plan


@part
def prefetch(array: np.ndarray) -> None:
    simd.prefetch_floats(address_of(array), array.size)


@part
def weighted_sum(
    vector: np.ndarray,
    width: int,
    target: tuple[int, int],
    sources: tuple[int, int, int],
    members: np.ndarray,
    weights: np.ndarray,
) -> np.float32:
    """Sums some rows' embeddings into `target`, and returns the sum of their linear weights.

    Either side may lie in planes. Each is an address and the bytes from one embedding to the next; `sources` also has
    the bytes from one row to the next.
    """
    (to, to_step), (first_source, step, row_step) = target, sources
    vectors, linear = width // simd.size_of(vector), np.float32(0)
    for at in range(len(members)):
        source, weight = first_source + members[at] * row_step, weights[at]
        in_planes, plane_step = (to, to_step) if to_step > step else (source, step)
        for place in range(vectors):
            simd.prefetch(in_planes + place * plane_step + 2 * LINE_BYTES)
            if at == 0:
                simd.set_scaled(vector, to + place * to_step, weight, source + place * step)
            else:
                simd.add_scaled(vector, to + place * to_step, weight, source + place * step)
        if width > vectors * simd.size_of(vector):
            linear += weight * simd.load(source + vectors * step)
    return linear


@part
def _gather_group(vector: np.ndarray, table: np.ndarray, plan: Plan, planes: np.ndarray, group: int) -> None:
    size, width, low, high = simd.size_of(vector), table.shape[1], plan.term_starts[group], plan.term_starts[group + 1]
    target = address_of(planes[0, group]), planes.strides[0]
    rows = address_of(table), size * FLOAT_BYTES, table.strides[0]
    linear = weighted_sum(vector, width, target, rows, plan.term_row[low:high], plan.term_weight[low:high])
    if len(planes) > width // size:
        planes[-1, group, 0] = linear


@threaded_kernel
def gather(vector: np.ndarray, table: np.ndarray, plan: Plan, planes: np.ndarray) -> None:
    last = planes.shape[1] - 1
    for group in prange(last + 1):
        prefetch(table[plan.term_row[plan.term_starts[min(np.int64(group) + 2, last)]]])
        _gather_group(vector, table, plan, planes, np.int64(group))


@part
def _products(
    vector: np.ndarray, planes: np.ndarray, group_of: np.ndarray, left: int, right: int, products: np.ndarray
) -> None:
    step = simd.size_of(vector) * FLOAT_BYTES
    for_right, for_left = address_of(planes[right]), address_of(planes[left])
    lefts, rights = group_of[left], group_of[right]
    for event in range(len(products)):
        products[event] = simd.dot(vector, for_right + lefts[event] * step, for_left + rights[event] * step)


@part
def _copies(vector: np.ndarray, plane: np.ndarray, groups: np.ndarray, copies: np.ndarray) -> None:
    for lane in range(simd.size_of(vector)):
        for event in range(len(groups)):
            copies[lane, event] = plane[groups[event], lane]


@threaded_kernel
def extract(
    vector: np.ndarray,
    planes: np.ndarray,
    group_of: np.ndarray,
    pairs: np.ndarray,
    inputs: np.ndarray,
    linear: np.ndarray,
) -> None:
    fields, size = len(group_of), simd.size_of(vector)
    for pair in prange(len(pairs)):
        _products(vector, planes, group_of, pairs[pair, 0], pairs[pair, 1], inputs[fields * size + np.int64(pair)])
    for field in prange(fields):
        _copies(vector, planes[field], group_of[field], inputs[np.int64(field) * size :])
    for field in range(fields if len(planes) > fields else 0):
        for event in range(len(linear)):
            linear[event] += planes[-1, group_of[field, event], 0]


@part
def _start_sums(plane: np.ndarray, sums: np.ndarray, group_of: np.ndarray, field: int) -> None:
    """Clears a field's run of groups, which starts with its first event's, and fetches their embeddings."""
    low = group_of[field, 0]
    high = group_of[field + 1, 0] if field + 1 < len(group_of) else len(plane)
    prefetch(plane[low:high])
    numbers = sums[low:high].flat
    for at in range(len(numbers)):
        numbers[at] = 0


@part
def _product_gradients(
    vector: np.ndarray,
    planes: np.ndarray,
    group_of: np.ndarray,
    left: int,
    right: int,
    slopes: np.ndarray,
    gradients: np.ndarray,
) -> None:
    _start_sums(planes[right], gradients[right], group_of, left)
    _start_sums(planes[left], gradients[left], group_of, right)
    step = simd.size_of(vector) * FLOAT_BYTES
    for_right, for_left = address_of(planes[right]), address_of(planes[left])
    to_gradient = address_of(gradients) - address_of(planes)
    lefts, rights = group_of[left], group_of[right]
    for event in range(len(slopes)):
        of_left, of_right, slope = for_right + lefts[event] * step, for_left + rights[event] * step, slopes[event]
        simd.add_scaled(vector, of_left + to_gradient, slope, of_right)
        simd.add_scaled(vector, of_right + to_gradient, slope, of_left)


@part
def _copy_gradients(plane: np.ndarray, group_of: np.ndarray, field: int, slopes: np.ndarray) -> None:
    _start_sums(plane, plane, group_of, field)
    for event, group in enumerate(group_of[field]):
        for lane in range(len(slopes)):
            plane[group, lane] += slopes[lane, event]


@threaded_kernel
def group_gradients(
    vector: np.ndarray,
    planes: np.ndarray,
    group_of: np.ndarray,
    pairs: np.ndarray,
    input_slopes: np.ndarray,
    linear_slopes: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """No two pairs share an embedding, and each adds up its events in order. `linear_slopes` is [1, events]."""
    fields, size = len(group_of), simd.size_of(vector)
    for pair in prange(len(pairs)):
        slopes = input_slopes[fields * size + np.int64(pair)]
        _product_gradients(vector, planes, group_of, pairs[pair, 0], pairs[pair, 1], slopes, gradients)
    for turn in prange(fields):
        field = np.int64(turn)
        _copy_gradients(gradients[field], group_of, field, input_slopes[field * size : (field + 1) * size])
        if len(planes) > fields:
            _copy_gradients(gradients[-1], group_of, field, linear_slopes)
