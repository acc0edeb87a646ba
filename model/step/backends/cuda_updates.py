"""The optimizers in Triton. One program sums a distinct row's gradient and updates it in place, with no atomics."""

import triton
import triton.language as tl

from onnstream.model.table import plan

EMBEDDING_RATE, EMBEDDING_DAMPING = tl.constexpr(plan.EMBEDDING_RATE), tl.constexpr(plan.EMBEDDING_DAMPING)
LINEAR_RATE, LINEAR_DAMPING = tl.constexpr(plan.LINEAR_RATE), tl.constexpr(plan.LINEAR_DAMPING)
DENSE_RATE, EPSILON = tl.constexpr(plan.DENSE_RATE), tl.constexpr(plan.EPSILON)
BETA1, BETA2 = tl.constexpr(plan.BETA1), tl.constexpr(plan.BETA2)
ADAPTATION, MOST_ADAPTATION = tl.constexpr(plan.ADAPTATION), tl.constexpr(plan.MOST_ADAPTATION)
TRACE_FADING = tl.constexpr(plan.TRACE_FADING)
MAX_SQUARED_GRADIENT = tl.constexpr(plan.MAX_SQUARED_GRADIENT)


@triton.jit
def _adam(gradient: tl.tensor, mean: tl.tensor, square: tl.tensor, rates: tl.tensor) -> tuple:
    """The step, and the new moments."""
    beta1, beta2 = tl.load(rates + BETA1), tl.load(rates + BETA2)
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    return tl.load(rates + DENSE_RATE) * mean / (tl.sqrt(square) + tl.load(rates + EPSILON)), mean, square


@triton.jit
def update_dense(
    weights: tl.tensor,
    gradient: tl.tensor,
    moments: tl.tensor,
    rates: tl.tensor,
    is_finite: tl.tensor,
    size: int,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < tl.where(tl.load(is_finite), size, 0)
    mean, square = tl.load(moments + at, mask=live, other=0.0), tl.load(moments + size + at, mask=live, other=0.0)
    step, mean, square = _adam(tl.load(gradient + at, mask=live, other=0.0), mean, square, rates)
    tl.store(weights + at, tl.load(weights + at, mask=live, other=0.0) - step, mask=live)
    tl.store(moments + at, mean, mask=live)
    tl.store(moments + size + at, square, mask=live)


@triton.jit
def _share(
    gradients: tl.tensor,
    use_group: tl.tensor,
    use_weight: tl.tensor,
    use: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    group = gradients + tl.load(use_group + use).to(tl.int64) * WIDTH
    return tl.load(use_weight + use) * tl.load(group + at, mask=inside, other=0.0)


@triton.jit
def _row_gradient(
    gradients: tl.tensor,
    use_group: tl.tensor,
    use_weight: tl.tensor,
    use_starts: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    gradient = tl.zeros(at.shape, tl.float32)
    use, last = tl.load(use_starts), tl.load(use_starts + 1)
    while use + 8 <= last:  # a frequent ID has hundreds of groups, so keep several loads in flight
        for ahead in tl.static_range(8):
            gradient += _share(gradients, use_group, use_weight, use + ahead, at, inside, WIDTH)
        use += 8
    while use < last:
        gradient += _share(gradients, use_group, use_weight, use, at, inside, WIDTH)
        use += 1
    return gradient


@triton.jit
def update_rows(
    table: tl.tensor,
    optimizer: tl.tensor,
    shared: tl.tensor,
    noise: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    row_field: tl.tensor,
    row_noise: tl.tensor,
    row_memory: tl.tensor,
    use_starts: tl.tensor,
    use_group: tl.tensor,
    use_weight: tl.tensor,
    rates: tl.tensor,
    is_finite: tl.tensor,
    DIM: tl.constexpr,
    EMBEDDINGS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATE: tl.constexpr,
    IS_ADAM: tl.constexpr,
    ADAPTS: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A linear weight after the row's EMBEDDINGS is treated as one more vector, of size one."""
    lane = tl.arange(0, LANES)[None, :]
    index, end = tl.program_id(0), tl.load(count)
    while index < end:
        later_squares = 0.0  # a row is updated whole or not at all, also where it takes several pieces
        if WIDTH > VECTORS * DIM:
            for first in range(VECTORS * DIM, WIDTH, VECTORS * DIM):
                later = first + tl.arange(0, VECTORS)[:, None] * DIM + lane
                piece = _row_gradient(
                    gradients, use_group, use_weight, use_starts + index, later, (lane < DIM) & (later < WIDTH), WIDTH
                )
                later_squares += tl.sum(piece * piece)
        row, pick = tl.load(rows + index).to(tl.int64), tl.load(row_noise + index)
        state, memory, trace = optimizer + row * STATE, tl.load(row_memory + index), 0.0
        if ADAPTS:
            last = tl.full((1,), WIDTH - 1, tl.int32)
            slope = tl.sum(_row_gradient(gradients, use_group, use_weight, use_starts + index, last, last >= 0, WIDTH))
            trace = tl.load(state + STATE - 1, mask=pick == 0, other=0.0)
            lag = tl.load(rates + ADAPTATION) * slope * trace
            memory *= tl.exp(-tl.minimum(tl.maximum(lag, -MOST_ADAPTATION), MOST_ADAPTATION))
        applies = tl.load(is_finite)
        for first in range(0, (WIDTH + DIM - 1) // DIM, VECTORS):
            vector = first + tl.arange(0, VECTORS)
            at = vector[:, None] * DIM + lane
            inside, is_embedding = (lane < DIM) & (at < WIDTH), vector < EMBEDDINGS
            gradient = _row_gradient(gradients, use_group, use_weight, use_starts + index, at, inside, WIDTH)
            squares = tl.sum(gradient * gradient, axis=1)
            applies &= (first > 0) | (tl.sum(squares) + later_squares < MAX_SQUARED_GRADIENT)

            is_old = tl.zeros((VECTORS,), tl.int32) == pick
            old, new = inside & is_old[:, None], inside & ~is_old[:, None]
            start = tl.load(shared + tl.load(row_field + index) * WIDTH + at, mask=new, other=0.0)
            start += tl.load(noise + pick * WIDTH + at, mask=new, other=0.0)
            start += tl.load(table + row * WIDTH + at, mask=old, other=0.0)
            if IS_ADAM:
                old_mean = tl.load(state + at, mask=old, other=0.0)
                old_square = tl.load(state + WIDTH + at, mask=old, other=0.0)
                step, mean, square = _adam(gradient, old_mean, old_square, rates)
                tl.store(state + at, tl.where(applies, mean, old_mean), mask=inside)
                tl.store(state + WIDTH + at, tl.where(applies, square, old_square), mask=inside)
            else:
                has_sum = vector * DIM < WIDTH
                old_sums = tl.load(state + vector, mask=has_sum & is_old, other=0.0)
                sums = memory * old_sums + tl.where(is_embedding, squares / DIM, squares)
                rate = tl.where(is_embedding, tl.load(rates + EMBEDDING_RATE), tl.load(rates + LINEAR_RATE))
                damping = tl.where(is_embedding, tl.load(rates + EMBEDDING_DAMPING), tl.load(rates + LINEAR_DAMPING))
                step = (rate / (tl.sqrt(sums) + damping))[:, None] * gradient
                tl.debug_barrier()  # several threads may read one sum, and all must do so before it is written
                tl.store(state + vector, tl.where(applies, sums, old_sums), mask=has_sum)
                if ADAPTS:
                    move, gain = tl.sum(step, axis=1), tl.sum(step * gradient, axis=1)
                    traced = tl.where(applies, trace / (1 + TRACE_FADING * gain) + move, trace)
                    tl.store(state + vector + 1, traced, mask=vector == EMBEDDINGS)
            tl.store(table + row * WIDTH + at, tl.where(applies, start - step, start), mask=inside)
        index += tl.num_programs(0)
