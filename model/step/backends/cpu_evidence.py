"""Each row's evidence and quick step on a CPU. It is a few numbers for each row, so one thread does it."""

import numpy as np

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import inlined_part, kernel
from onnstream.model.table import evidence as known
from onnstream.model.table import plan as places
from onnstream.model.table.doubt import doubted_after, information_left
from onnstream.model.table.plan import Plan

_AHEAD = 8  # rows


@inlined_part
def _lessons_of(plan: Plan, lessons: np.ndarray, at: int) -> tuple[np.float32, np.float32]:
    """A row's residual and its information."""
    residual = information = np.float32(0)
    for use in range(np.uint32(plan.use_starts[at]), np.uint32(plan.use_starts[at + 1])):
        group, weight = np.uint32(plan.use_group[use]), plan.use_weight[use]
        for place in range(np.uint32(plan.event_starts[group]), np.uint32(plan.event_starts[group + np.uint32(1)])):
            event = np.uint32(plan.events[place])
            residual -= weight * lessons[event, 0]
            information += weight * weight * lessons[event, 1]
    return residual, information


@kernel
def weigh_evidence(
    weights: np.ndarray,
    evidence: np.ndarray,
    of_fields: np.ndarray,
    plan: Plan,
    lessons: np.ndarray,
    is_finite: bool,
    sums: np.ndarray,
) -> None:
    rates, count = plan.rates, plan.counts[places.ROWS]
    first_prior, maturity, fading = rates[places.FIRST_PRIOR], rates[places.MATURITY], 1 / rates[places.QUICK_UNTIL]
    crowding = rates[places.CROWDING] / (rates[places.EVENTS] + known.FEW_EVENTS)
    for place in range(len(sums)):
        for column in range(known.FIELD_WIDTH):
            sums[place, column] = 0
    for at in range(count):
        simd.prefetch(simd.address_of(evidence) + plan.row[min(at + _AHEAD, count - 1)] * evidence.strides[0])
        row, field = np.uint32(plan.row[at]), np.uint32(plan.row_field[at])
        if plan.row_noise[at]:
            evidence[row, known.INFORMATION] = evidence[row, known.STRETCH] = evidence[row, known.PULL] = 0
            evidence[row, known.NEWNESS] = maturity
        if not is_finite:
            continue
        residual, information = _lessons_of(plan, lessons, at)
        sums[field, known.TOTAL] += information
        if row == field:
            continue
        gap, stretch = plan.row_gap[at], evidence[row, known.STRETCH]
        doubted, kept = doubted_after(gap, stretch), known.MEMORY / (known.MEMORY + information)
        total = kept * information_left(evidence[row, known.INFORMATION], doubted) + information
        newness = evidence[row, known.NEWNESS] + doubted * (maturity - evidence[row, known.NEWNESS])
        signed = first_prior * of_fields[field, known.SETTLED] + of_fields[field, known.SHIFT]
        prior, pull = max(signed, 0.0), evidence[row, known.PULL]
        alone = max(1 - crowding * plan.row_sightings[at], 0.0)
        left = 1 / (1 + prior * total)
        gain = left * newness * alone / (1 + (total * fading) ** 2)

        sums[field, known.SETTLED] += information * total / (total + known.WELL_KNOWN)
        sums[field, known.SHIFT] += pull * (residual - (signed - prior) * pull * information)
        sums[field, known.SHIFT_PRECISION] += pull * pull * information
        if first_prior:
            weights[row, -1] += prior * gain * residual
        unshown, effect = known.HALF_SHOWN / (known.HALF_SHOWN + total), weights[row, -1] - weights[field, -1]
        say = newness * unshown * information / (known.HALF_SHOWN + total)
        sums[field, known.SQUARES] += say * min(effect * effect, known.MOST_SQUARE)
        sums[field, known.SQUARED_IDS] += say * (1 - unshown)
        taken_up = (prior * gain + known.NETWORK_GAIN / (1 + np.sqrt(total))) * information
        evidence[row, known.INFORMATION], evidence[row, known.STRETCH] = total, kept * (1 - doubted) * stretch + gap
        evidence[row, known.PULL] = pull / (1 + taken_up) + left * gain * residual
        evidence[row, known.NEWNESS] = newness


@kernel
def follow_fields(of_fields: np.ndarray, sums: np.ndarray) -> None:
    for field in range(len(sums)):
        own, added = of_fields[field], sums[field]
        information = added[known.TOTAL]
        if information > 0:
            surplus = added[known.SETTLED] - own[known.SETTLED] * information
            own[known.SETTLED] += surplus / (min(own[known.TOTAL], known.SETTLING) + information)
            own[known.TOTAL] += information
        precision = min(own[known.SHIFT_PRECISION], known.MOST_SHIFT_PRECISION) + added[known.SHIFT_PRECISION]
        shift = own[known.SHIFT] + added[known.SHIFT] / (known.FIRST_SHIFT_PRECISION * len(sums) + precision)
        own[known.SHIFT], own[known.SHIFT_PRECISION] = min(max(shift, -known.MOST_SHIFT), known.MOST_SHIFT), precision
        kept = known.MOST_SQUARED_IDS / max(own[known.SQUARED_IDS], known.MOST_SQUARED_IDS)
        for column in (known.SQUARES, known.SQUARED_IDS):
            own[column] = kept * own[column] + added[column]
