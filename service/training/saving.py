"""The store's part in `train --save` and `--resume`."""

import logging
from datetime import UTC, datetime, timedelta

from model.errors import ConfigError
from service.training.trial import Trial
from stream.store.publisher import Publisher
from stream.store.store import Store

log = logging.getLogger(__name__)


def attach_store(trial: Trial, *, resume: bool) -> Publisher:
    """Loads the latest checkpoint into the trial's learner, if there is one and `resume` allows it."""
    settings = trial.plan.config.store
    if not resume and Store(settings.url).catalog().checkpoints():
        raise ConfigError(
            f"{settings.url} already holds a checkpoint. Go on from it with --resume, or change [store] url"
        )
    return Publisher(settings, trial.loop.trainer, periodic=False)


def log_where_to_go_on(trial: Trial) -> None:
    """Kafka finds a start by whole milliseconds."""
    if trial.card.latest_time is not None and trial.plan.holdout_from is None:
        start = datetime.fromtimestamp(0, UTC) + timedelta(seconds=trial.card.latest_time, milliseconds=1)
        log.info(
            'for `learn` to go on after these rows, set [kafka] start = "%s"', start.isoformat("T", "milliseconds")
        )
