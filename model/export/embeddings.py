"""The click model's table inside a graph: each field's row, and its share of the spread."""

import numpy as np

from onnstream.model.export.fields import TermGroup
from onnstream.model.export.graph import Graph, integers
from onnstream.model.export.history import EmbeddedFields
from onnstream.model.export.lookup import KeyIndex
from onnstream.model.serving.clicks import ServedClicks
from onnstream.model.serving.kernels import gather
from onnstream.model.serving.rows import IS_HALF
from onnstream.model.table import doubt
from onnstream.model.table.evidence import INFORMATION, SERVED_SEEN, STRETCH
from onnstream.model.table.priors import IN_PAIRS, PAIRS_INFORMATION

_PIECE_ROWS = 2048


class EmbeddingsGraph:
    """The first slots have the rows of the fields' unknown IDs."""

    def __init__(self, graph: Graph, clicks: ServedClicks) -> None:
        self._graph, self._clicks = graph, clicks
        keys, shared = clicks.rows.keys(), self._rows_at(clicks.rows.shared)
        addresses = clicks.rows.find(keys)
        self._index = index = KeyIndex(graph, keys, len(shared))
        self._is_half = bool((addresses & np.uint64(IS_HALF)).all())
        table = np.zeros((index.size, clicks.layout.width), np.float16 if self._is_half else np.float32)
        table[: len(shared)], by_address = shared, np.argsort(addresses)
        for first in range(0, len(keys), _PIECE_ROWS):
            piece = by_address[first : first + _PIECE_ROWS]
            table[index.slots[piece]] = self._rows_at(addresses[piece])
        self._table = graph.constant(table)
        # A snapshot keeps the shared rows in float32. This is what the table has rounded off, and then a row of zeros.
        self._rounded_off = np.r_[shared - table[: len(shared)], np.zeros_like(shared[:1])]

        evidence = clicks.evidence.of(addresses).astype(np.float64)
        gaps = (clicks.priors.events - evidence[:, SERVED_SEEN]).clip(0)
        doubted = doubt.doubted_after.py_func(gaps, evidence[:, STRETCH])
        information = doubt.information_left.py_func(evidence[:, INFORMATION], doubted)
        self._information = graph.constant(index.table(information.astype(np.float32)))

    def _rows_at(self, addresses: np.ndarray) -> np.ndarray:
        rows = np.empty((len(addresses), self._clicks.layout.width), np.float32)
        gather(addresses, rows)
        return rows

    def embed(self, group: TermGroup) -> EmbeddedFields:
        graph, fields = self._graph, integers(*map(self._clicks.layout.fields.index, group.names))
        found = self._index.find(group.keys)
        slots = graph.Max(group.shaped(graph, found), fields[:, None])
        rows = graph.Gather(self._table, slots)
        if self._is_half:
            rest = graph.Gather(self._rounded_off, graph.Min(slots, np.int64(len(self._rounded_off) - 1)))
            rows = graph.Add(graph.cast(rows, np.float32), rest)

        # The two shares of doubt.term_variances, each as a / (information + b).
        priors = self._clicks.priors.by_field[fields][None, :, None]
        above = np.array([np.ones_like(priors), priors * IN_PAIRS * PAIRS_INFORMATION], np.float32)
        below = np.array([1 / priors, np.full_like(priors, PAIRS_INFORMATION)], np.float32)
        variances = graph.Div(
            above, graph.Add(group.shaped(graph, graph.GatherElements(self._information, found)), below)
        )
        if group.weights:
            rows = graph.MatMul(graph.Unsqueeze(group.weights, integers(2)), rows)
            variances = graph.Mul(variances, graph.Mul(group.weights, group.weights))
        return EmbeddedFields(group.names, graph.Flatten(rows), graph.sum_over(variances, 0, 2, 3))
