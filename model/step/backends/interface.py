from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from onnstream.model.table.plan import Plan
from onnstream.model.table.rows import Rows


class Extracted(NamedTuple):
    inputs: Tensor  # [events, inputs]: the copies, then the products
    linear: Tensor  # [events]: the sum of the linear weights
    group_gradients: Callable[[Tensor, Tensor], Tensor]  # from the gradients of those two


class Backend(Protocol):
    def gather(self, rows: Rows, plan: Plan[Tensor]) -> Tensor:
        """Each group's row. The back end chooses how they lie, and their gradients lie the same way."""

    def as_rows(self, groups: Tensor) -> Tensor:
        """[at least the plan's groups, width]"""

    def as_groups(self, rows: Tensor) -> Tensor:
        """The other way round. The rows' memory must go on for one more."""

    def sum_by_row(self, gradients: Tensor, plan: Plan[Tensor], sums: Tensor) -> None:
        """Writes each of the plan's rows' gradient, from the groups', to that row of `sums`."""

    def extract(self, groups: Tensor, plan: Plan[Tensor]) -> Extracted:
        """Equations 1 to 3, for a layout that is fusable."""

    def update_rows(self, rows: Rows, plan: Plan[Tensor], gradients: Tensor, is_finite: Tensor) -> None:
        """Starts the new rows and, if the step is finite, applies the groups' gradients."""

    def weigh_evidence(self, rows: Rows, plan: Plan[Tensor], lessons: Tensor, is_finite: Tensor) -> Tensor:
        """After `update_rows`. It takes each event's slope and information, and returns each field's sums."""

    def follow_fields(self, rows: Rows, sums: Tensor) -> None:
        """Adds those sums to the fields' evidence."""

    def update_dense(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, rates: Tensor, is_finite: Tensor
    ) -> None:
        """One step of Adam, if it is finite."""


def pair_tables(fields: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The two fields of each product, and for any two fields, their product's place among the inputs."""
    left, right = np.triu_indices(fields, 1)
    input_of = np.zeros((fields, fields), np.uint32)
    input_of[left, right] = input_of[right, left] = fields * dim + np.arange(len(left))
    return np.stack([left, right], axis=1).astype(np.uint32), input_of
