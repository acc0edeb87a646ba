"""Puts a model's parts together as one graph, with the metadata that tells a bidder how to feed it."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from onnx import numpy_helper

from onnstream.model.conversions.served import ServedConversions
from onnstream.model.errors import Failure
from onnstream.model.export.clicks import click_outputs, click_terms
from onnstream.model.export.conversions import conversion_outputs
from onnstream.model.export.fields import SideFields
from onnstream.model.export.graph import Graph, OnnxFiles
from onnstream.model.export.recent import with_recent_ids
from onnstream.model.export.sides import CANDIDATES, sides_of
from onnstream.model.export.vectors import vectors_of
from onnstream.model.scorer import ModelScorer
from onnstream.model.state import SPREAD_NAMES


class Export(NamedTuple):
    files: OnnxFiles
    vectors: dict[str, Any]
    ids: int


def export_model(
    scorer: ModelScorer, candidate_fields: Collection[str], most_ids: int | None, facts: dict[str, Any], data_name: str
) -> Export:
    """At least one field must be the candidates'. `facts` join the metadata, and external data is in `data_name`."""
    _require_exportable(scorer)
    graph, features, sides = Graph(), scorer.features, sides_of(scorer.features, candidate_fields)
    fields = [SideFields(graph, side) for side in sides]
    terms = {
        output: [
            own.for_conversions() if isinstance(model, ServedConversions) else click_terms(own, model) for own in fields
        ]
        for output, model in scorer.models.items()
        if output not in scorer.unfit
    }
    if most_ids is not None:
        fixed_keys = np.unique(np.concatenate([keys for own in fields for keys in own.fixed_keys]).view(np.uint64))
        scorer = with_recent_ids(scorer, most_ids, fixed_keys)
    for output, model in scorer.models.items():
        if output in scorer.unfit:
            nan = numpy_helper.from_array(np.full(1, np.nan, np.float32))
            score = spread = graph.ConstantOfShape(graph.Shape(CANDIDATES, end=1), value=nan)
        elif isinstance(model, ServedConversions):
            score, spread = conversion_outputs(graph, model, features.fields, [*terms[output][0], *terms[output][1]])
        else:
            score, spread = click_outputs(graph, model, features, *terms[output])
        graph.output(output, score, CANDIDATES)
        graph.output(SPREAD_NAMES[output], spread, CANDIDATES)

    metadata = facts | sides[0].field_names() | sides[1].field_names()
    metadata |= {"spelling": features.spelling, "timezone": features.timezone, "unfit": scorer.unfit}
    vectors = metadata | vectors_of(scorer, *sides)
    as_json = {
        key: json.dumps(value, separators=(",", ":")) for key, value in (metadata | {"vectors": vectors}).items()
    }
    return Export(graph.files(as_json, data_name), vectors, scorer.ids)


def _require_exportable(scorer: ModelScorer) -> None:
    settings = scorer.settings
    obstacles = {
        f'architecture = "{settings.architecture}"': settings.architecture != "onn",
        f"operations = {json.dumps(settings.operations)}": settings.operations != ("inner",),
        "field_dims": settings.field_dims,
        "pair_dims": settings.pair_dims,
    }
    if "ctr" in scorer.outputs and (found := [name for name, is_set in obstacles.items() if is_set]):
        raise Failure(
            f"a model with [model] {found[0]} cannot be exported. Only onn with inner products and one size of "
            "embedding can, as in every preset. Score this one with `serve` or onnstream.Scorer"
        )
