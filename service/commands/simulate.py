"""`onnstream simulate`"""

import itertools
from typing import Annotated

import typer

from service.commands.options import ConfigOption
from service.commands.produce import paced
from service.config import DEFAULT_CONFIG, load_config
from service.progress import Progress
from service.stopping import stop_on_signals

_EVENTS_DRAWN_AT_ONCE = 1000


def simulate(
    config_path: ConfigOption = DEFAULT_CONFIG,
    rate: Annotated[int, typer.Option(min=1, metavar="N", help="Events a second.")] = 1000,
) -> None:
    """Send made-up ad traffic to the topic, until stopped.

    Creates the topic if it is missing. Use one of its own: a learner takes these events for real.

    Example: ONNSTREAM_KAFKA__TOPIC=simulated onnstream simulate --rate 500
    """
    from stream.kafka.producer import EventProducer
    from stream.simulator import Simulator

    kafka = load_config(config_path).kafka
    blocks = map(Simulator().draw_with_truth, itertools.repeat(_EVENTS_DRAWN_AT_ONCE))
    with EventProducer(kafka) as producer, stop_on_signals() as stopping, Progress("simulate") as progress:
        for events in paced(blocks, rate, stopping):
            producer.send(events)
            progress.show(producer.offered)
    print(f'Sent {producer.sent:,} events to "{kafka.topic}"')
