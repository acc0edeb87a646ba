"""How a snapshot describes its model, so that a server needs nothing else."""

from typing import Any, TypeVar

from pydantic import ValidationError

from onnstream.model.encoding.keys import HASH
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ConversionModelSettings, ModelSettings, Settings
from onnstream.model.state import Output

Section = TypeVar("Section", bound=Settings)

# No score depends on these. A definition lists them, so that an earlier release can pass over those it doesn't know.
_FOR_LEARNING_ONLY = {
    "features": ["weight", "logged_ctr"],
    "model": [
        *("preset", "dropout", "bias_drift", "optimizer", "learning_rate", "embedding_rate", "fields_power"),
        *("linear_rate", "embedding_damping", "linear_damping", "adaptation", "inherit_embeddings", "seed"),
        "product_share",  # the snapshot's weights hold the one in force
    ],
}
# What a definition means by lacking a key, where that is not today's default. For [model], its preset says so.
_BEFORE_THE_KEY = {"features": {"spelling": 1}}


def define(
    features: FeatureSettings, layout: Layout, conversions: ConversionModelSettings | None = None
) -> dict[str, Any]:
    return {
        "hash": HASH,
        "features": features.model_dump(mode="json"),
        "model": layout.settings.model_dump(mode="json"),
        "for_learning_only": _FOR_LEARNING_ONLY,
        "layout": layout.describe(),
    } | ({"conversions": {"window_seconds": conversions.window_seconds}} if conversions else {})


def outputs_of(definition: dict[str, Any]) -> tuple[Output, ...]:
    """The scores that the model gives. Where every event is a click, it has no label and no `ctr`."""
    gives: dict[Output, bool] = {"ctr": definition["features"]["label"] is not None, "cvr": "conversions" in definition}
    return tuple(output for output, is_given in gives.items() if is_given)


def read_definition(definition: dict[str, Any]) -> tuple[FeatureSettings, Layout]:
    if definition["hash"] != HASH:
        raise Failure(
            f"the snapshot's keys were made with {definition['hash']}, and this release makes them with {HASH}"
        )
    features = _read_section(definition, "features", FeatureSettings)
    return features, Layout(features.fields, _read_section(definition, "model", ModelSettings))


def _read_section(definition: dict[str, Any], name: str, kind: type[Section]) -> Section:
    implied = {key: value for key, value in _BEFORE_THE_KEY.get(name, {}).items() if key in kind.model_fields}
    stored = implied | definition[name]
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        unknown = {str(fault["loc"][0]) if fault["loc"] else "settings" for fault in error.errors()}
    if needed := unknown - set(definition.get("for_learning_only", {}).get(name, ())):
        raise Failure(
            f"the snapshot's scores depend on [{name}] {', '.join(sorted(needed))}, which this release cannot read. "
            "Upgrade to the release that wrote it"
        )
    return kind.model_validate({key: value for key, value in stored.items() if key not in unknown})
