"""Puts a trainer and its publisher together, from the configuration and for one of the store's models."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from onnstream.model.engine import OneDevice
from onnstream.model.learner import ModelLearner
from onnstream.model.ranks.engine import start_ranks
from onnstream.model.ranks.team import Team
from onnstream.service.config import DEFAULT_CONFIG, Config
from onnstream.service.stored import with_stored_settings
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.publishing.resuming import Tip, definition_to_resume
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import MAIN, url_of_model
from onnstream.stream.store.store import Store
from onnstream.stream.trainer import OnScored, Trainer


def config_to_resume(config: Config, name: str) -> Config:
    """With the settings of the checkpoint that a learner would start from, wherever the configuration is silent."""
    config.require_features()
    definition = definition_to_resume(Store(url_of_model(config.store.url, name)))
    return with_stored_settings(config, definition) if definition else config


def trainer_for(config: Config, on_scored: OnScored | None = None, team: Team | None = None) -> Trainer:
    settings = config.features, config.model, config.table, config.learn, config.conversions
    learner = ModelLearner(*settings, partial(start_ranks, team) if team else OneDevice)
    delays = config.store.every_seconds, config.join_window_seconds
    return Trainer(learner, config.sampling, config.guard, config.monitor, on_scored, config.conversions, *delays)


@contextmanager
def publisher_for(
    config: Config,
    name: str,
    trainer: Trainer,
    *,
    periodic: bool = True,
    may_resume: bool = True,
    ahead_of: Sequence[Tip] | None = None,
) -> Iterator[Publisher]:
    """Holds the model's lease, and lists a new name in the store."""
    settings = config.store.model_copy(update={"url": url_of_model(config.store.url, name)})
    file = str(config.path) if config.path != DEFAULT_CONFIG and config.path.is_file() else None
    with Publisher(
        settings, trainer, periodic=periodic, may_resume=may_resume, ahead_of=ahead_of, config_file=file
    ) as publisher:
        if name != MAIN:
            Roster(config.store.url).add(name)
        yield publisher
