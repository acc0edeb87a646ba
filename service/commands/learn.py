"""`onnstream learn`"""

import gc
import logging
import threading
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption, NameOption
from onnstream.service.config import DEFAULT_CONFIG, Config, load_config
from onnstream.service.progress import Progress
from onnstream.service.stopping import stop_on_signals
from onnstream.service.training.launching import ranks_for
from onnstream.stream.store.settings import MAIN

if TYPE_CHECKING:
    from onnstream.model.ranks.team import Team

log = logging.getLogger(__name__)


def learn(
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: NameOption = MAIN,
    stop_at_end: Annotated[bool, typer.Option("--stop-at-end", help="Stop at the end that the topic has now.")] = False,
) -> None:
    """Learn from the topic and write snapshots.

    Resumes from the latest checkpoint, and writes one when it stops.

    Example: onnstream learn --stop-at-end
    """
    config = load_config(config_path)
    with stop_on_signals() as stopping, ranks_for(config.learn) as team:
        follow_topic(config, stopping, stop_at_end=stop_at_end, team=team, name=name)


def follow_topic(
    config: Config, stopping: threading.Event, stop_at_end: bool = False, team: "Team | None" = None, name: str = MAIN
) -> None:
    from onnstream.service.training.assembly import config_to_resume

    while _learn(config_to_resume(config, name), name, stopping, stop_at_end, team) and not stopping.is_set():
        log.info("The change was accepted. Going back to read again the events that the breaker skipped")
        gc.collect()  # so that two tables are never in memory


def _learn(config: Config, name: str, stopping: threading.Event, stop_at_end: bool, team: "Team | None") -> bool:
    """Says whether it must start again."""
    from onnstream.service.metrics.learner import serve_learner_metrics
    from onnstream.service.training.assembly import publisher_for, trainer_for
    from onnstream.stream.kafka.opening import open_source
    from onnstream.stream.loop import Loop

    progress, kafka, port = Progress("learn"), config.kafka, config.learn.metrics_port
    if name != MAIN:  # it runs beside the learner of `main`, often on a copy of its configuration
        kafka = kafka.model_copy(update={"group_id": f"{kafka.group_id}-{name}"})
        port = port if "metrics_port" in config.learn.model_fields_set else 0

    def show_progress(*_: object) -> None:
        status = loop.status()
        progress.show(status.events, status.quality.recent.logloss, status.source.fraction_read)

    loop = Loop(trainer_for(config, show_progress, team))
    with publisher_for(config, name, loop.trainer) as publisher:
        source = open_source(
            kafka,
            config.join,
            config.features,
            config.limits,
            conversions=config.conversions,
            carried=config.monitor.fields,
            position=publisher.position,
            read_before=publisher.read_before,
            stop_at_end=stop_at_end,
            stopping=stopping,
        )
        loop.refresh_status(source, publisher)  # so that no scrape sees a resumed learner's counters at zero
        metrics = serve_learner_metrics(config.learn.metrics_host, port, loop.status, name, tokens=config.serve.tokens)
        with closing(source), metrics, progress:
            loop.run(source, stopping, publisher)
    totals = loop.status().totals
    if stop_at_end and totals.rejected and not (totals.scored.events or totals.learned_events or stopping.is_set()):
        raise Failure(f'nothing to learn from on "{config.kafka.topic}": every message was rejected; see above')
    return publisher.must_start_again
