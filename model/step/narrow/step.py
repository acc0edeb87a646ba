"""Scores a plan and learns from it, in the tensors of a `Step`, whose own `learn` over the reference is its twin."""

from typing import NamedTuple

import numpy as np

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.matrices import TILE
from onnstream.model.network.layout import Layout
from onnstream.model.step.backends import cpu_evidence
from onnstream.model.step.backends.cpu_updates import adam, sum_of_squares
from onnstream.model.step.narrow import embeddings, layers, loss
from onnstream.model.step.narrow.embeddings import Groups, RowArrays
from onnstream.model.step.narrow.lanes import NO_PIPES, STOP, in_lane, next_lane
from onnstream.model.step.step import Step
from onnstream.model.table.plan import EVENTS, MAX_SQUARED_GRADIENT, Plan
from onnstream.model.table.rows import Rows

_MOST_LATER_WEIGHTS = 5000  # past this, torch's matrix products on several cores win

_weigh_evidence, _follow_fields = part(cpu_evidence.weigh_evidence.py_func), part(cpu_evidence.follow_fields.py_func)


def is_narrow(layout: Layout) -> bool:
    hidden = layout.settings.hidden
    return sum(a * b for a, b in zip(hidden, [*hidden[1:], 1], strict=True)) <= _MOST_LATER_WEIGHTS


class _Rest(NamedTuple):
    """What a model holds besides its rows and layers."""

    share: np.ndarray
    level: np.ndarray
    precision: np.ndarray
    bank: np.ndarray
    skipped: np.ndarray
    moments: np.ndarray
    field_sums: np.ndarray
    drift: float
    is_adam: bool


class NarrowStep:
    def __init__(self, step: Step, rows: Rows, layout: Layout, pooled_fields: int) -> None:
        """`pooled_fields` are those whose embedding may be anything but just one row."""
        dense, settings = step.dense, layout.settings
        self._vector, self._rows = simd.vector_of(layout.vector_size), RowArrays(*(each.numpy() for each in rows))
        sizes = [layout.input_size, *settings.hidden, 1]
        self._layers = layers.layers_over(sizes, dense.weights.numpy(), dense.gradient.numpy())
        self._rest = _Rest(
            dense.network.product_share.numpy(),
            dense.network.level.numpy(),
            step.level_precision.numpy(),
            step.upsets.state.numpy() if step.upsets else np.empty(0, np.float32),
            step.skipped.numpy(),
            dense.moments.numpy(),
            np.zeros_like(self._rows.of_fields),
            settings.bias_drift,
            settings.optimizer == "adam",
        )
        self._pooled_fields, self._room = pooled_fields, (0, 0, 0)

    def score(self, plan: Plan[np.ndarray]) -> np.ndarray:
        plan.rates[EVENTS], ctr = len(plan.labels), np.empty((1, len(plan.labels)), np.float32)
        self._run(plan, ctr, 0, NO_PIPES, learns=False)
        return ctr[0]

    def learn(self, first: Plan[np.ndarray], ctr: np.ndarray, lane_bytes: int, pipes: tuple[int, int]) -> None:
        """From the plan of the first lane, or else from each that the pipes name. `ctr` has a row for each lane."""
        self._run(first, ctr, lane_bytes, pipes, learns=True)

    def _run(self, plan: Plan, ctr: np.ndarray, lane_bytes: int, pipes: tuple[int, int], *, learns: bool) -> None:
        self._make_room(len(plan.row), len(plan.labels), len(plan.labels) * learns)
        model = self._vector, self._rows, self._layers, self._rest
        _take_steps(*model, self._groups, self._values, self._lessons, plan, ctr, lane_bytes, pipes, learns)

    def _make_room(self, terms: int, events: int, learned: int) -> None:
        """For the largest plans so far. Scoring keeps nothing of an event, so it needs far less than learning."""
        terms, events, learned = room = tuple(map(max, self._room, (terms, events, learned)))
        if room != self._room:
            cells = events * self._pooled_fields, learned * len(self._rows.inherited)
            self._groups = embeddings.groups_for(self._rows, terms, *cells)
            self._lessons = np.empty((events, 2), np.float32)
            self._values, self._room = layers.values_for(self._layers, max(learned, TILE)), (terms, events, learned)


@kernel
def _take_steps(
    vector: np.ndarray,
    rows: RowArrays,
    dense: layers.Layers,
    rest: _Rest,
    groups: Groups,
    values: np.ndarray,
    lessons: np.ndarray,
    first_plan: Plan,
    scores: np.ndarray,
    lane_bytes: int,
    pipes: tuple[int, int],
    learns: bool,
) -> None:
    """It scores too, so that a first start compiles one kernel."""
    lane, row_bytes = next_lane(pipes, STOP), values.strides[0]
    while lane != STOP:
        plan, ctr, share = in_lane(first_plan, lane * lane_bytes), scores[lane], rest.share[0]
        events = int(plan.rates[EVENTS])
        embeddings.find_sources(rows.weights, plan, groups, events)
        for first in range(0, events, TILE):
            block, count = simd.address_of(values) + learns * first * row_bytes, min(TILE, events - first)
            for event in range(first, first + count):
                inputs = block + (event - first) * row_bytes
                lessons[event, 0] = embeddings.extract(vector, plan.group_of, groups, event, inputs, share)
            layers.forward(dense, block, row_bytes, count)
            for event in range(first, first + count):
                output = simd.load(block + (event - first) * row_bytes + dense.spans[-1, layers.VALUES])
                lessons[event, 0] += rest.level[0] + output
                ctr[event] = loss.probability(lessons[event, 0])
        if learns:
            level_step, precision = loss.draw_lessons(
                plan, ctr, lessons, events, rest.drift, rest.precision[0], rest.bank
            )
            layers.backward(dense, values, lessons, events)
            squares = sum_of_squares(dense.gradient)
            for event in range(events):
                squares += lessons[event, 0] * lessons[event, 0]
            is_finite = squares < MAX_SQUARED_GRADIENT
            embeddings.update_rows(vector, rows, plan, groups, values, lessons, events, share, rest.is_adam, is_finite)
            _weigh_evidence(rows.weights, rows.evidence, rows.of_fields, plan, lessons, is_finite, rest.field_sums)
            _follow_fields(rows.of_fields, rest.field_sums)
            if is_finite:
                adam(dense.weights, dense.gradient, rest.moments[0], rest.moments[1], plan.rates)
                rest.level[0], rest.precision[0] = rest.level[0] + level_step, precision
            else:
                rest.skipped[0] += 1
        lane = next_lane(pipes, lane)
