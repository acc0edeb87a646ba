"""Launches the Numba kernels."""

import numpy as np
import torch
from torch import Tensor

from model.backends.interface import Extracted, Rows, pair_tables
from model.kernels import cpu_embeddings, cpu_updates, simd
from model.layout import Layout
from model.plan import GROUPS, Plan, as_numpy


class CpuBackend:
    """What it returns lies in buffers that the next step writes over."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._vector = simd.vector_of(layout.vector_size)
        self._pairs, self._input_of = pair_tables(len(layout.fields), layout.vector_size)
        self._buffers: dict[str, np.ndarray] = {}

    def _buffer(self, name: str, rows: int, width: int) -> np.ndarray:
        if len(self._buffers.get(name, ())) < rows:
            self._buffers[name] = np.empty((2 * rows, width), np.float32)  # untouched pages cost nothing
        return self._buffers[name][:rows]

    def gather(self, rows: Rows, plan: Plan[Tensor]) -> Tensor:
        arrays = as_numpy(plan)
        groups = self._buffer("groups", arrays.counts[GROUPS], self._layout.width)
        cpu_embeddings.gather(rows.weights.numpy(), arrays, groups)
        return torch.from_numpy(groups)

    def extract(self, groups: Tensor, plan: Plan[Tensor]) -> Extracted:
        arrays, group_rows = as_numpy(plan), groups.numpy()
        inputs = self._buffer("inputs", len(arrays.group_of), self._layout.input_size)
        linear = np.empty(len(inputs), np.float32)
        cpu_embeddings.extract(self._vector, group_rows, arrays.group_of, self._pairs, inputs, linear)

        def group_gradients(input_gradient: Tensor, linear_gradient: Tensor) -> Tensor:
            gradients = self._buffer("gradients", *group_rows.shape)
            slopes = input_gradient.contiguous().numpy(), linear_gradient.contiguous().numpy()
            cpu_embeddings.group_gradients(self._vector, group_rows, arrays, self._input_of, *slopes, gradients)
            return torch.from_numpy(gradients)

        return Extracted(torch.from_numpy(inputs), torch.from_numpy(linear), group_gradients)

    def update_rows(self, rows: Rows, plan: Plan[Tensor], gradients: Tensor, is_finite: Tensor) -> None:
        table = rows.weights.numpy()
        cpu_updates.update_rows(
            self._vector,
            self._layout.vectors,
            table,
            rows.optimizer.numpy(),
            table[: len(self._layout.fields)].copy(),  # new rows start from these while other threads update them
            rows.noise.numpy(),
            as_numpy(plan),
            gradients.numpy(),
            bool(is_finite),
        )

    def update_dense(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, rates: Tensor, is_finite: Tensor
    ) -> None:
        if is_finite:
            cpu_updates.update_dense(weights.numpy(), gradient.numpy(), moments.numpy(), rates.numpy())
