"""`onnstream learn`"""

import threading
from contextlib import closing
from typing import Annotated

import typer

from service.commands.options import ConfigOption
from service.config import DEFAULT_CONFIG, Config, load_config
from service.progress import Progress
from service.stopping import stop_on_signals


def learn(
    config_path: ConfigOption = DEFAULT_CONFIG,
    stop_at_end: Annotated[bool, typer.Option("--stop-at-end", help="Stop at the end that the topic has now.")] = False,
) -> None:
    """Learn from the topic and write snapshots.

    Resumes from the latest checkpoint, and writes one when it stops.

    Example: onnstream learn --stop-at-end
    """
    config = load_config(config_path)
    with stop_on_signals() as stopping:
        follow_topic(config, stopping, stop_at_end=stop_at_end)


def follow_topic(config: Config, stopping: threading.Event, stop_at_end: bool = False) -> None:
    from model.learner import Learner
    from service.metrics.learner import serve_learner_metrics
    from stream.kafka.source import open_source
    from stream.loop import Loop
    from stream.publishing.publisher import Publisher
    from stream.trainer import Trainer

    config, progress = config.for_resuming(), Progress("learn")

    def show_progress(*_: object) -> None:
        status = loop.status()
        progress.show(status.events, status.quality.recent.logloss, status.source.fraction_read)

    learner = Learner(config.features, config.model, config.table, config.learn)
    loop = Loop(Trainer(learner, config.sampling, config.guard, config.monitor, show_progress))
    publisher = Publisher(config.store, loop.trainer)
    source = open_source(
        config.kafka,
        config.join,
        config.features,
        config.limits,
        carried=config.monitor.fields,
        position=publisher.position,
        stop_at_end=stop_at_end,
        stopping=stopping,
    )
    loop.refresh_status(source, publisher)  # so that no scrape sees a resumed learner's counters at zero
    metrics = serve_learner_metrics(config.learn.metrics_host, config.learn.metrics_port, loop.status)
    with closing(source), metrics, progress:
        loop.run(source, stopping, publisher)
