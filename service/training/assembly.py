"""Puts a trainer together from the configuration."""

from onnstream.model.learner import Learner
from onnstream.model.ranks.learner import start_learner
from onnstream.model.ranks.team import Team
from onnstream.service.config import Config
from onnstream.stream.trainer import OnScored, Trainer


def trainer_for(config: Config, on_scored: OnScored | None = None, team: Team | None = None) -> Trainer:
    settings = config.features, config.model, config.table, config.learn, config.conversions
    learner = start_learner(team, *settings) if team else Learner(*settings)
    return Trainer(learner, config.sampling, config.guard, config.monitor, on_scored, config.conversions)
