"""What a command takes from the store that its configuration names: one of its models, and that model's settings."""

from contextlib import suppress
from typing import Any

from onnstream.model.errors import Failure
from onnstream.model.snapshot.stored_settings import conversions_to_learn_with, settings_to_learn_with
from onnstream.service.config import Config
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.store import Store


def existing_store(config: Config, name: str | None) -> Store:
    """That of a model which the store must have. With no name, that of the one in service."""
    if name == MAIN:
        return Store(config.store.url)
    roster = Roster(config.store.url)
    return roster.require(name or roster.read().serving)


def with_stored_settings(config: Config, definition: dict[str, Any]) -> Config:
    """With a checkpoint's own settings wherever the configuration is silent. Refuses a change that it cannot follow."""
    features, model = settings_to_learn_with(definition, config.features, config.model)
    conversions = config.conversions and conversions_to_learn_with(definition, config.conversions)
    return config.model_copy(update={"declared_features": features, "model": model, "conversions": conversions})


def as_stored(config: Config, name: str = MAIN) -> Config:
    """The configuration as a learner would take it, for a command that only reads events.

    A store that is out of reach, or whose model does not fit, changes nothing here: `check` reports it by itself.
    """
    with suppress(Failure):
        for checkpoint in existing_store(config, name).catalog().checkpoints()[:1]:
            return with_stored_settings(config, checkpoint.definition)
    return config
