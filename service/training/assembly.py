"""Puts a trainer together from the configuration."""

from model.learner import Learner
from model.ranks.learner import start_learner
from model.ranks.team import Team
from service.config import Config
from stream.trainer import OnScored, Trainer


def trainer_for(config: Config, on_scored: OnScored | None = None, team: Team | None = None) -> Trainer:
    settings = config.features, config.model, config.table, config.learn, config.conversions
    learner = start_learner(team, *settings) if team else Learner(*settings)
    return Trainer(learner, config.sampling, config.guard, config.monitor, on_scored, config.conversions)
