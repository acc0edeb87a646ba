"""The models that `compare` is asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from model.errors import ConfigError
from model.settings import Architecture, ModelSettings
from service.config_keys import explain, parse_text, suggestion

ARCHITECTURES: tuple[str, ...] = get_args(Architecture)
_PRESETS: tuple[str, ...] = get_args(ModelSettings.model_fields["preset"].annotation)


class Variant(NamedTuple):
    name: str
    settings: ModelSettings


def parse_variants(base: ModelSettings, specs: Sequence[str], learning_rates: str | None) -> list[Variant]:
    """Each spec is words: architectures or presets, and `key=value` for any key of [model].

    Architectures or presets joined by commas give a model each, and so does each learning rate.
    """
    rates = [f"learning_rate={rate.strip()}" for rate in learning_rates.split(",")] if learning_rates else [""]
    names = []
    for spec in specs or [",".join(ARCHITECTURES)]:
        spellings = [""]
        for word in spec.split():
            choices = [word] if "=" in word else filter(None, word.split(","))
            spellings = [f"{before} {choice}" for choice in choices for before in spellings]
        names += [f"{spelling} {rate}".strip() for spelling in spellings for rate in rates]
    return [Variant(name or base.architecture, _settings(base, name)) for name in dict.fromkeys(names)]


def _settings(base: ModelSettings, name: str) -> ModelSettings:
    where = f'--model "{name}"'
    keys: dict[str, Any] = {}
    for word in name.split():
        key, is_pair, text = word.partition("=")
        if is_pair:
            keys[key] = parse_text(text, ModelSettings, [key], where)
        elif word in ARCHITECTURES + _PRESETS:
            keys["preset" if word in _PRESETS else "architecture"] = word
        else:
            raise ConfigError(f'{where}: "{word}" is no model. {suggestion(word, ARCHITECTURES + _PRESETS)}')
    # A preset named here starts afresh, or the configured one's sizes would override it.
    inherited = {"seed": base.seed} if "preset" in keys else base.model_dump(exclude_unset=True)
    try:
        return ModelSettings.model_validate(inherited | keys)
    except ValidationError as error:
        raise ConfigError(f"{where}: {explain(error, ModelSettings)[1]}") from None
