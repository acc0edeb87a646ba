"""Finds the models that have the field, and gives each its order."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from onnstream.model.encoding import paths
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.snapshot.definition import read_definition
from onnstream.model.state import Erasure
from onnstream.model.table.forgotten import keys_of_texts
from onnstream.service.config import Config
from onnstream.stream.clock import FAR_SECONDS
from onnstream.stream.files.names import nearest
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.store import Store


class StoredModel(NamedTuple):
    name: str
    store: Store
    catalog: Catalog
    features: FeatureSettings  # of its newest snapshot that has the field, or else of its newest
    is_one_of_several: bool


def models_with(config: Config, field: str, name: str | None) -> tuple[list[StoredModel], list[str]]:
    """Those that can forget values of the field, and a word on each other one that may know them."""
    roster, models, notes = Roster(config.store.url), list[StoredModel](), list[str]()
    for each in [name] if name else roster.names():
        catalog = (store := roster.require(each)).catalog()
        if catalog.manifests:
            models.append(StoredModel(each, store, catalog, _features_with(field, catalog), len(roster.names()) > 1))
        elif catalog.unreadable:
            raise Failure(f'model "{each}": {next(iter(catalog.unreadable.values()))}. Name the others with --name')
        elif len(roster.names()) > 1 and (name or store.read_status()):
            notes.append(f"{each}: it has no snapshot yet, so it got no order. Run this again once it has one.")
    if not models:
        raise Failure(f"the store {config.store.url} has no snapshot yet, so there is nothing to forget")
    refusals = {model.name: why for model in models if (why := _refusal(field, model.features))}
    if able := [model for model in models if field in model.features.fields and model.name not in refusals]:
        return able, notes + [f"{each}: it got no order, since {why}." for each, why in refusals.items()]
    # It is not repeated, as it may be a value that was given in the field's place.
    choices = sorted({each for m in models for each in m.features.fields if not _refusal(each, m.features)})
    why = next(iter(refusals.values()), "no model has a field of that name")
    if not refusals and (meant := nearest(field, choices)):
        raise ConfigError(f"{why}. Did you mean {json.dumps(meant)}?")
    raise ConfigError(f"{why}. Values can be forgotten in: {', '.join(choices) or 'no field'}")


def give_order(config: Config, model: StoredModel, field: str, values: Sequence[str]) -> str:
    """Gives its name."""
    keys = keys_of_texts(model.features, field, values)
    return model.store.erasures.add(Erasure(field, time.time() + _clock_lead(config, model.catalog), keys))


def _clock_lead(config: Config, catalog: Catalog) -> float:
    """How far the events' clock is ahead of ours, as where local times are read as UTC. The join hides some of it."""
    *earlier, latest = ((each.traffic.event_time or 0.0) - each.created for each in catalog.manifests.values())
    lead = max([latest, *(each for each in earlier if each < FAR_SECONDS)])  # strays may once have moved it further
    return lead + config.join_window_seconds if lead > 0 else 0.0


def _features_with(field: str, catalog: Catalog) -> FeatureSettings:
    """A field that was retired is still in older checkpoints, and a rewind may bring it back."""
    definitions = [manifest.definition for manifest in reversed(catalog.manifests.values())]
    return read_definition(next((each for each in definitions if field in each["layout"]["row"]), definitions[0]))[0]


def _refusal(field: str, features: FeatureSettings) -> str | None:
    if field in features.history_entries:
        return f"{json.dumps(field)} is an entry of history, whose counts go with the values of its fields"
    if field in features.fields and paths.function_of(field):
        return f"{json.dumps(field)} is worked out from the time, so none of its rows is one person's"
    if field in features.numeric + features.scaled:
        return f"{json.dumps(field)} is learned as an amount, so many values share each of its rows"
    return None
