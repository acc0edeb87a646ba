"""The models that `compare` is asked for."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import Field, TypeAdapter, ValidationError

from onnstream.model.errors import ConfigError
from onnstream.model.settings import Architecture, ModelSettings, Settings
from onnstream.service.config import Config
from onnstream.service.config_keys import (
    explain,
    keys_of,
    parse_text,
    split_at_commas,
    suggestion,
    with_choices_respelt,
)

ARCHITECTURES: tuple[str, ...] = get_args(Architecture)
_PRESETS: tuple[str, ...] = get_args(ModelSettings.model_fields["preset"].annotation)
_VARIED_SECTIONS = (
    "features",
    "files",
    "limits",
    "model",
    "table",
    "learn",
    "conversions",
    "sampling",
    "guard",
    "monitor",
)
_FIELD_OF = {"features": "declared_features"}
_DELAYS_OF_HISTORY = (("store", "every_seconds"), ("join", "window_seconds"))
_MOST_VARIANTS = 200


class Variant(NamedTuple):
    name: str
    config: Config

    def lines_to_paste(self, base: Config) -> str:
        """The keys in which it differs from the configuration, as TOML."""
        lines = []
        for name in _VARIED_SECTIONS:
            ours, theirs = (_section(config, name) for config in (self.config, base))
            if not (ours and theirs):
                continue
            values, before = ours.model_dump(mode="json", exclude_unset=True), theirs.model_dump(mode="json")
            if keys := [
                key for key, value in values.items() if value != before[key] or (name, key) == ("model", "preset")
            ]:
                lines += [f"[{name}]", *(f"{key} = {_as_toml(values[key])}" for key in keys)]
        return "\n".join(lines)


def parse_variants(
    base: Config, specs: Sequence[str], learning_rates: str | None, varied: Sequence[str] = ()
) -> list[Variant]:
    """Each of `varied` is `section.key=A,B`, and every combination of their values is tried with every model."""
    models = _parse_models(base.model, specs or ([""] if varied else []), learning_rates)
    variants = [Variant(name, base.model_copy(update={"model": settings})) for name, settings in models]
    for text in varied:
        section, key, values = _parse_varied(base, text)
        variants = [_with_key(variant, section, key, value) for variant in variants for value in values]
    if len(variants) > _MOST_VARIANTS:
        raise ConfigError(
            f"that makes {len(variants):,} models, and `compare` takes {_MOST_VARIANTS}. Vary fewer values"
        )
    for name, config in variants:
        if config.declared_features:
            config.require_times_for_history()
            if (count := len(config.features.inputs)) > config.limits.fields:
                raise ConfigError(f"{name} has {count} fields, and [limits] fields allows {config.limits.fields}")
    return variants


def _parse_varied(base: Config, text: str) -> tuple[str, str, list[str]]:
    name, _, values = text.partition("=")
    section, _, key = name.strip().lower().rpartition(".")
    known = [f"{each}.{own}" for each in _VARIED_SECTIONS if _section(base, each) for own in keys_of(Config, [each])]
    if len(fitting := [each for each in known if each == f"{section or each.partition('.')[0]}.{key}"]) != 1:
        if (section, key) in _DELAYS_OF_HISTORY and base.features.history:
            raise ConfigError(
                f'--vary "{text}": in files, that only adds to the delay of history. Vary features.label_delay_seconds'
            )
        if key in keys_of(Config, [section]):
            raise ConfigError(
                f'--vary "{text}": [{section}] is not set, or has no say in what a model learns from files'
            )
        raise ConfigError(f'--vary "{text}": "{name}" is not one key. {suggestion(name, fitting or known)}')
    if not (choices := split_at_commas(values, f'--vary "{text}"')):
        raise ConfigError(f'--vary "{text}": give the values to try, as table.admit_after=1,2')
    section, _, key = fitting[0].partition(".")
    return section, key, list(dict.fromkeys(choices))


def _with_key(variant: Variant, section: str, key: str, text: str) -> Variant:
    where, before = f'--vary "{section}.{key}={text}"', _section(variant.config, section)
    assert before
    given = before.model_dump(exclude_unset=True) | {key: parse_text(text, Config, (section, key), where)}
    try:
        settings = type(before).model_validate(with_choices_respelt(given, type(before)))
    except ValidationError as error:
        raise ConfigError(f"{where}: {explain(error, type(before))[1]}") from None
    config = variant.config.model_copy(update={_FIELD_OF.get(section, section): settings})
    return Variant(f"{variant.name} {section}.{key}={text}", config)


def _section(config: Config, name: str) -> Settings | None:
    return getattr(config, _FIELD_OF.get(name, name))


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _parse_models(
    base: ModelSettings, specs: Sequence[str], learning_rates: str | None
) -> list[tuple[str, ModelSettings]]:
    """Each spec is words: architectures or presets, and `key=value` for any key of [model].

    Architectures or presets joined by commas give a model each, and so does each learning rate.
    """
    names: list[str] = []
    for spec in specs or [",".join(ARCHITECTURES)]:
        spellings = [""]
        for word in spec.split():
            choices = [word] if "=" in word else word.split(",")
            spellings = [f"{before} {choice}" for choice in choices for before in spellings]
        names += map(str.strip, spellings)
    models = [(name or base.architecture, _settings(base, name)) for name in dict.fromkeys(names)]
    if not learning_rates:
        return models
    return [_at_rate(*model, rate) for model in models for rate in _parse_rates(learning_rates)]


def _parse_rates(text: str) -> list[float]:
    try:
        return TypeAdapter(list[Annotated[float, Field(gt=0, le=10)]]).validate_python(text.split(","))
    except ValidationError:
        raise ConfigError(f'--learning-rates "{text}": give numbers above 0 and up to 10, as 0.0003,0.001') from None


def _at_rate(name: str, settings: ModelSettings, rate: float) -> tuple[str, ModelSettings]:
    """The table's rates move in proportion, or a model with no layers would be the same at every rate."""
    ratio = rate / settings.learning_rate
    rates = {
        "learning_rate": rate,
        "embedding_rate": settings.embedding_rate * ratio,
        "linear_rate": settings.linear_rate * ratio,
    }
    return f"{name} at {rate:g}", settings.model_copy(update=rates)


def _settings(base: ModelSettings, name: str) -> ModelSettings:
    where = f'--model "{name}"'
    keys: dict[str, Any] = {}
    for word in name.split():
        key, is_pair, text = word.partition("=")
        if is_pair:
            keys[key] = parse_text(text, ModelSettings, [key], where)
        elif (word := word.lower()) in ARCHITECTURES + _PRESETS:
            keys["preset" if word in _PRESETS else "architecture"] = word
        else:
            raise ConfigError(f'{where}: "{word}" is no model. {suggestion(word, ARCHITECTURES + _PRESETS)}')
    # A preset named here starts afresh, or the configured one's sizes would override it.
    inherited = {"seed": base.seed} if "preset" in keys else base.model_dump(exclude_unset=True)
    try:
        return ModelSettings.model_validate(inherited | with_choices_respelt(keys, ModelSettings))
    except ValidationError as error:
        raise ConfigError(f"{where}: {explain(error, ModelSettings)[1]}") from None
