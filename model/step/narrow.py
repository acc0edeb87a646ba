"""The step of a narrow ONN on a CPU, where each call into torch costs more than the arithmetic that it does.

The first layer's three matrix products stay with torch. The other layers, the bias and the loss are one kernel each
way. Its twin is `Step` over the reference back end.
"""

import math

import numpy as np
import torch
from torch import Tensor

from onnstream.model.kernels.compiling import kernel, summing_part
from onnstream.model.network.layout import Layout
from onnstream.model.network.network import MAX_LOGIT
from onnstream.model.step.backends import cpu_evidence
from onnstream.model.step.backends.cpu import CpuBackend
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.dense import Dense
from onnstream.model.step.passes import AutogradPass, DirectPass
from onnstream.model.step.step import RATE_BOUND, Step
from onnstream.model.step.upsets import CAP, FORGETTING, MARGIN
from onnstream.model.table.plan import MAX_SQUARED_GRADIENT, Plan
from onnstream.model.table.rows import Rows

_MOST_LATER_WEIGHTS = 5000  # past this, torch's matrix products win
ZERO = np.float32(0)


def is_narrow(layout: Layout) -> bool:
    hidden = layout.settings.hidden
    return sum(a * b for a, b in zip(hidden, [*hidden[1:], 1], strict=True)) <= _MOST_LATER_WEIGHTS


class NarrowStep(Step):
    _backend: CpuBackend

    def __init__(
        self, backend: Backend, rows: Rows, dense: Dense, passes: AutogradPass | DirectPass, layout: Layout
    ) -> None:
        super().__init__(backend, rows, dense, passes, layout)
        self._sizes, self._first_product = np.array([*layout.settings.hidden, 1]), layout.products.start
        first = layout.input_size * layout.settings.hidden[0]
        self._first_weight, self._first_gradient = (
            flat[:first].view(layout.input_size, -1) for flat in (dense.weights, dense.gradient)
        )
        self._later_weights, self._later_gradient = dense.weights[first:].numpy(), dense.gradient[first:].numpy()
        self._gradient, self._share = dense.gradient.numpy(), dense.network.product_share.numpy()
        self._level, self._precision = dense.network.level.numpy(), self.level_precision.numpy()
        self._bank = self.upsets.state.numpy() if self.upsets else np.empty(0, np.float32)
        self._is_finite = torch.tensor(False), torch.tensor(True)
        self._tables = rows.weights.numpy(), rows.evidence.numpy(), rows.of_fields.numpy()
        self._field_sums = np.zeros_like(self._tables[-1])

    def learn(self, plan: Plan[Tensor]) -> Tensor:
        backend, dense, arrays = self._backend, self.dense, self._backend.arrays_of(plan)
        inputs, linear, group_gradients = backend.extract(self._gather(plan), plan)
        by_input = inputs.T
        first, products = torch.mm(inputs, self._first_weight), by_input.numpy()[self._first_product :]
        logits, values = _forward(
            first.numpy(), self._later_weights, self._sizes, products, linear.numpy(), self._share[0], self._level[0]
        )
        ctr, slopes, lessons, level_step, precision = _slopes(
            logits, arrays, self._drift, self._precision[0], self._bank
        )
        _backward(values, slopes, self._later_weights, self._sizes, first.numpy(), self._later_gradient)
        torch.mm(by_input, first, out=self._first_gradient)
        torch.mm(self._first_weight, first.T, out=by_input)  # the inputs make way for their gradient
        is_finite = _finish(products, slopes, self._share[0], self._gradient)

        flag = self._is_finite[is_finite]
        backend.update_rows(self._rows, plan, group_gradients(inputs, torch.from_numpy(slopes)), flag)
        cpu_evidence.weigh_evidence(*self._tables, arrays, lessons, is_finite, self._field_sums)
        cpu_evidence.follow_fields(self._tables[-1], self._field_sums)
        backend.update_dense(dense.weights, dense.gradient, dense.moments, plan.rates, flag)
        if is_finite:
            self._level[0], self._precision[0] = self._level[0] + level_step, precision
        else:
            self.skipped += 1
        return torch.from_numpy(ctr)


@summing_part
def _add_scaled(target: np.ndarray, scale: np.float32, source: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] += scale * source[at]


@summing_part
def _dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = ZERO
    for at in range(len(left)):
        total += left[at] * right[at]
    return total


@kernel
def _forward(
    first: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    products: np.ndarray,
    linear: np.ndarray,
    share: np.float32,
    level: np.float32,
) -> tuple[np.ndarray, np.ndarray]:
    """The logits, and each layer's output side by side. `weights` starts with the first layer's bias."""
    logits, values = linear + level, np.zeros((len(first), sizes.sum()), np.float32)
    for pair in range(len(products)):
        _add_scaled(logits, share, products[pair])
    for event in range(len(first)):
        row, start, at = values[event], 0, sizes[0]
        for unit in range(sizes[0]):
            row[unit] = first[event, unit] + weights[unit]
        for layer in range(1, len(sizes)):
            inputs, units = sizes[layer - 1], sizes[layer]
            output = row[start + inputs : start + inputs + units]
            for unit in range(inputs):
                if not row[start + unit] <= 0:  # a NaN passes, as it does in torch
                    _add_scaled(output, row[start + unit], weights[at + unit * units : at + (unit + 1) * units])
            _add_scaled(output, np.float32(1), weights[at + inputs * units : at + (inputs + 1) * units])
            start, at = start + inputs, at + (inputs + 1) * units
        logits[event] += row[-1]
    return logits, values


@summing_part
def _logit(rate: float) -> float:
    rate = min(max(rate, RATE_BOUND), 1 - RATE_BOUND)
    return math.log(rate / (1 - rate))


@summing_part
def _softplus(logit: float) -> float:
    return max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))


@kernel
def _slopes(logits: np.ndarray, plan: Plan, drift: float, precision: float, bank: np.ndarray) -> tuple:
    """The scores, the loss's slopes, those with their information, the bias's step and its new precision.

    An upset changes the plan and the bank.
    """
    ctr, slopes, total, scores, clicks, loss = np.empty_like(logits), np.empty_like(logits), 0.0, 0.0, 0.0, 0.0
    for event, logit in enumerate(logits):
        ctr[event] = 1 / (1 + math.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT))) if logit == logit else 0.5
        weight = plan.weights[event]
        total, scores, clicks = total + weight, scores + weight * ctr[event], clicks + weight * plan.labels[event]
    expected = scores / total
    information = total * expected * (1 - expected)
    precision = 1 / (1 / precision + drift**2 * information)
    rate = expected + (clicks / total - expected) * information / (information + precision)
    level_step, lessons = _logit(rate) - _logit(expected), np.empty((len(logits), 2), np.float32)
    for event, logit in enumerate(logits):
        moved, label = logit + level_step, plan.labels[event]
        chance = 1 / (1 + math.exp(-moved))
        slopes[event] = lessons[event, 0] = plan.weights[event] * (chance - label)
        lessons[event, 1] = plan.weights[event] * chance * (1 - chance)
        loss += plan.weights[event] * (_softplus(moved) - label * moved)
    if len(bank):
        gain = total * _softplus(_logit(rate)) - clicks * _logit(rate) - loss
        bank[0] = min(max(bank[0] + (gain if math.isfinite(gain) else 0.0), 0.0), CAP)
        if bank[0] < bank[1]:
            plan.row_memory[:] *= np.float32(math.exp(-FORGETTING * (bank[1] - bank[0])))
        bank[1] = CAP - MARGIN if bank[0] == CAP else min(bank[0], bank[1])
    return ctr, slopes, lessons, level_step, precision + total * rate * (1 - rate)


@kernel
def _backward(
    values: np.ndarray,
    slopes: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    first: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Writes the slopes of the first layer's output over `first`, and the gradient of `weights`. Uses up `values`."""
    gradient[:] = 0
    for event in range(len(first)):
        row, start, at = values[event], values.shape[1] - 1, len(weights)
        row[-1] = slopes[event]
        for layer in range(len(sizes) - 1, 0, -1):
            inputs, units = sizes[layer - 1], sizes[layer]
            above, start, at = row[start : start + units], start - inputs, at - (inputs + 1) * units
            _add_scaled(gradient[at + inputs * units : at + (inputs + 1) * units], np.float32(1), above)
            for unit in range(inputs):
                value, low = row[start + unit], at + unit * units
                row[start + unit] = 0
                if not value <= 0:
                    _add_scaled(gradient[low : low + units], value, above)
                    row[start + unit] = _dot(above, weights[low : low + units])
        for unit in range(sizes[0]):
            first[event, unit] = row[unit]
            gradient[unit] += row[unit]


@kernel
def _finish(products: np.ndarray, slopes: np.ndarray, share: np.float32, gradient: np.ndarray) -> bool:
    """Adds to the products' gradient what passes through no layer, and says whether the step is finite."""
    for pair in range(len(products)):
        _add_scaled(products[pair], share, slopes)
    return _dot(gradient, gradient) + _dot(slopes, slopes) < MAX_SQUARED_GRADIENT
