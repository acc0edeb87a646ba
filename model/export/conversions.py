"""The conversion model as a graph: a factorization machine, whose sums over the context are taken once."""

import numpy as np

from onnstream.model.conversions import doubt
from onnstream.model.conversions.kernels import MAX_LOGIT
from onnstream.model.conversions.served import ServedConversions
from onnstream.model.conversions.weights import (
    FACTORS,
    LINEAR,
    SCORING_WIDTH,
    SERVED_EVIDENCE,
    SERVED_SEEN,
    SERVED_STRETCH,
    SERVED_WIDTH,
)
from onnstream.model.export.fields import TermGroup
from onnstream.model.export.graph import Graph, integers
from onnstream.model.export.lookup import KeyIndex
from onnstream.model.serving.kernels import gather


def conversion_rows(served: ServedConversions, keys: np.ndarray) -> np.ndarray:
    """Where the rows have no evidence of their own, each is given the assumed one, and was seen just now."""
    rows = np.empty((len(keys), SCORING_WIDTH if served.assumed_evidence else SERVED_WIDTH), np.float32)
    gather(served.rows.find(keys), rows)
    if served.assumed_evidence:
        rows = np.pad(rows, ((0, 0), (0, SERVED_WIDTH - SCORING_WIDTH)))
        rows[:, SERVED_EVIDENCE], rows[:, SERVED_SEEN] = served.assumed_evidence, np.inf
    return rows


def conversion_outputs(
    graph: Graph, served: ServedConversions, fields: tuple[str, ...], groups: list[TermGroup]
) -> tuple[str, str]:
    """A key with no row finds zeros, and so adds nothing but its field's prior variance."""
    keys = served.rows.keys()
    index, rows = KeyIndex(graph, keys), conversion_rows(served, keys)
    gaps = (served.lessons - rows[:, SERVED_SEEN].astype(np.float64)).clip(0)
    regained = doubt.regained_after.py_func(gaps, rows[:, SERVED_STRETCH]).astype(np.float32)
    tables = [
        graph.constant(index.table(each)) for each in (rows[:, :SCORING_WIDTH], rows[:, SERVED_EVIDENCE], regained)
    ]

    sums, squares, variances = [], [], []
    for group in groups:
        slots, priors = index.find(group.keys), served.new_variances[[*map(fields.index, group.names)], None]
        terms = graph.Gather(tables[0], group.shaped(graph, slots))
        evidence, doubted = (group.shaped(graph, graph.GatherElements(table, slots)) for table in tables[1:])
        known = graph.Reciprocal(graph.Add(evidence, 1 / priors))
        variance = graph.Add(known, graph.Mul(graph.Sub(priors, known), doubted))
        if group.weights:
            terms = graph.Mul(terms, graph.Unsqueeze(group.weights, integers(3)))
            variance = graph.Mul(variance, graph.Mul(group.weights, group.weights))
        sums.append(graph.sum_over(terms, 1, 2))
        squares.append(graph.sum_over(graph.Mul(terms, terms), 1, 2))
        variances.append(graph.sum_over(variance, 1, 2))

    total, columns = graph.total(sums), np.arange(SCORING_WIDTH)[:, None]
    in_pairs = graph.Sub(graph.Mul(total, total), graph.total(squares))
    logit = graph.Gemm(in_pairs, (columns < FACTORS) * np.float32(0.5), np.array([served.bias], np.float32))
    logit = graph.Gemm(total, (columns == LINEAR).astype(np.float32), logit)
    return graph.chance(logit, MAX_LOGIT), graph.Sqrt(graph.total([np.float32(served.common_variance), *variances]))
