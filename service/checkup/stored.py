"""What a store holds that bears on a start: a stored model's own settings, and the operator's orders."""

from contextlib import suppress

from onnstream.model.errors import Failure
from onnstream.model.snapshot.stored_settings import settings_to_learn_with
from onnstream.service.config import Config
from onnstream.stream.store.errors import DamagedOrder
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.store import Store


def as_stored(config: Config) -> Config:
    """The configuration as a learner would take it, with the stored settings wherever the file is silent.

    A store that is out of reach, or whose model does not fit, changes nothing here: `check` reports it by itself.
    """
    with suppress(Failure):
        for checkpoint in Store(config.store.url).catalog().checkpoints()[:1]:
            features, model = settings_to_learn_with(checkpoint.definition, config.features, config.model)
            return config.model_copy(update={"declared_features": features, "model": model})
    return config


def require_whole_orders(url: str) -> None:
    """Those of each model, and the record of which is in service."""
    roster = Roster(url)
    found = [damage] if (damage := roster.damage()) else []
    for name in roster.names():
        store = roster.store_of(name)
        found += [f'model "{name}": {damage}' for damage in store.order_damage(store.catalog()).values()]
    if found:
        raise DamagedOrder(". ".join(found))
