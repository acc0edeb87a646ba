"""`onnstream learn`"""

import threading
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from model.errors import Failure
from service.commands.options import ConfigOption, NameOption
from service.config import DEFAULT_CONFIG, Config, load_config
from service.progress import Progress
from service.stopping import stop_on_signals
from service.training.launching import ranks_for
from stream.store.settings import MAIN

if TYPE_CHECKING:
    from model.ranks.team import Team


def learn(
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: NameOption = MAIN,
    stop_at_end: Annotated[bool, typer.Option("--stop-at-end", help="Stop at the end that the topic has now.")] = False,
) -> None:
    """Learn from the topic and write snapshots.

    Resumes from the latest checkpoint, and writes one when it stops.

    Example: onnstream learn --stop-at-end
    """
    config = load_config(config_path).named(name)
    with stop_on_signals() as stopping, ranks_for(config.learn) as team:
        follow_topic(config, stopping, stop_at_end=stop_at_end, team=team)


def follow_topic(
    config: Config, stopping: threading.Event, stop_at_end: bool = False, team: "Team | None" = None
) -> None:
    from service.metrics.learner import serve_learner_metrics
    from service.training.assembly import trainer_for
    from stream.kafka.opening import open_source
    from stream.loop import Loop
    from stream.publishing.publisher import Publisher

    config, progress = config.for_resuming(), Progress("learn")

    def show_progress(*_: object) -> None:
        status = loop.status()
        progress.show(status.events, status.quality.recent.logloss, status.source.fraction_read)

    loop = Loop(trainer_for(config, show_progress, team))
    publisher = Publisher(config.store, loop.trainer)
    config.enrol()
    source = open_source(
        config.kafka,
        config.join,
        config.features,
        config.limits,
        conversions=config.conversions,
        carried=config.monitor.fields,
        position=publisher.position,
        event_time=loop.trainer.guard.watch.event_time(),
        stop_at_end=stop_at_end,
        stopping=stopping,
    )
    loop.refresh_status(source, publisher)  # so that no scrape sees a resumed learner's counters at zero
    metrics = serve_learner_metrics(config.learn.metrics_host, config.learn.metrics_port, loop.status, config.name)
    with closing(source), metrics, progress:
        loop.run(source, stopping, publisher)
    totals = loop.status().totals
    if stop_at_end and totals.rejected and not (totals.scored.events or totals.learned_events or stopping.is_set()):
        raise Failure(f'nothing to learn from on "{config.kafka.topic}": every message was rejected; see above')
