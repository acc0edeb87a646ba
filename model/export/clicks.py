"""The click model as a graph: which side each of its inputs is on, and `ctr` and `spread` from them."""

import numpy as np

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.export.embeddings import EmbeddingsGraph
from onnstream.model.export.fields import SideFields, TermGroup
from onnstream.model.export.graph import Graph
from onnstream.model.export.history import EmbeddedFields, HistoryGraph
from onnstream.model.export.network import NetworkGraph
from onnstream.model.network.layout import MAX_LOGIT
from onnstream.model.serving.clicks import ServedClicks
from onnstream.model.table.terms import units_of


def click_terms(fields: SideFields, clicks: ServedClicks) -> list[TermGroup]:
    return fields.for_clicks(dict(zip(clicks.layout.fields, units_of(clicks.magnitudes), strict=True)))


def click_outputs(
    graph: Graph, clicks: ServedClicks, features: FeatureSettings, context: list[TermGroup], candidates: list[TermGroup]
) -> tuple[str, str]:
    table = EmbeddingsGraph(graph, clicks)
    of_context, of_candidates = ([table.embed(group) for group in groups] for groups in (context, candidates))
    if clicks.history:
        history = HistoryGraph(graph, clicks.history, features.fields)
        plain = [group for group in context + candidates if not group.weights]
        in_context = {name for group in context for name in group.names}
        is_shared = np.array([set(fields) <= in_context for fields in features.history_entries.values()])
        if is_shared.any():
            of_context.append(history.embed(np.flatnonzero(is_shared).tolist(), plain[:1]))
        if not is_shared.all():
            of_candidates.append(history.embed(np.flatnonzero(~is_shared).tolist(), plain))

    def joined(side: list[EmbeddedFields]) -> tuple[list[int], str]:
        fields = [features.inputs.index(name) for each in side for name in each.names]
        if len(side) == 1:  # float16 is quicker to move, so it stays for as long as it can
            return fields, side[0].rows
        return fields, graph.Concat(*(graph.cast(each.rows, np.float32) for each in side), axis=1) if side else ""

    logit = NetworkGraph(graph, clicks.layout, clicks.dense).logit(*joined(of_context), *joined(of_candidates))
    variance = graph.total([np.float32(clicks.priors.common), *(each.variance for each in of_context + of_candidates)])
    return graph.chance(logit, MAX_LOGIT), graph.Sqrt(variance)
