"""ONN's copies and inner products in Triton, and their gradients. A row is laid out as cpu_embeddings.py says.

A kernel over groups has a grid of fixed size and reads their count from the device, so that a CUDA graph can hold it.
"""

import triton
import triton.language as tl


@triton.jit
def gather(
    table: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    term_starts: tl.tensor,
    term_row: tl.tensor,
    term_weight: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    group, end = tl.program_id(0), tl.load(count)
    while group < end:
        total = tl.zeros((BLOCK,), tl.float32)
        term, last = tl.load(term_starts + group), tl.load(term_starts + group + 1)
        while term < last:
            row = table + tl.load(term_row + term).to(tl.int64) * WIDTH
            total += tl.load(term_weight + term) * tl.load(row + at, mask=at < WIDTH, other=0.0)
            term += 1
        tl.store(groups + group.to(tl.int64) * WIDTH + at, total, mask=at < WIDTH)
        group += tl.num_programs(0)


@triton.jit
def extract(
    groups: tl.tensor,
    group_of: tl.tensor,
    pairs: tl.tensor,
    inputs: tl.tensor,
    linear: tl.tensor,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program for each event, which takes VECTORS embeddings at a time."""
    PAIRS: tl.constexpr = FIELDS * (FIELDS - 1) // 2
    event = tl.program_id(0).to(tl.int64)
    own_groups, out = group_of + event * FIELDS, inputs + event * (FIELDS * DIM + PAIRS)
    lane = tl.arange(0, LANES)[None, :]

    weights = tl.zeros((VECTORS,), tl.float32)
    for first in range(0, FIELDS, VECTORS):
        field = first + tl.arange(0, VECTORS)
        row = groups + tl.load(own_groups + field, mask=field < FIELDS, other=0).to(tl.int64) * WIDTH
        at, inside = field[:, None] * DIM + lane, (field[:, None] < FIELDS) & (lane < DIM)
        tl.store(out + at, tl.load(row[:, None] + at, mask=inside), mask=inside)
        if WIDTH > FIELDS * DIM:
            weights += tl.load(row + WIDTH - 1, mask=field < FIELDS, other=0.0)
    tl.store(linear + event, tl.sum(weights))

    for first in range(0, PAIRS, VECTORS):
        pair = first + tl.arange(0, VECTORS)
        left = tl.load(pairs + 2 * pair, mask=pair < PAIRS, other=0)
        right = tl.load(pairs + 2 * pair + 1, mask=pair < PAIRS, other=0)
        of_left = groups + tl.load(own_groups + left).to(tl.int64) * WIDTH + right * DIM
        of_right = groups + tl.load(own_groups + right).to(tl.int64) * WIDTH + left * DIM
        products = tl.load(of_left[:, None] + lane, mask=lane < DIM, other=0.0)
        products *= tl.load(of_right[:, None] + lane, mask=lane < DIM, other=0.0)
        tl.store(out + FIELDS * DIM + pair, tl.sum(products, axis=1), mask=pair < PAIRS)


@triton.jit
def group_gradients(
    groups: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    group_of: tl.tensor,
    group_field: tl.tensor,
    event_starts: tl.tensor,
    events: tl.tensor,
    input_of: tl.tensor,
    input_gradient: tl.tensor,
    linear_gradient: tl.tensor,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each lane owns one number of a group's gradient, and adds its events' shares in order."""
    INPUTS: tl.constexpr = FIELDS * DIM + FIELDS * (FIELDS - 1) // 2
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    other, lane, is_embedding = at // DIM, at % DIM, at < FIELDS * DIM
    group, end = tl.program_id(0), tl.load(count)
    while group < end:
        field = tl.load(group_field + group)
        is_product = is_embedding & (other != field)
        place = tl.where(is_product, tl.load(input_of + field * FIELDS + other, mask=is_product, other=0), at)
        total = tl.zeros((BLOCK,), tl.float32)
        member, last = tl.load(event_starts + group), tl.load(event_starts + group + 1)
        while member < last:
            event = tl.load(events + member).to(tl.int64)
            partner = tl.load(group_of + event * FIELDS + other, mask=is_product, other=0).to(tl.int64)
            slope = tl.load(input_gradient + event * INPUTS + place, mask=is_embedding, other=0.0)
            facing = tl.load(groups + partner * WIDTH + field * DIM + lane, mask=is_product, other=1.0)
            total += tl.where(is_embedding, slope * facing, tl.load(linear_gradient + event))
            member += 1
        tl.store(gradients + group.to(tl.int64) * WIDTH + at, total, mask=at < WIDTH)
        group += tl.num_programs(0)
