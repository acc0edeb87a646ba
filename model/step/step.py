"""One step on the device: score a planned batch, then learn from it. The fused path never waits for the device."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from onnstream.model.network.layout import Layout
from onnstream.model.network.network import probabilities
from onnstream.model.state import Arrays
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.dense import Dense
from onnstream.model.step.passes import AutogradPass, DirectPass
from onnstream.model.step.upsets import Upsets
from onnstream.model.table.plan import MAX_SQUARED_GRADIENT, Plan
from onnstream.model.table.rows import Rows

FIRST_LEVEL_PRECISION = 0.25
RATE_BOUND = 1e-6


class Step:
    def __init__(
        self, backend: Backend, rows: Rows, dense: Dense, passes: AutogradPass | DirectPass, layout: Layout
    ) -> None:
        self._backend, self._rows, self.dense, self._passes = backend, rows, dense, passes
        self._drift, self.upsets = layout.settings.bias_drift, Upsets(dense.weights.device) if layout.adapts else None
        self._statistics = [buffer for name, buffer in dense.network.named_buffers() if "running" in name]
        self.skipped = torch.zeros(1, dtype=torch.int64, device=dense.weights.device)
        self.level_precision = torch.full((1,), FIRST_LEVEL_PRECISION, device=dense.weights.device)

    def score(self, plan: Plan[Tensor]) -> Tensor:
        return self._passes.score(self._gather(plan), plan)

    def learn(self, plan: Plan[Tensor]) -> Tensor:
        """Returns the scores from before the update."""
        dense = self.dense
        statistics = [buffer.clone() for buffer in self._statistics]
        ctr, logits, backward = self._passes.forward(self._gather(plan), plan)
        # The bias takes up a change in the click rate first, so that thousands of other weights need not.
        weights, labels = plan.weights, plan.labels
        total, scores, clicks = self._over_the_batch(
            weights.sum(), weights.dot(probabilities(logits)), weights.dot(labels)
        )
        level_step, level, precision = self._follow_click_rate(total, scores / total, clicks / total)
        logits = logits + level_step
        if self.upsets:
            (loss,) = self._over_the_batch(binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum"))
            self._forget(plan, self.upsets.memory_after(total * softplus(level) - clicks * level - loss))
        moved = logits.sigmoid_()
        slopes = weights * (moved - labels)  # of equation 7, summed over the batch
        lessons = torch.stack([slopes, weights * moved * (1 - moved)], dim=1)
        group_gradients = backward(slopes)

        is_finite = self._update_rows(plan, group_gradients, slopes.dot(slopes))
        self._weigh_evidence(plan, lessons, is_finite)
        if dense.parameters:
            self._backend.update_dense(dense.weights, dense.gradient, dense.moments, plan.rates, is_finite)
        dense.network.level.add_(level_step.where(is_finite, 0.0))
        torch.where(is_finite, precision, self.level_precision, out=self.level_precision)
        for buffer, before in zip(self._statistics, statistics, strict=True):
            torch.where(is_finite & buffer.isfinite(), buffer, before, out=buffer)
        self.skipped += ~is_finite
        return ctr

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.dense.network.state_dict().values())

    def served_state(self) -> Arrays:
        return _copied(self.dense.network.state_dict())

    def learning_state(self) -> Arrays:
        return _copied(self._learning_tensors())

    def restore(self, served: Arrays, learning: Arrays) -> None:
        """In place, since CUDA graphs hold the tensors' addresses."""
        arrays = served | learning
        for name, tensor in (self.dense.network.state_dict() | self._learning_tensors()).items():
            tensor.copy_(torch.tensor(arrays[name]).view(tensor.shape))

    def _learning_tensors(self) -> dict[str, Tensor]:
        own = {"level_precision": self.level_precision, "skipped": self.skipped}
        return self.dense.optimizer_state() | own | ({"upsets": self.upsets.state} if self.upsets else {})

    def _gather(self, plan: Plan[Tensor]) -> Tensor:
        return self._backend.gather(self._rows, plan)

    def _forget(self, plan: Plan[Tensor], memory: Tensor) -> None:
        plan.row_memory.data.mul_(memory)  # autograd would take it for a change to the whole plan

    def _update_rows(self, plan: Plan[Tensor], group_gradients: Tensor, squared_slopes: Tensor) -> Tensor:
        """Returns whether the step is finite."""
        is_finite = self.dense.gradient.dot(self.dense.gradient) + squared_slopes < MAX_SQUARED_GRADIENT
        self._backend.update_rows(self._rows, plan, group_gradients, is_finite)
        return is_finite

    def _weigh_evidence(self, plan: Plan[Tensor], lessons: Tensor, is_finite: Tensor) -> None:
        self._backend.follow_fields(self._rows, self._backend.weigh_evidence(self._rows, plan, lessons, is_finite))

    def _over_the_batch(self, *sums: Tensor) -> Iterable[Tensor]:
        """From sums over the plan's events, which on several ranks are only a slice of it."""
        return sums

    def _follow_click_rate(self, total: Tensor, expected: Tensor, observed: Tensor) -> tuple[Tensor, ...]:
        """A Kalman filter on the bias: it finds the base rate in the first batches, and then keeps up with its drift.

        Returns the bias's step, the rate's new logit and the new precision. The step is taken on the rate, and not on
        its logit, so that it never overshoots.
        """
        information = total * expected * (1 - expected)
        precision = 1 / (1 / self.level_precision + self._drift**2 * information)
        rate = expected.lerp(observed, information / (information + precision))
        level = rate.logit(RATE_BOUND)
        return level - expected.logit(RATE_BOUND), level, precision + total * rate * (1 - rate)


def _copied(tensors: dict[str, Tensor]) -> Arrays:
    return {name: np.atleast_1d(tensor.to("cpu", copy=True).numpy()) for name, tensor in tensors.items()}
