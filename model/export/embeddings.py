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


class EmbeddingsGraph:
    """The first slots have the fields' rows for unknown IDs. The table is in float16 if the snapshot's rows all are."""

    def __init__(self, graph: Graph, clicks: ServedClicks) -> None:
        self._graph, self._clicks, keys = graph, clicks, clicks.rows.keys()
        gather(clicks.rows.shared, shared := np.empty((len(clicks.rows.shared), clicks.layout.width), np.float32))
        self._index, addresses = KeyIndex(graph, keys, len(shared)), clicks.rows.find(keys)
        is_half = (np.r_[addresses, clicks.rows.shared] & np.uint64(IS_HALF)).all()
        table = np.zeros((self._index.size, clicks.layout.width), np.float16 if is_half else np.float32)
        clicks.rows.scatter(addresses, self._index.slots, table)
        table[: len(shared)] = shared
        self._table = graph.constant(table)

        evidence = clicks.evidence.of(addresses).astype(np.float64)
        gaps = (clicks.priors.events - evidence[:, SERVED_SEEN]).clip(0)
        doubted = doubt.doubted_after.py_func(gaps, evidence[:, STRETCH])
        information = doubt.information_left.py_func(evidence[:, INFORMATION], doubted)
        self._information = graph.constant(self._index.table(information.astype(np.float32)))

    def embed(self, group: TermGroup) -> EmbeddedFields:
        graph, fields = self._graph, integers(*map(self._clicks.layout.fields.index, group.names))
        slots = self._index.find(group.keys)
        rows = graph.Gather(self._table, graph.Max(group.shaped(graph, slots), fields[:, None]))
        variances = self._variances(group, fields, slots)
        if group.weights:
            rows = graph.MatMul(graph.Unsqueeze(group.weights, integers(2)), graph.cast(rows, np.float32))
            variances = graph.Mul(variances, graph.Mul(group.weights, group.weights))
        return EmbeddedFields(group.names, graph.Flatten(rows), graph.sum_over(variances, 0, 2, 3))

    def _variances(self, group: TermGroup, fields: np.ndarray, slots: str) -> str:
        """[2, rows, fields, terms]: the two shares of doubt.term_variances, each as a / (information + b)."""
        graph, priors = self._graph, self._clicks.priors.by_field[fields][None, :, None]
        above = np.array([np.ones_like(priors), priors * IN_PAIRS * PAIRS_INFORMATION], np.float32)
        below = np.array([1 / priors, np.full_like(priors, PAIRS_INFORMATION)], np.float32)
        return graph.Div(above, graph.Add(group.shaped(graph, graph.GatherElements(self._information, slots)), below))
