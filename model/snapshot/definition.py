"""How a snapshot describes its model, so that a server needs nothing else."""

from typing import Any

from model.encoding.keys import HASH
from model.encoding.settings import FeatureSettings
from model.errors import Failure
from model.network.layout import Layout
from model.settings import ModelSettings


def define(features: FeatureSettings, layout: Layout) -> dict[str, Any]:
    return {
        "hash": HASH,
        "features": features.model_dump(mode="json"),
        "model": layout.settings.model_dump(mode="json"),
        "layout": layout.describe(),
    }


def read_definition(definition: dict[str, Any]) -> tuple[FeatureSettings, Layout]:
    if definition["hash"] != HASH:
        raise Failure(
            f"the snapshot's keys were made with {definition['hash']}, and this release makes them with {HASH}"
        )
    features = FeatureSettings.model_validate(definition["features"])
    return features, Layout(features.fields, ModelSettings.model_validate(definition["model"]))
