"""From a batch's logits to the loss's slopes, with the bias's step on the way. `Step.learn` gives the reasons."""

import math

import numpy as np

from onnstream.model.kernels.compiling import part
from onnstream.model.network.layout import MAX_LOGIT
from onnstream.model.step.step import RATE_BOUND
from onnstream.model.step.upsets import CAP, FORGETTING, MARGIN
from onnstream.model.table.plan import ROWS, Plan


@part
def probability(logit: float) -> float:
    return 1 / (1 + math.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT))) if logit == logit else 0.5


@part
def _logit(rate: float) -> float:
    rate = min(max(rate, RATE_BOUND), 1 - RATE_BOUND)
    return math.log(rate / (1 - rate))


@part
def _softplus(logit: float) -> float:
    return max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))


@part
def draw_lessons(
    plan: Plan, ctr: np.ndarray, lessons: np.ndarray, events: int, drift: float, precision: float, bank: np.ndarray
) -> tuple[float, float]:
    """Replaces each event's logit in `lessons` by its slope and information. Returns the bias's step and precision.

    An upset changes the plan and the bank.
    """
    total = scores = clicks = loss = 0.0
    for event in range(events):
        weight = plan.weights[event]
        total, scores, clicks = total + weight, scores + weight * ctr[event], clicks + weight * plan.labels[event]
    expected = scores / total
    information = total * expected * (1 - expected)
    precision = 1 / (1 / precision + drift * drift * information)
    rate = expected + (clicks / total - expected) * information / (information + precision)
    level_step = _logit(rate) - _logit(expected)
    for event in range(events):
        moved, label, weight = lessons[event, 0] + level_step, plan.labels[event], plan.weights[event]
        chance = 1 / (1 + math.exp(-moved))
        lessons[event, 0], lessons[event, 1] = weight * (chance - label), weight * chance * (1 - chance)
        loss += weight * (_softplus(moved) - label * moved)
    if len(bank):
        gain = total * _softplus(_logit(rate)) - clicks * _logit(rate) - loss
        bank[0] = min(max(bank[0] + (gain if math.isfinite(gain) else 0.0), 0.0), CAP)
        if bank[0] < bank[1]:
            memory = np.float32(math.exp(-FORGETTING * (bank[1] - bank[0])))
            for at in range(plan.counts[ROWS]):
                plan.row_memory[at] *= memory
        bank[1] = CAP - MARGIN if bank[0] == CAP else min(bank[0], bank[1])
    return level_step, precision + total * rate * (1 - rate)
