"""The configuration as a learner would take it, with a stored model's own settings wherever the file is silent."""

from contextlib import suppress

from model.errors import Failure
from model.snapshot.stored_settings import settings_to_learn_with
from service.config import Config
from stream.store.store import Store


def as_stored(config: Config) -> Config:
    """A store that is out of reach, or whose model does not fit, changes nothing here: `check` reports it by itself."""
    with suppress(Failure):
        for checkpoint in Store(config.store.url).catalog().checkpoints()[:1]:
            features, model = settings_to_learn_with(checkpoint.definition, config.features, config.model)
            return config.model_copy(update={"declared_features": features, "model": model})
    return config
