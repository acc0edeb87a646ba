"""What a command takes from the store that its configuration names: one of its models, and that model's settings."""

from contextlib import suppress
from typing import Any, NamedTuple

from onnstream.model.errors import Failure
from onnstream.model.snapshot.stored_settings import conversions_to_learn_with, settings_to_learn_with
from onnstream.service.config import Config
from onnstream.stream.store.errors import DamagedOrder
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.store import Store


class ChosenModel(NamedTuple):
    """The model that a command acts on, with the words that keep it apart from the store's others."""

    name: str
    store: Store
    others: tuple[str, ...]
    serving: str | None  # None where the record of that is damaged

    @property
    def of_it(self) -> str:
        return f' of "{self.name}"' if self.others else ""

    @property
    def option(self) -> str:
        return f" --name {self.name}" if self.others else ""

    @property
    def not_in_service(self) -> str | None:
        if self.serving == self.name:
            return None
        instead = f'"{self.serving}" is' if self.serving else "the record of which is has been damaged"
        return f'"{self.name}" is not in service: {instead}. So only requests that name "{self.name}" are affected.'


def chosen_model(config: Config, name: str | None) -> ChosenModel:
    """With no name, the one in service."""
    roster, serving = Roster(config.store.url), None
    with suppress(*[DamagedOrder] if name else []):
        serving = roster.read().serving
    chosen = name or serving or MAIN
    return ChosenModel(
        chosen, roster.require(chosen), tuple(each for each in roster.names() if each != chosen), serving
    )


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


def as_stored(config: Config, name: str | None = MAIN) -> Config:
    """The configuration as a learner would take it, for a command that only reads events.

    A store that is out of reach, or whose model does not fit, changes nothing here: `check` reports it by itself.
    """
    with suppress(Failure):
        for checkpoint in existing_store(config, name).catalog().checkpoints()[:1]:
            return with_stored_settings(config, checkpoint.definition)
    return config
