"""Each row's evidence and quick step in Triton. Sums are taken in a fixed order, with no atomics."""

import triton
import triton.language as tl

from onnstream.model.table import evidence as known
from onnstream.model.table import plan

FIRST_PRIOR, MATURITY = tl.constexpr(plan.FIRST_PRIOR), tl.constexpr(plan.MATURITY)
QUICK_UNTIL, CROWDING, EVENTS = tl.constexpr(plan.QUICK_UNTIL), tl.constexpr(plan.CROWDING), tl.constexpr(plan.EVENTS)
INFORMATION, STRETCH = tl.constexpr(known.INFORMATION), tl.constexpr(known.STRETCH)
PULL, NEWNESS = tl.constexpr(known.PULL), tl.constexpr(known.NEWNESS)
TOTAL, SETTLED = tl.constexpr(known.TOTAL), tl.constexpr(known.SETTLED)
SHIFT, SHIFT_PRECISION = tl.constexpr(known.SHIFT), tl.constexpr(known.SHIFT_PRECISION)
SQUARES, SQUARED_IDS = tl.constexpr(known.SQUARES), tl.constexpr(known.SQUARED_IDS)
ID_WIDTH, FIELD_WIDTH = tl.constexpr(known.WIDTH), tl.constexpr(known.FIELD_WIDTH)
COLUMNS = tl.constexpr(triton.next_power_of_2(known.FIELD_WIDTH))
HALF_SHOWN, MOST_SQUARE = tl.constexpr(known.HALF_SHOWN), tl.constexpr(known.MOST_SQUARE)
MEMORY, WELL_KNOWN = tl.constexpr(known.MEMORY), tl.constexpr(known.WELL_KNOWN)
LEAST_STRETCH, USUAL_PRIOR = tl.constexpr(known.LEAST_STRETCH), tl.constexpr(known.USUAL_PRIOR)
NETWORK_GAIN, FEW_EVENTS = tl.constexpr(known.NETWORK_GAIN), tl.constexpr(known.FEW_EVENTS)


@triton.jit
def _lessons_of(
    lessons: tl.tensor,
    use_starts: tl.tensor,
    use_group: tl.tensor,
    use_weight: tl.tensor,
    event_starts: tl.tensor,
    events: tl.tensor,
    USES: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple:
    """A row's residual and its information. A group has at most GROUP events."""
    residuals, informations = tl.zeros((USES, GROUP), tl.float32), tl.zeros((USES, GROUP), tl.float32)
    first, last = tl.load(use_starts), tl.load(use_starts + 1)
    while first < last:
        use = first + tl.arange(0, USES)
        group = tl.load(use_group + use, mask=use < last, other=0)
        weight = tl.load(use_weight + use, mask=use < last, other=0.0)[:, None]
        place = tl.load(event_starts + group, mask=use < last, other=0)[:, None] + tl.arange(0, GROUP)[None, :]
        inside = place < tl.load(event_starts + group + 1, mask=use < last, other=0)[:, None]
        event = tl.load(events + place, mask=inside, other=0)
        residuals -= weight * tl.load(lessons + 2 * event, mask=inside, other=0.0)
        informations += weight * weight * tl.load(lessons + 2 * event + 1, mask=inside, other=0.0)
        first += USES
    return tl.sum(residuals), tl.sum(informations)


@triton.jit
def weigh_evidence(
    table: tl.tensor,
    evidence: tl.tensor,
    of_fields: tl.tensor,
    lessons: tl.tensor,
    by_row: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    row_field: tl.tensor,
    row_noise: tl.tensor,
    row_gap: tl.tensor,
    row_sightings: tl.tensor,
    use_starts: tl.tensor,
    use_group: tl.tensor,
    use_weight: tl.tensor,
    event_starts: tl.tensor,
    events: tl.tensor,
    rates: tl.tensor,
    is_finite: tl.tensor,
    WIDTH: tl.constexpr,
    USES: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Writes to `by_row` what each of the plan's rows adds to its field's sums."""
    first_prior, maturity, applies = tl.load(rates + FIRST_PRIOR), tl.load(rates + MATURITY), tl.load(is_finite)
    crowding = tl.load(rates + CROWDING) / (tl.load(rates + EVENTS) + FEW_EVENTS)
    index, end = tl.program_id(0), tl.load(count)
    while index < end:
        residual, information = _lessons_of(
            lessons, use_starts + index, use_group, use_weight, event_starts, events, USES, GROUP
        )
        row, field = tl.load(rows + index).to(tl.int64), tl.load(row_field + index)
        is_old, is_own = tl.load(row_noise + index) == 0, row != field
        own, of_field = evidence + row * ID_WIDTH, of_fields + field * FIELD_WIDTH
        before, stretch = (
            tl.where(is_old, tl.load(own + INFORMATION), 0.0),
            tl.where(is_old, tl.load(own + STRETCH), 0.0),
        )
        pull, was_new = tl.where(is_old, tl.load(own + PULL), 0.0), tl.where(is_old, tl.load(own + NEWNESS), maturity)
        gap, linear = tl.load(row_gap + index), table + row * WIDTH + WIDTH - 1

        share, kept = gap / (gap + stretch + LEAST_STRETCH), MEMORY / (MEMORY + information)
        doubted = share * share
        total = kept * before * (1 - doubted) / (1 + doubted * USUAL_PRIOR * before) + information
        newness = was_new + doubted * (maturity - was_new)
        signed = first_prior * tl.load(of_field + SETTLED) + tl.load(of_field + SHIFT)
        prior, alone = tl.maximum(signed, 0.0), tl.maximum(1 - crowding * tl.load(row_sightings + index), 0.0)
        left, age = 1 / (1 + prior * total), total / tl.load(rates + QUICK_UNTIL)
        gain = left * newness * alone / (1 + age * age)
        taken_up = (prior * gain + NETWORK_GAIN / (1 + tl.sqrt(total))) * information
        weight = tl.load(linear) + tl.where(first_prior > 0, prior * gain * residual, 0.0)
        unshown, effect = HALF_SHOWN / (HALF_SHOWN + total), weight - tl.load(table + field * WIDTH + WIDTH - 1)
        say = newness * unshown * information / (HALF_SHOWN + total)

        sums, counts = by_row + index * FIELD_WIDTH, applies & is_own
        pulled = pull * (residual - (signed - prior) * pull * information)
        tl.store(sums + TOTAL, tl.where(applies, information, 0.0))
        tl.store(sums + SETTLED, tl.where(counts, information * total / (total + WELL_KNOWN), 0.0))
        tl.store(sums + SHIFT, tl.where(counts, pulled, 0.0))
        tl.store(sums + SHIFT_PRECISION, tl.where(counts, pull * pull * information, 0.0))
        tl.store(sums + SQUARES, tl.where(counts, say * tl.minimum(effect * effect, MOST_SQUARE), 0.0))
        tl.store(sums + SQUARED_IDS, tl.where(counts, say * (1 - unshown), 0.0))
        tl.debug_barrier()  # every thread reads the row's numbers, and all must do so before they are written
        tl.store(linear, weight, mask=counts)
        tl.store(own + INFORMATION, tl.where(applies, total, before), mask=is_own)
        tl.store(own + STRETCH, tl.where(applies, kept * (1 - doubted) * stretch + gap, stretch), mask=is_own)
        tl.store(own + PULL, tl.where(applies, pull / (1 + taken_up) + left * gain * residual, pull), mask=is_own)
        tl.store(own + NEWNESS, tl.where(applies, newness, was_new), mask=is_own)
        index += tl.num_programs(0)


@triton.jit
def sum_by_field(
    by_row: tl.tensor, row_field: tl.tensor, count: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program for each field."""
    field, column = tl.program_id(0), tl.arange(0, COLUMNS)
    totals, first, end = tl.zeros((BLOCK, COLUMNS), tl.float32), 0, tl.load(count)
    while first < end:
        at = first + tl.arange(0, BLOCK)
        is_own = tl.load(row_field + at, mask=at < end, other=-1) == field
        inside = is_own[:, None] & (column < FIELD_WIDTH)[None, :]
        totals += tl.load(by_row + at[:, None] * FIELD_WIDTH + column[None, :], mask=inside, other=0.0)
        first += BLOCK
    tl.store(sums + field * FIELD_WIDTH + column, tl.sum(totals, axis=0), mask=column < FIELD_WIDTH)
