"""The plain torch twin of the kernels for evidence. `table/evidence.py` says what they do."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from onnstream.model.table import evidence as known
from onnstream.model.table import plan as places
from onnstream.model.table.plan import Plan
from onnstream.model.table.rows import Rows


def lessons_by_row(plan: Plan[Tensor], lessons: Tensor) -> Tensor:
    """[the plan's rows, 2]. A term's weight scales its event's slope, and its square the information."""
    groups, rows = plan.counts.tolist()
    starts = plan.event_starts[: groups + 1]
    by_group = embedding_bag(plan.events[: starts[-1]], lessons, starts, mode="sum", include_last_offset=True)
    starts = plan.use_starts[: rows + 1]
    weights = plan.use_weight[: starts[-1]]
    by_use = by_group[plan.use_group[: starts[-1]]] * torch.stack([weights, weights.square()], dim=1)
    uses = torch.arange(len(by_use), dtype=starts.dtype, device=starts.device)
    return embedding_bag(uses, by_use, starts, mode="sum", include_last_offset=True)


def weigh_evidence(rows: Rows, plan: Plan[Tensor], lessons: Tensor, is_finite: Tensor) -> Tensor:
    rates, count, fields = plan.rates, int(plan.counts[places.ROWS]), len(rows.inherited)
    index, field, gap = plan.row[:count], plan.row_field[:count], plan.row_gap[:count]
    new = index[plan.row_noise[:count] > 0]
    rows.evidence[new] = 0
    rows.evidence[new, known.NEWNESS] = rates[places.MATURITY]
    if not is_finite:
        return torch.zeros_like(rows.of_fields)

    slope, information = lessons_by_row(plan, lessons).unbind(1)
    (before, stretch, pull, newness), is_own = rows.evidence[index].unbind(1), index != field
    doubted, kept = (gap / (gap + stretch + known.LEAST_STRETCH)).square(), known.MEMORY / (known.MEMORY + information)
    total = kept * before * (1 - doubted) / (1 + doubted * known.USUAL_PRIOR * before) + information
    newness = newness.lerp(rates[places.MATURITY], doubted)
    signed = rates[places.FIRST_PRIOR] * rows.of_fields[field, known.SETTLED] + rows.of_fields[field, known.SHIFT]
    prior = signed.clamp(min=0)
    share_of_batch = plan.row_sightings[:count] / (rates[places.EVENTS] + known.FEW_EVENTS)
    alone, left = (1 - rates[places.CROWDING] * share_of_batch).clamp(min=0), 1 / (1 + prior * total)
    gain = left * newness * alone / (1 + (total / rates[places.QUICK_UNTIL]).square())
    if rates[places.FIRST_PRIOR]:
        rows.weights[index[is_own], -1] -= (prior * gain * slope)[is_own]

    taken_up = (prior * gain + known.NETWORK_GAIN / (1 + total.sqrt())) * information
    after = total, kept * (1 - doubted) * stretch + gap, pull / (1 + taken_up) - left * gain * slope, newness
    rows.evidence[index[is_own]] = torch.stack(after, dim=1)[is_own]
    # A prior below zero takes no step, so the residuals that it would have left are worked out.
    pulled = -pull * (slope + (signed - prior) * pull * information)
    unshown, effect = known.HALF_SHOWN / (known.HALF_SHOWN + total), rows.weights[index, -1] - rows.weights[field, -1]
    say = newness * unshown * information / (known.HALF_SHOWN + total)
    shown = say * effect.square().clamp(max=known.MOST_SQUARE), say * (1 - unshown)
    of_ids = information * total / (total + known.WELL_KNOWN), pulled, pull.square() * information, *shown
    by_row = torch.stack([information, *(each.where(is_own, 0.0) for each in of_ids)], dim=1)
    return (field == torch.arange(fields, device=field.device)[:, None]).float() @ by_row


def follow_fields(rows: Rows, sums: Tensor) -> None:
    """It waits for nothing, and so can be part of a CUDA graph."""
    total, settled, shift, precision, squares, ids = rows.of_fields.unbind(1)
    information, of_settled, pulled, of_pulled, more_squares, more_ids = sums.unbind(1)
    surplus = (of_settled - settled * information) / (total.clamp(max=known.SETTLING) + information)
    precision = precision.clamp(max=known.MOST_SHIFT_PRECISION) + of_pulled
    shift = shift + pulled / (known.FIRST_SHIFT_PRECISION * len(sums) + precision)
    kept = known.MOST_SQUARED_IDS / ids.clamp(min=known.MOST_SQUARED_IDS)
    after = (
        total + information,
        settled + surplus.where(information > 0, 0.0),
        shift.clamp(-known.MOST_SHIFT, known.MOST_SHIFT),
        precision,
        kept * squares + more_squares,
        kept * ids + more_ids,
    )
    rows.of_fields.copy_(torch.stack(after, dim=1))
