"""The plain torch twin of every fused kernel. The network's own operations are the twin of `extract`."""

from functools import cached_property

import torch
from torch import Tensor

from onnstream.model.network.layout import Layout
from onnstream.model.network.operations import Operations
from onnstream.model.step.backends import reference_evidence
from onnstream.model.step.backends.interface import Extracted
from onnstream.model.table import plan as places
from onnstream.model.table.plan import Plan
from onnstream.model.table.rows import Rows


def _weighted_sums(source: Tensor, starts: Tensor, members: Tensor, weights: Tensor) -> Tensor:
    count = int(starts[-1])
    return torch.nn.functional.embedding_bag(
        members[:count], source, starts, mode="sum", per_sample_weights=weights[:count], include_last_offset=True
    )


def _adam(gradient: Tensor, mean: Tensor, square: Tensor, rates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The step, and the new moments."""
    mean = mean.lerp(gradient, 1 - rates[places.BETA1])
    square = square.lerp(gradient.square(), 1 - rates[places.BETA2])
    return rates[places.DENSE_RATE] * mean / (square.sqrt() + rates[places.EPSILON]), mean, square


def sum_by_row(gradients: Tensor, plan: Plan[Tensor], sums: Tensor) -> None:
    count = int(plan.counts[places.ROWS])
    sums[plan.row[:count]] = _weighted_sums(gradients, plan.use_starts[: count + 1], plan.use_group, plan.use_weight)


class ReferenceBackend:
    sum_by_row = staticmethod(sum_by_row)
    weigh_evidence = staticmethod(reference_evidence.weigh_evidence)
    follow_fields = staticmethod(reference_evidence.follow_fields)

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @cached_property
    def _operations(self) -> Operations:
        return Operations(self._layout)  # those of a fusable layout have no weights

    def gather(self, rows: Rows, plan: Plan[Tensor]) -> Tensor:
        starts = plan.term_starts[: plan.counts[places.GROUPS] + 1]
        return _weighted_sums(rows.weights, starts, plan.term_row, plan.term_weight)

    def as_rows(self, groups: Tensor) -> Tensor:
        return groups

    def as_groups(self, rows: Tensor) -> Tensor:
        return rows

    def extract(self, groups: Tensor, plan: Plan[Tensor]) -> Extracted:
        groups = groups.detach().requires_grad_()
        with torch.enable_grad():
            inputs, linear, _ = self._operations(torch.nn.functional.embedding(plan.group_of.T, groups))

        @torch.enable_grad()
        def group_gradients(input_gradient: Tensor, linear_gradient: Tensor) -> Tensor:
            return torch.autograd.grad((inputs * input_gradient).sum() + linear.dot(linear_gradient), groups)[0]

        return Extracted(inputs.detach(), linear.detach(), group_gradients)

    def update_rows(self, rows: Rows, plan: Plan[Tensor], gradients: Tensor, is_finite: Tensor) -> None:
        count = int(plan.counts[places.ROWS])
        index, pick, field = plan.row[:count], plan.row_noise[:count], plan.row_field[:count]
        is_new = pick > 0
        rows.weights[index[is_new]] = rows.starts()[field[is_new]] + rows.noise[pick[is_new]]
        rows.optimizer[index[is_new]] = 0

        gradient = _weighted_sums(gradients, plan.use_starts[: count + 1], plan.use_group, plan.use_weight)
        applies = is_finite & (gradient.square().sum(1) < places.MAX_SQUARED_GRADIENT)
        index, gradient, memory = index[applies], gradient[applies], plan.row_memory[:count][applies]
        if self._layout.settings.optimizer == "adam":
            mean, square = rows.optimizer[index].chunk(2, dim=1)
            step, mean, square = _adam(gradient, mean, square, plan.rates)
            rows.optimizer[index] = torch.cat([mean, square], dim=1)
        else:
            step, rows.optimizer[index] = self._adagrad(gradient, rows.optimizer[index], memory, plan.rates)
        rows.weights[index] -= step

    def _adagrad(self, gradient: Tensor, state: Tensor, memory: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        """The step, and the new state: a sum of squares for each embedding and for the linear weight, and any trace."""
        vectors, dim = self._layout.vectors, self._layout.vector_size
        sums, trace = state.tensor_split([vectors + self._layout.has_linear], dim=1)
        if self._layout.adapts:
            lag = rates[places.ADAPTATION] * gradient[:, -1] * trace[:, 0]
            memory = memory * (-lag.clamp(-places.MOST_ADAPTATION, places.MOST_ADAPTATION)).exp()
        embeddings, linear = gradient[:, : vectors * dim].unflatten(1, (vectors, dim)), gradient[:, vectors * dim :]
        sums = memory[:, None] * sums + torch.cat([embeddings.square().mean(2), linear.square()], dim=1)
        roots = sums.sqrt()
        embeddings = (
            rates[places.EMBEDDING_RATE] * embeddings / (roots[:, :vectors, None] + rates[places.EMBEDDING_DAMPING])
        )
        linear = rates[places.LINEAR_RATE] * linear / (roots[:, vectors:] + rates[places.LINEAR_DAMPING])
        if self._layout.adapts:
            trace = trace / (1 + places.TRACE_FADING * linear * gradient[:, -1:]) + linear
        return torch.cat([embeddings.flatten(1), linear], dim=1), torch.cat([sums, trace], dim=1)

    def update_dense(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, rates: Tensor, is_finite: Tensor
    ) -> None:
        if is_finite:
            step, moments[0], moments[1] = _adam(gradient, moments[0], moments[1], rates)
            weights -= step
