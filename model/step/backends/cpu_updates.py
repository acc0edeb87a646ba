"""The optimizers on a CPU. Each distinct row sums its own gradient and is updated in place, so no two threads meet."""

import numpy as np
from numba import prange

from onnstream.model.kernels import fours, simd
from onnstream.model.kernels.compiling import inlined_part, part, summing_part, threaded_kernel
from onnstream.model.kernels.simd import FLOAT_BYTES, address_of
from onnstream.model.step.backends.cpu_embeddings import prefetch, weighted_sum
from onnstream.model.table import plan as places
from onnstream.model.table.plan import Plan

STRIPES = 64  # pieces of work for the threads
ONE, MOST_ADAPTATION, TRACE_FADING = map(np.float32, (1, places.MOST_ADAPTATION, places.TRACE_FADING))
NEGLIGIBLE = np.float32(1e-30)  # moments that decayed further would turn subnormal, which many processors find slow


@summing_part
def adam(weights: np.ndarray, gradient: np.ndarray, means: np.ndarray, squares: np.ndarray, rates: np.ndarray) -> None:
    rate, beta1, beta2, epsilon = (
        rates[places.DENSE_RATE],
        rates[places.BETA1],
        rates[places.BETA2],
        rates[places.EPSILON],
    )
    for at in range(len(weights)):
        mean = beta1 * means[at] + (ONE - beta1) * gradient[at] + NEGLIGIBLE
        square = beta2 * squares[at] + (ONE - beta2) * gradient[at] * gradient[at] + NEGLIGIBLE
        means[at], squares[at] = mean, square
        weights[at] -= rate * mean / (np.sqrt(square) + epsilon)


@threaded_kernel
def update_dense(weights: np.ndarray, gradient: np.ndarray, moments: np.ndarray, rates: np.ndarray) -> None:
    size = -(-len(weights) // (STRIPES * 16)) * 16
    for piece in prange(STRIPES):
        low, high = np.int64(piece) * size, (np.int64(piece) + 1) * size
        adam(weights[low:high], gradient[low:high], moments[0, low:high], moments[1, low:high], rates)


@inlined_part
def _adagrad(
    vector: np.ndarray,
    vectors: int,
    row: np.ndarray,
    gradient: np.ndarray,
    sums: np.ndarray,
    memory: float,
    rates: np.ndarray,
    steps: np.ndarray,
) -> None:
    size, has_linear = simd.size_of(vector), len(row) > vectors * simd.size_of(vector)
    adapts = len(sums) > vectors + 1
    if adapts:
        lag = rates[places.ADAPTATION] * gradient[-1] * sums[-1]
        memory *= np.exp(-min(max(lag, -MOST_ADAPTATION), MOST_ADAPTATION))
    target, source, step, scales = address_of(row), address_of(gradient), size * FLOAT_BYTES, address_of(steps)
    in_eights = vectors & -fours.AT_ONCE if size == fours.SIZE else 0
    for at in range(0, in_eights, fours.AT_ONCE):
        fours.squares(scales + at * FLOAT_BYTES, source + at * step)
    for at in range(in_eights, vectors):
        simd.store(scales + at * FLOAT_BYTES, simd.dot(vector, source + at * step, source + at * step))
    if not simd.total(scales, vectors) + gradient[-1] * gradient[-1] * has_linear < places.MAX_SQUARED_GRADIENT:
        return
    rate, damping, share = rates[places.EMBEDDING_RATE], rates[places.EMBEDDING_DAMPING], np.float32(1 / size)
    for at in range(vectors):
        sums[at] = memory * sums[at] + share * steps[at]
        steps[at] = -rate / (np.sqrt(sums[at]) + damping)
    for at in range(0, in_eights, fours.AT_ONCE):
        fours.add_scaled(target + at * step, scales + at * FLOAT_BYTES, source + at * step)
    for at in range(in_eights, vectors):
        simd.add_scaled(vector, target + at * step, simd.load(scales + at * FLOAT_BYTES), source + at * step)
    if has_linear:
        sums[vectors] = memory * sums[vectors] + gradient[-1] * gradient[-1]
        move = rates[places.LINEAR_RATE] * gradient[-1] / (np.sqrt(sums[vectors]) + rates[places.LINEAR_DAMPING])
        row[-1] -= move
        if adapts:
            sums[-1] = sums[-1] / (ONE + TRACE_FADING * move * gradient[-1]) + move


@summing_part
def sum_of_squares(numbers: np.ndarray) -> np.float32:
    total = np.float32(0)
    for at in range(len(numbers)):
        total += numbers[at] * numbers[at]
    return total


@inlined_part
def apply_gradient(
    vector: np.ndarray,
    vectors: int,
    row: np.ndarray,
    gradient: np.ndarray,
    state: np.ndarray,
    memory: float,
    rates: np.ndarray,
    steps: np.ndarray,
    is_adam: bool,
) -> None:
    """Unless it is too large, or not finite."""
    if not is_adam:
        _adagrad(vector, vectors, row, gradient, state, memory, rates, steps)
    elif sum_of_squares(gradient) < places.MAX_SQUARED_GRADIENT:
        adam(row, gradient, state[: len(row)], state[len(row) :], rates)


@part
def _row_gradient(vector: np.ndarray, planes: np.ndarray, plan: Plan, at: int, gradient: np.ndarray) -> None:
    size, width, low, high = simd.size_of(vector), len(gradient), plan.use_starts[at], plan.use_starts[at + 1]
    target = address_of(gradient), size * FLOAT_BYTES
    groups = address_of(planes), planes.strides[0], planes.strides[1]
    linear = weighted_sum(vector, width, target, groups, plan.use_group[low:high], plan.use_weight[low:high])
    if len(planes) > width // size:
        gradient[-1] = linear


@threaded_kernel
def sum_by_row(vector: np.ndarray, gradients: np.ndarray, plan: Plan, sums: np.ndarray) -> None:
    for at in prange(plan.counts[places.ROWS]):
        _row_gradient(vector, gradients, plan, np.int64(at), sums[plan.row[at]])


@part
def _update_stripe(
    vector: np.ndarray,
    vectors: int,
    table: np.ndarray,
    optimizer: np.ndarray,
    shared: np.ndarray,
    noise: np.ndarray,
    plan: Plan,
    gradients: np.ndarray,
    is_adam: bool,
    is_finite: bool,
    stripe: int,
    gradient: np.ndarray,
    steps: np.ndarray,
) -> None:
    width, count = table.shape[1], plan.counts[places.ROWS]
    for at in range(stripe * count // STRIPES, (stripe + 1) * count // STRIPES):
        row, state, ahead = table[plan.row[at]], optimizer[plan.row[at]], plan.row[min(at + 1, count - 1)]
        prefetch(table[ahead])
        prefetch(optimizer[ahead])
        if plan.row_noise[at]:
            for place in range(width):
                row[place] = shared[plan.row_field[at], place] + noise[plan.row_noise[at], place]
            for place in range(len(state)):
                state[place] = 0
        _row_gradient(vector, gradients, plan, at, gradient)
        if is_finite:
            apply_gradient(vector, vectors, row, gradient, state, plan.row_memory[at], plan.rates, steps, is_adam)


@threaded_kernel
def update_rows(
    vector: np.ndarray,
    vectors: int,
    table: np.ndarray,
    optimizer: np.ndarray,
    shared: np.ndarray,
    noise: np.ndarray,
    plan: Plan,
    gradients: np.ndarray,
    is_adam: bool,
    is_finite: bool,
) -> None:
    for stripe in prange(STRIPES):
        gradient, steps = np.empty(table.shape[1], np.float32), np.empty(vectors, np.float32)
        _update_stripe(
            vector,
            vectors,
            table,
            optimizer,
            shared,
            noise,
            plan,
            gradients,
            is_adam,
            is_finite,
            np.int64(stripe),
            gradient,
            steps,
        )
