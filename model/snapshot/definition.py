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


def define(
    features: FeatureSettings, layout: Layout, conversions: ConversionModelSettings | None = None
) -> dict[str, Any]:
    return {
        "hash": HASH,
        "features": features.model_dump(mode="json"),
        "model": layout.settings.model_dump(mode="json"),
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
    return features, Layout(features.inputs, _read_section(definition, "model", ModelSettings))


def _read_section(definition: dict[str, Any], name: str, kind: type[Section]) -> Section:
    try:
        return kind.model_validate(definition[name])
    except ValidationError as error:
        keys = ", ".join(sorted({str(fault["loc"][0]) if fault["loc"] else "settings" for fault in error.errors()}))
        raise Failure(
            f"this release cannot read the snapshot's [{name}] {keys}. Upgrade to the release that wrote it"
        ) from None
