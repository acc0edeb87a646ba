"""The plan of one step: which rows a batch reads, and how their gradients add up, in a fixed order.

A group is a few events that have the same embedding in one field. A step gathers each group's row from its terms,
finds each group's gradient, and then updates each distinct row of the table from the groups that used it.
"""

from itertools import accumulate
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from onnstream.model.table.terms import Terms

Array = TypeVar("Array", np.ndarray, torch.Tensor)

MAX_SQUARED_GRADIENT = 1e30  # a larger gradient, or a NaN, is not applied: sums of such squares would overflow

GROUPS, ROWS = range(2)  # places in Plan.counts
# Places in Plan.rates. The second four are Adam's, with its bias correction folded into the rate.
EMBEDDING_RATE, EMBEDDING_DAMPING, LINEAR_RATE, LINEAR_DAMPING, DENSE_RATE, BETA1, BETA2, EPSILON = range(8)
ADAPTATION = 8
# Of a newcomer's quick step. See `schedule.quick_step`.
FIRST_PRIOR, MATURITY, QUICK_UNTIL, CROWDING, EVENTS = range(9, 14)
RATES = 14
# A row that adapts keeps a trace of its linear weight's recent moves. Where a gradient asks for more of the same, the
# row lags behind its ID, and its sums shrink; where it asks to go back, they grow. This is Sutton's IDBD, in nats.
MOST_ADAPTATION = 1.0  # in one step, in the logarithm of the sums
TRACE_FADING = 2.0  # the embeddings take up about as much of an error as the linear weight does


class Plan(NamedTuple, Generic[Array]):
    """Arrays of fixed size, so that a CUDA graph can hold their addresses. `counts` says how much is in use."""

    counts: Array
    rates: Array
    labels: Array
    weights: Array  # 0 for the events that pad a batch
    group_of: Array  # [fields, events], so that threads that plan different fields write different lines
    group_field: Array
    event_starts: Array  # group g has events[event_starts[g]:event_starts[g + 1]]
    events: Array
    term_starts: Array  # likewise, its terms
    term_row: Array
    term_weight: Array
    row: Array  # the distinct rows of the table
    row_field: Array
    row_sightings: Array
    row_noise: Array  # 0, or for a row given out in this step, which noise it starts with
    row_memory: Array  # the share of its sum of squared gradients that the row keeps
    row_gap: Array  # the stream's events since its last step; 0 for a new row
    use_starts: Array  # the terms again, row by row
    use_group: Array
    use_weight: Array


_FLOATS = {"rates", "labels", "weights", "term_weight", "row_memory", "row_gap", "use_weight"}


class PlanSize(NamedTuple):
    events: int
    fields: int
    terms: int

    @staticmethod
    def of(terms: Terms) -> "PlanSize":
        return PlanSize(terms.events, len(terms.field_starts) - 1, len(terms.keys))

    def _shapes(self) -> list[tuple[int, ...]]:
        shapes = dict.fromkeys(Plan._fields, (self.terms + 1,))
        shapes |= {"counts": (2,), "rates": (RATES,), "labels": (self.events,), "weights": (self.events,)}
        return [(self.fields, self.events) if name == "group_of" else shape for name, shape in shapes.items()]

    def _starts(self) -> list[int]:
        return list(accumulate((-(-prod(shape) // 16) * 16 for shape in self._shapes()), initial=0))

    @property
    def words(self) -> int:
        return self._starts()[-1]

    def plan_over(self, buffer: torch.Tensor) -> Plan[torch.Tensor]:
        """Lays the arrays over one int32 buffer, so that one copy takes them all to a device."""
        return Plan(
            *(
                buffer[start : start + prod(shape)].view(torch.float32 if name in _FLOATS else torch.int32).view(shape)
                for name, shape, start in zip(Plan._fields, self._shapes(), self._starts(), strict=False)
            )
        )


def as_numpy(plan: Plan[torch.Tensor]) -> Plan[np.ndarray]:
    return Plan(*(tensor.numpy() for tensor in plan))
