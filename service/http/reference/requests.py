"""The schemas of the POST routes' bodies, for the model in service."""

from collections.abc import Sequence
from typing import Any

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.service.http.explaining import most_candidates
from onnstream.service.http.reference.examples import example_batch, example_choice, example_request
from onnstream.service.http.reference.fields import ABOUT_VALUES, event_schema
from onnstream.stream.status import Suggested

Schema = dict[str, Any]


def request_bodies(
    features: FeatureSettings | None, suggested: Suggested, limits: LimitSettings, names: Sequence[str]
) -> dict[str, Schema]:
    """By path. `names` are those of `[serve] models`."""
    event, most, few = event_schema(features, limits), limits.candidates, most_candidates(features, limits)
    to_predict, to_choose = _predict_schema(event, most, names), _choose_schema(event, most, names)
    request = example_request(features, suggested, most)
    choice = example_choice(request)
    about = (
        f"The example has the fields of the model in service, with common values where it has any. {ABOUT_VALUES}"
        if features
        else "The example has no fields until there is a model. Load this page again then."
    )
    limit = f"This model takes {few} candidate{'s' * (few > 1)} here. One with more fields takes fewer."
    return {
        "/predict": _body(to_predict, request, about),
        "/predict/batch": _body(_batch_schema(to_predict), example_batch(request, most), about),
        "/choose": _body(to_choose, choice, about),
        "/choose/batch": _body(_batch_schema(to_choose), example_batch(choice, most), about),
        "/explain": _body(
            _query_schema(event, few, names),
            example_request(features, suggested, few),
            f"{limit}\n\n{about}" if features else about,
        ),
    }


def _body(schema: Schema, example: dict[str, Any], description: str) -> Schema:
    content = {"schema": schema | {"examples": [example]}, "example": example}
    return {"required": True, "description": description, "content": {"application/json": content}}


def _query_schema(event: Schema, most: int, names: Sequence[str]) -> Schema:
    return {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "features": event | {"description": f"Values by field name, shared by all the candidates. {ABOUT_VALUES}"},
            "candidates": {
                "type": ["array", "null"],
                "items": event,
                "maxItems": most,
                "description": "A candidate's key replaces all that `features` has under that key, so its null makes "
                "the field missing. With no list, `features` is scored alone.",
            },
            "name": {
                "enum": [*names, None],
                "description": "One of `[serve] models`. With none, the model in service answers.",
            },
        },
    }


def _predict_schema(event: Schema, most: int, names: Sequence[str]) -> Schema:
    schema = _query_schema(event, most, names)
    schema["properties"]["spread"] = {"type": ["boolean", "null"], "description": "If true, each score's spread too."}
    return schema


def _choose_schema(event: Schema, most: int, names: Sequence[str]) -> Schema:
    schema = _query_schema(event, most, names)
    schema["properties"]["candidates"] |= {
        "type": "array",
        "minItems": 1,
        "description": "What there is to choose from. A candidate's key replaces all that `features` has under it.",
    }
    schema["properties"]["values"] = {
        "type": ["array", "null"],
        "items": {"type": "number", "minimum": 0},
        "description": "What a click on each candidate is worth, so exactly one for each. With no list, all are 1.",
    }
    schema["properties"]["seed"] = {
        "type": ["string", "integer", "null"],
        "description": "The same seed and version give the same choice, so give each auction its own. "
        "A whole number is the same as its digits. With none, the draw is fresh.",
    }
    return schema | {"required": ["candidates"]}


def _batch_schema(request: Schema) -> Schema:
    requests = {"type": ["array", "null"], "description": "The limits count over all of them together."}
    flag = {"description": "If true, a bad request gets an error in its place, and the others are scored."}
    batch = {"type": "object", "additionalProperties": False}
    whole = {"requests": requests | {"items": request}, "partial": flag | {"enum": [False, None]}}
    any_item = {"anyOf": [request, {"description": "Anything else gets an error in its place."}]}
    in_part = {"requests": requests | {"items": any_item}, "partial": flag | {"const": True}}
    return {
        "anyOf": [
            batch | {"title": "All or none", "required": ["requests"], "properties": whole},
            batch | {"title": "Partial", "required": ["requests", "partial"], "properties": in_part},
        ],
    }
