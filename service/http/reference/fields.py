"""The schema of `features` and of a candidate: the model's fields, and the values that each takes."""

from typing import Any

from onnstream.model.encoding.paths import argument_of, function_of, is_path
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.encoding.values import MAX_SCALE

ABOUT_VALUES = (
    "A field that is absent, null or empty is missing: it takes its default where it has one, and is otherwise scored "
    "as the events that lacked it were. A value that the model does not know, because it is new, rare or misspelt, is "
    "no error: all such values of a field score alike. A name that the model lacks is ignored."
)
_DIGITS = r"[-+]?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE](-[0-9]+|\+?[01]?[0-9]))?"
_SINGLE = ["string", "number", "boolean", "null"]
_CATEGORY = {"type": _SINGLE, "description": 'A category. `7`, `7.0` and `"7"` are one value. Letter case counts.'}
_NUMBER = {
    "type": _SINGLE,
    "pattern": f"^ *({_DIGITS}|[Tt]rue|[Ff]alse|null|None|NaN|NA)? *$",
    "description": "A finite number, or text that holds one. Text that is no number gets a 422.",
}
_LIST = {
    "type": ["array", *_SINGLE],
    "items": {"type": _SINGLE},
    "description": "A list of categories, or text such as `a|b`. An empty list is missing.",
}
_TIME = {
    "type": ["string", "number", "null"],
    "description": "A time, written as in the events: ISO 8601, or a count since 1970. If missing, the server's clock.",
}
_OF_A_TIME = "Worked out from its time, unless it is given here."
_NESTED = "It may be nested along this path, or stand under this flat key."


def event_schema(features: FeatureSettings | None, limits: LimitSettings) -> dict[str, Any]:
    schema = {"type": ["object", "null"], "maxProperties": limits.fields, "additionalProperties": True}
    if not features:
        return schema
    kinds: dict[str, dict[str, Any]] = {
        **dict.fromkeys(features.categorical, _CATEGORY),
        **dict.fromkeys(features.numeric, _NUMBER),
        **dict.fromkeys(features.scaled, _NUMBER | {"minimum": -MAX_SCALE, "maximum": MAX_SCALE}),
        **dict.fromkeys(features.multi_valued, _LIST),
        **dict.fromkeys(filter(None, map(argument_of, features.fields)), _TIME),
    }
    return schema | {"properties": {name: _described(name, kind, features) for name, kind in kinds.items()}}


def _described(name: str, kind: dict[str, Any], features: FeatureSettings) -> dict[str, Any]:
    """Descriptions are shown as Markdown, so none holds a user's text."""
    note = _OF_A_TIME if function_of(name) else _NESTED if is_path(name) else ""
    default = {"default": features.defaults[name]} if name in features.defaults else {}
    return kind | default | {"description": f"{kind['description']} {note}".strip()}
