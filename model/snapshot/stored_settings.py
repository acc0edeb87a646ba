"""The settings that a stored model goes on with: its own wherever the configuration is silent."""

from typing import Any

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings
from onnstream.model.snapshot.definition import Section, read_definition

_SHAPING_KEYS = (
    "architecture",
    "operations",
    "embedding_dim",
    "hidden",
    "norm",
    "linear_term",
    "product_term",
    "optimizer",
)
_KINDS = ("categorical", "numeric", "scaled", "multi_valued")
_SPELLING_KEYS = ("spelling", "timezone")  # the other keys of [features] describe the events, and not the model


def settings_to_learn_with(
    definition: dict[str, Any], features: FeatureSettings, model: ModelSettings
) -> tuple[FeatureSettings, ModelSettings]:
    """From a checkpoint's definition and the configuration. Refuses a change that the checkpoint cannot follow."""
    stored_features, stored = read_definition(definition)
    features = _kept_where_silent(features, {key: value for key, value in stored_features if key in _SPELLING_KEYS})
    if "preset" in model.model_fields_set and model.preset != stored.settings.preset:  # it speaks for all its keys
        model = _kept_where_silent(model, {"seed": stored.settings.seed})
    else:
        model = _kept_where_silent(model, dict(stored.settings) | _sizes_of(stored.settings, set(features.inputs)))
    require_fit(stored_features, stored, features, Layout(features.inputs, model))
    return features, model


def conversions_to_learn_with(definition: dict[str, Any], configured: Section) -> Section:
    return _kept_where_silent(configured, definition.get("conversions", {}))


def _kept_where_silent(configured: Section, stored: dict[str, Any]) -> Section:
    return configured.model_copy(update={key: stored[key] for key in stored.keys() - configured.model_fields_set})


def _sizes_of(model: ModelSettings, fields: set[str]) -> dict[str, Any]:
    """Without those of retired fields."""
    return {
        "field_dims": {field: size for field, size in model.field_dims.items() if field in fields},
        "pair_dims": tuple(pair for pair in model.pair_dims if fields.issuperset(pair[:2])),
    }


def _kind_of(field: str, features: FeatureSettings) -> str:
    return next((kind for kind in _KINDS if field in getattr(features, kind)), "history")


def require_same(what: str, old: object, new: object) -> None:
    if old != new:
        old, new = (list(value) if isinstance(value, tuple) else value for value in (old, new))
        raise ConfigError(
            f"{what} is {new!r}, but {old!r} in the store's checkpoint, and that can't be carried over. "
            "Set it back, or start a new model in another store."
        )


def require_fit(old_features: FeatureSettings, old: Layout, features: FeatureSettings, new: Layout) -> None:
    for key in _SHAPING_KEYS:
        require_same(f"[model] {key}", getattr(old.settings, key), getattr(new.settings, key))
    if (old_features.label is None) != (features.label is None):
        require_same("[features] label", old_features.label, features.label)
    kept = [field for field in new.fields if field in old.fields]
    if not kept:
        require_same("the list of fields under [features]", old.fields, new.fields)
    require_same("[features] spelling", old_features.spelling, features.spelling)
    if any(field.startswith(("hour(", "weekday(")) for field in kept):
        require_same("[features] timezone", old_features.timezone, features.timezone)
    for field in kept:
        kinds = (_kind_of(field, of) for of in (old_features, features))
        require_same(f'[features] the kind of "{field}"', *kinds)
        require_same(f'[features] edges of "{field}"', old_features.edges.get(field, ()), features.edges.get(field, ()))
        for partner in kept:
            what = f'[model] the size of the embedding of "{field}" for "{partner}"'
            require_same(what, old.dim(field, partner), new.dim(field, partner))
    require_same("[model] the common divisor of the embeddings' sizes", old.vector_size, new.vector_size)
