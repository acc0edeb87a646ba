"""Launches the Triton kernels. Nothing here waits for the device, or depends on how much of a plan is in use."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from onnstream.model.network.layout import Layout
from onnstream.model.step.backends import cuda_embeddings, cuda_evidence, cuda_updates, reference, reference_evidence
from onnstream.model.step.backends.interface import Extracted, pair_tables
from onnstream.model.table import evidence
from onnstream.model.table.grouping import GROUP_EVENTS
from onnstream.model.table.plan import GROUPS, ROWS, Plan
from onnstream.model.table.rows import Rows

PROGRAMS = 8192  # enough to fill the largest cards; each takes every 8192nd group or row
TILE = 1024
WARPS = 4


class CudaBackend:
    sum_by_row = staticmethod(reference.sum_by_row)  # it waits for the device, as only a step on several ranks may
    follow_fields = staticmethod(reference_evidence.follow_fields)

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._pairs, self._input_of = (
            torch.tensor(table.astype("int32"), device=device)
            for table in pair_tables(len(layout.fields), layout.vector_size)
        )
        self._lanes = next_power_of_2(layout.vector_size)
        self._block = min(512, next_power_of_2(layout.width))

    def _grid(self, plan: Plan[Tensor]) -> tuple[int, int]:
        return min(PROGRAMS, plan.group_of.numel()), cdiv(self._layout.width, self._block)

    def gather(self, rows: Rows, plan: Plan[Tensor]) -> Tensor:
        groups = rows.weights.new_empty(plan.group_of.numel(), self._layout.width)
        cuda_embeddings.gather[self._grid(plan)](
            rows.weights,
            groups,
            plan.counts[GROUPS],
            plan.term_starts,
            plan.term_row,
            plan.term_weight,
            WIDTH=self._layout.width,
            BLOCK=self._block,
            num_warps=WARPS,
        )
        return groups

    def as_rows(self, groups: Tensor) -> Tensor:
        return groups

    def as_groups(self, rows: Tensor) -> Tensor:
        return rows

    def extract(self, groups: Tensor, plan: Plan[Tensor]) -> Extracted:
        layout, events = self._layout, len(plan.labels)
        group_of = plan.group_of.T.contiguous()  # a program reads one event's
        shape = {"FIELDS": len(layout.fields), "DIM": layout.vector_size, "WIDTH": layout.width}
        inputs, linear = groups.new_empty(events, layout.input_size), groups.new_empty(events)
        cuda_embeddings.extract[(events,)](
            groups,
            group_of,
            self._pairs,
            inputs,
            linear,
            **shape,
            VECTORS=TILE // self._lanes,
            LANES=self._lanes,
            num_warps=WARPS,
        )

        def group_gradients(input_gradient: Tensor, linear_gradient: Tensor) -> Tensor:
            gradients = torch.empty_like(groups)
            cuda_embeddings.group_gradients[self._grid(plan)](
                groups,
                gradients,
                plan.counts[GROUPS],
                group_of,
                plan.group_field,
                plan.event_starts,
                plan.events,
                self._input_of,
                input_gradient.contiguous(),
                linear_gradient.contiguous(),
                **shape,
                BLOCK=self._block,
                num_warps=WARPS,
            )
            return gradients

        return Extracted(inputs, linear, group_gradients)

    def update_rows(self, rows: Rows, plan: Plan[Tensor], gradients: Tensor, is_finite: Tensor) -> None:
        layout = self._layout
        vectors = layout.vectors + layout.has_linear
        cuda_updates.update_rows[self._grid(plan)[:1]](
            rows.weights,
            rows.optimizer,
            rows.starts(),
            rows.noise,
            gradients,
            plan.counts[ROWS],
            plan.row,
            plan.row_field,
            plan.row_noise,
            plan.row_memory,
            plan.use_starts,
            plan.use_group,
            plan.use_weight,
            plan.rates,
            is_finite,
            DIM=layout.vector_size,
            EMBEDDINGS=layout.vectors,
            WIDTH=layout.width,
            STATE=layout.optimizer_width,
            IS_ADAM=layout.settings.optimizer == "adam",
            ADAPTS=layout.adapts,
            VECTORS=min(TILE // self._lanes, next_power_of_2(vectors)),
            LANES=self._lanes,
            num_warps=WARPS,
        )

    def weigh_evidence(self, rows: Rows, plan: Plan[Tensor], lessons: Tensor, is_finite: Tensor) -> Tensor:
        by_row, sums = lessons.new_empty(len(plan.row), evidence.FIELD_WIDTH), torch.empty_like(rows.of_fields)
        cuda_evidence.weigh_evidence[self._grid(plan)[:1]](
            rows.weights,
            rows.evidence,
            rows.of_fields,
            lessons,
            by_row,
            plan.counts[ROWS],
            plan.row,
            plan.row_field,
            plan.row_noise,
            plan.row_gap,
            plan.row_sightings,
            plan.use_starts,
            plan.use_group,
            plan.use_weight,
            plan.event_starts,
            plan.events,
            plan.rates,
            is_finite,
            WIDTH=self._layout.width,
            USES=8,
            GROUP=GROUP_EVENTS,
            num_warps=1,
        )
        cuda_evidence.sum_by_field[(len(sums),)](by_row, plan.row_field, plan.counts[ROWS], sums, BLOCK=TILE)
        return sums

    def update_dense(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, rates: Tensor, is_finite: Tensor
    ) -> None:
        size = len(weights)
        cuda_updates.update_dense[(cdiv(size, TILE),)](weights, gradient, moments, rates, is_finite, size, BLOCK=TILE)
