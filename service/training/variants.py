"""The models that `compare` is asked for."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import Field, TypeAdapter, ValidationError

from model.errors import ConfigError
from model.settings import Architecture, ModelSettings
from service.config_keys import explain, parse_text, suggestion, with_choices_respelt

ARCHITECTURES: tuple[str, ...] = get_args(Architecture)
_PRESETS: tuple[str, ...] = get_args(ModelSettings.model_fields["preset"].annotation)


class Variant(NamedTuple):
    name: str
    settings: ModelSettings


def parse_variants(base: ModelSettings, specs: Sequence[str], learning_rates: str | None) -> list[Variant]:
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
    variants = [Variant(name or base.architecture, _settings(base, name)) for name in dict.fromkeys(names)]
    if not learning_rates:
        return variants
    return [_at_rate(variant, rate) for variant in variants for rate in _parse_rates(learning_rates)]


def _parse_rates(text: str) -> list[float]:
    try:
        return TypeAdapter(list[Annotated[float, Field(gt=0, le=10)]]).validate_python(text.split(","))
    except ValidationError:
        raise ConfigError(f'--learning-rates "{text}": give numbers above 0 and up to 10, as 0.0003,0.001') from None


def _at_rate(variant: Variant, rate: float) -> Variant:
    """The table's rates move in proportion, or a model with no layers would be the same at every rate."""
    settings = variant.settings
    ratio = rate / settings.learning_rate
    rates = {
        "learning_rate": rate,
        "embedding_rate": settings.embedding_rate * ratio,
        "linear_rate": settings.linear_rate * ratio,
    }
    return Variant(f"{variant.name} at {rate:g}", settings.model_copy(update=rates))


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
