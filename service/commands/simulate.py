"""`onnstream simulate`"""

import logging
import sys
import time
from contextlib import ExitStack
from typing import Annotated

import typer

from model.errors import ConfigError
from service.commands.options import ConfigOption
from service.commands.produce import paced
from service.config import DEFAULT_CONFIG, load_config
from service.progress import Progress
from service.stopping import stop_on_signals
from stream.settings import SimulatedFault

log = logging.getLogger(__name__)

_EVENTS_DRAWN_AT_ONCE = 1000
_REPLAY_SECONDS = 6 * 3600


def simulate(
    config_path: ConfigOption = DEFAULT_CONFIG,
    rate: Annotated[int, typer.Option(min=1, metavar="N", help="Events a second.")] = 1000,
    events: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many events.")] = None,
    fault: Annotated[
        SimulatedFault | None, typer.Option(case_sensitive=False, help="Break the traffic in this way.")
    ] = None,
    fault_after: Annotated[int, typer.Option(min=0, metavar="N", help="Sound events before the fault.")] = 0,
    fault_for: Annotated[int | None, typer.Option(min=1, metavar="N", help="Mend it after this many events.")] = None,
) -> None:
    """Send made-up ad traffic to the topic, until stopped.

    Creates the topic if it is missing. Use one of its own: a learner takes these events for real. With
    [conversions], some clicks are followed by one on that topic.

    Example: ONNSTREAM_KAFKA__TOPIC=simulated onnstream simulate --rate 500 --fault half-clicks-lost --fault-after 80000
    """
    from stream.kafka.producer import EventProducer
    from stream.simulator import SimulatedConversions, Simulator
    from stream.status import spell_time

    if not fault and (fault_after or fault_for):
        raise ConfigError("--fault-after and --fault-for need --fault")
    config, simulator, end = load_config(config_path), Simulator(), events or sys.maxsize
    kafka, wanted = config.kafka, config.conversions
    only_clicks = config.declared_features and config.features.label is None
    broken_from = min(fault_after, end) if fault else end
    mended_from = min(broken_from + (fault_for or end), end)
    phases = ((broken_from, None), (mended_from - broken_from, fault), (end - mended_from, None))
    with (
        EventProducer(kafka) as producer,
        stop_on_signals() as stopping,
        Progress("simulate") as progress,
        ExitStack() as stack,
    ):
        if wanted:
            conversions = SimulatedConversions(wanted.id_beside(config.join), wanted.window_seconds)
            converting = stack.enter_context(EventProducer(kafka.model_copy(update={"topic": wanted.topic})))
        for number, (count, broken) in enumerate(phases):
            if number and count and not stopping.is_set():
                log.info("The fault %s at %s", "begins" if broken else "has ended", spell_time(time.time()))
            sizes = (min(_EVENTS_DRAWN_AT_ONCE, count - start) for start in range(0, count, _EVENTS_DRAWN_AT_ONCE))
            for piece in paced((simulator.draw_with_truth(size, broken) for size in sizes), rate, stopping):
                if wanted:
                    conversions.note(piece, time.time())
                    converting.send(conversions.due(time.time()))
                    piece[:] = [event for event in piece if event["click"] or not only_clicks]
                producer.send(piece, seconds_ago=_REPLAY_SECONDS if broken is SimulatedFault.REPLAY else 0)
                progress.show(producer.offered)
    print(f'Sent {producer.sent:,} events to "{kafka.topic}"')
    if wanted:
        print(f'Sent {converting.sent:,} conversions to "{wanted.topic}"')
