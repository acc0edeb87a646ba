"""Launches the Numba kernels."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from onnstream.model.kernels import simd
from onnstream.model.network.layout import Layout
from onnstream.model.step.backends import cpu_embeddings, cpu_evidence, cpu_updates
from onnstream.model.step.backends.interface import Extracted, pair_tables
from onnstream.model.table import evidence
from onnstream.model.table.plan import GROUPS, Plan, as_numpy
from onnstream.model.table.rows import Rows


class CpuBackend:
    """What it returns lies in buffers that the next step writes over."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._vector = simd.vector_of(layout.vector_size)
        self._pairs, _ = pair_tables(len(layout.fields), layout.vector_size)
        self._plan: Plan[Tensor] | None = None
        self._buffers: dict[str, np.ndarray] = {}
        self._field_sums = torch.zeros(len(layout.fields), evidence.FIELD_WIDTH)

    def _arrays_of(self, plan: Plan[Tensor]) -> Plan[np.ndarray]:
        """A runner uses one plan for step after step."""
        if plan is not self._plan:
            self._plan, self._arrays = plan, as_numpy(plan)
        return self._arrays

    def _buffer(self, name: str, *shape: int) -> np.ndarray:
        size = prod(shape)
        if len(self._buffers.get(name, ())) < size:
            self._buffers[name] = np.empty(2 * size, np.float32)  # untouched pages cost nothing
        return self._buffers[name][:size].reshape(shape)

    def gather(self, rows: Rows, plan: Plan[Tensor]) -> Tensor:
        layout, arrays = self._layout, self._arrays_of(plan)
        planes = self._buffer("groups", layout.vectors + layout.has_linear, arrays.counts[GROUPS], layout.vector_size)
        cpu_embeddings.gather(self._vector, rows.weights.numpy(), arrays, planes)
        return torch.from_numpy(planes)

    def as_rows(self, groups: Tensor) -> Tensor:
        return groups.transpose(0, 1).flatten(1)[:, : self._layout.width]

    def as_groups(self, rows: Tensor) -> Tensor:
        layout = self._layout
        shape = layout.vectors + layout.has_linear, len(rows), layout.vector_size
        return rows.as_strided(shape, (layout.vector_size, layout.width, 1))

    def sum_by_row(self, gradients: Tensor, plan: Plan[Tensor], sums: Tensor) -> None:
        cpu_updates.sum_by_row(self._vector, gradients.contiguous().numpy(), self._arrays_of(plan), sums.numpy())

    def extract(self, groups: Tensor, plan: Plan[Tensor]) -> Extracted:
        sources = self._vector, groups.numpy(), self._arrays_of(plan).group_of.view(np.uint32), self._pairs
        events = sources[2].shape[1]
        inputs, linear = self._buffer("inputs", self._layout.input_size, events), np.zeros(events, np.float32)
        cpu_embeddings.extract(*sources, inputs, linear)

        def group_gradients(input_gradient: Tensor, linear_gradient: Tensor) -> Tensor:
            gradients = self._buffer("gradients", *groups.shape)
            slopes = input_gradient.T.contiguous().numpy(), linear_gradient[None].contiguous().numpy()
            cpu_embeddings.group_gradients(*sources, *slopes, gradients)
            return torch.from_numpy(gradients)

        return Extracted(torch.from_numpy(inputs).T, torch.from_numpy(linear), group_gradients)

    def update_rows(self, rows: Rows, plan: Plan[Tensor], gradients: Tensor, is_finite: Tensor) -> None:
        weights, inherited = rows.weights.numpy(), rows.inherited.numpy()
        cpu_updates.update_rows(
            self._vector,
            self._layout.vectors,
            weights,
            rows.optimizer.numpy(),
            weights[: len(inherited)] * inherited,  # Rows.starts, at a fraction of torch's cost
            rows.noise.numpy(),
            self._arrays_of(plan),
            (gradients if gradients.stride(2) == 1 else gradients.contiguous()).numpy(),
            self._layout.settings.optimizer == "adam",
            bool(is_finite),
        )

    def weigh_evidence(self, rows: Rows, plan: Plan[Tensor], lessons: Tensor, is_finite: Tensor) -> Tensor:
        tables, sums = (rows.weights.numpy(), rows.evidence.numpy(), rows.of_fields.numpy()), self._field_sums
        cpu_evidence.weigh_evidence(*tables, self._arrays_of(plan), lessons.numpy(), bool(is_finite), sums.numpy())
        return sums

    def follow_fields(self, rows: Rows, sums: Tensor) -> None:
        cpu_evidence.follow_fields(rows.of_fields.numpy(), sums.numpy())

    def update_dense(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, rates: Tensor, is_finite: Tensor
    ) -> None:
        if is_finite:
            cpu_updates.update_dense(weights.numpy(), gradient.numpy(), moments.numpy(), rates.numpy())
