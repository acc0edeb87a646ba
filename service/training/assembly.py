"""Puts a trainer together from the configuration."""

from functools import partial

from onnstream.model.engine import OneDevice
from onnstream.model.learner import Learner
from onnstream.model.ranks.engine import start_ranks
from onnstream.model.ranks.team import Team
from onnstream.service.config import Config
from onnstream.stream.trainer import OnScored, Trainer


def trainer_for(config: Config, on_scored: OnScored | None = None, team: Team | None = None) -> Trainer:
    settings = config.features, config.model, config.table, config.learn, config.conversions
    learner = Learner(*settings, partial(start_ranks, team) if team else OneDevice)
    return Trainer(learner, config.sampling, config.guard, config.monitor, on_scored, config.conversions)
