"""`onnstream simulate`"""

import logging
import math
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import msgspec
import typer

from onnstream.model.errors import ConfigError
from onnstream.service.commands.options import ConfigOption, check_name, check_output
from onnstream.service.commands.produce import paced
from onnstream.service.config import DEFAULT_CONFIG, Config, load_config
from onnstream.service.progress import Progress
from onnstream.service.stopping import stop_on_signals
from onnstream.stream.settings import SimulatedFault

if TYPE_CHECKING:
    from onnstream.stream.kafka.producer import EventProducer
    from onnstream.stream.simulator.feedback import SimulatedFeed, SimulatedMessage

log = logging.getLogger(__name__)

_EVENTS_DRAWN_AT_ONCE = 1000
_LIVE_RATE = 1000
_REPLAY_SECONDS = 6 * 3600
_USUAL_RETENTION_DAYS, _MOST_DAYS = 7, 3650
_LATEST_START = 10**9
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def simulate(
    config_path: ConfigOption = DEFAULT_CONFIG,
    rate: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Events a second: 1000, or no limit with --days or --output.")
    ] = None,
    events: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many events.")] = None,
    days: Annotated[
        float | None, typer.Option(metavar="N", help="Send a backlog: spread --events over the last N days.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Choose the traffic, and repeat its IDs too on each run.")
    ] = None,
    fatigue: Annotated[bool, typer.Option("--fatigue", help="Have users come in sessions, and tire of an ad.")] = False,
    fault: Annotated[
        SimulatedFault | None, typer.Option(case_sensitive=False, help="Break the traffic in this way.")
    ] = None,
    feedback: Annotated[
        list[str] | None, typer.Option(metavar="WAY", help="Deliver feedback in this way. May be repeated.")
    ] = None,
    fault_after: Annotated[
        int, typer.Option(min=0, metavar="N", help="Sound events before --fault and --feedback begin.")
    ] = 0,
    fault_for: Annotated[int | None, typer.Option(min=1, metavar="N", help="End them after this many events.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE.jsonl", help="Write the events, with their labels, here and not to Kafka."),
    ] = None,
    market: Annotated[bool, typer.Option("--market", help="Have a server choose each ad, from 20.")] = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="The market's server; that of [serve] by default.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", callback=check_name, help="Ask this one of [serve] models.")
    ] = None,
    ctr: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The market's click rate for a random choice: 0.0013.")
    ] = None,
    ad_every: Annotated[
        int | None,
        typer.Option(min=0, max=_LATEST_START, metavar="N", help="Impressions between new ads: 25000, or 0 for none."),
    ] = None,
    drift: Annotated[
        float | None, typer.Option(metavar="X", help="How far publishers' and ads' log odds swing in the market: 0.")
    ] = None,
    warm_up: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The market's first impressions, chosen at random: 100000.")
    ] = None,
    start: Annotated[
        int | None,
        typer.Option(min=0, max=_LATEST_START, metavar="N", help="Go on after so many of the market's impressions."),
    ] = None,
) -> None:
    """Send made-up ad traffic to the topic, until stopped.

    Creates the topics if they are missing. Use ones of their own: a learner takes these events for real. With
    [join], clicks go to their own topic, and with [conversions], some are followed by a conversion. Both come in
    order, unless --feedback names a WAY. What is still on its way at the end is delivered then.

    With --fatigue, a user clicks an ad less with each showing. [features] history = ["ad", ["user", "ad"]] finds that.

    With --market, ads come and go, and the server's /choose picks each one. Its events have the fields publisher,
    slot, device, segment, campaign and ad. At the end, it gives the clicks as a share of an oracle's.

    \b
    A WAY is clicks-HOW or conversions-HOW, where HOW is:
      late         up to six hours after their own times
      daily        once a day, unsorted
      by-campaign  once a day, sorted by advertiser
      repeated     twice
      paused       none until --fault-for has passed, and then all
      upper-case   tablets write their UUIDs in upper case
      unknown-ids  with IDs that match nothing
      ahead        dated three hours ahead
      1970         dated 1970
      lost         never; with --fault-after, they stop
      half-lost    half of them never

    \b
    Or it is one of:
      conversions-placeholders  clicks that don't convert get one dated 1970
      macro-id                  all IDs of tablets are ${AUCTION_ID}
      impression-2100           one clicked impression is dated 2100

    Example: ONNSTREAM_KAFKA__TOPIC=simulated onnstream simulate --rate 500 --fault half-clicks-lost --fault-after 80000

    Example: onnstream simulate --events 200000 --days 14 --feedback conversions-daily

    Example: onnstream simulate --market --ctr 0.03 --ad-every 5000 --warm-up 10000
    """
    import numpy as np

    from onnstream.service.market.options import MarketOptions
    from onnstream.stream.kafka.producer import EventProducer
    from onnstream.stream.simulator import Simulator
    from onnstream.stream.simulator.feedback import SimulatedFeedback
    from onnstream.stream.status import spell_time

    ways = {way.lower() for way in feedback or ()}
    if not (fault or ways) and (fault_after or fault_for):
        raise ConfigError("--fault-after and --fault-for need --fault or --feedback")
    if days is not None and not (events and 0 < days <= _MOST_DAYS):
        raise ConfigError(f"--days needs --events, and a number above 0 and up to {_MOST_DAYS}")
    config, simulator, end = load_config(config_path), Simulator(seed or 0, fatigue=fatigue), events or sys.maxsize
    of_market = MarketOptions(url, name, ctr, ad_every, drift, warm_up, start)
    if not market:
        of_market.refuse_any()
    elif fault:
        raise ConfigError("--fault does not apply to --market. With [join], --feedback clicks-lost loses its clicks")
    elif fatigue:
        raise ConfigError("--fatigue does not apply to --market, whose events name no user. Leave one of them out")
    else:
        of_market.check(config)
    if output:
        _check_file(output, config_path, is_bounded=bool(events or rate), ways=ways)
    time_name = _time_name(config) or ("time" if days and output else None)  # a file has no timestamps
    clicks, conversions = (None, None) if output else _feeds(config)
    _check_ways(ways, time_name, clicks, conversions)
    if days and days > _USUAL_RETENTION_DAYS and not (time_name or output):
        log.warning("Kafka may delete the oldest events at once, going by their timestamps. Set [features] time")
    id_seed = seed + start * _LATEST_START if start and seed is not None else seed  # or a sequel would reuse the IDs
    world = SimulatedFeedback(
        time_name, clicks, conversions, seed or 0, id_seed, "campaign" if market else "advertiser"
    )
    only_clicks = config.declared_features and config.features.label is None and not clicks
    broken_from = min(fault_after, end) if fault or ways else end
    mended_from = min(broken_from + (fault_for or end), end)
    phases = ((broken_from, None, ()), (mended_from - broken_from, fault, ways), (end - mended_from, None, ()))
    started, shown = time.time(), 0

    def times_of_next(count: int) -> np.ndarray:
        if days:
            return started - 86_400 * days * (1 - np.arange(shown + 1, shown + count + 1) / end)
        return np.full(count, time.time())

    def pieces(count: int, broken: SimulatedFault | None) -> Iterable[list[Any]]:
        sizes = (min(_EVENTS_DRAWN_AT_ONCE, count - first) for first in range(0, count, _EVENTS_DRAWN_AT_ONCE))
        pace = rate or (math.inf if days or output else _LIVE_RATE)
        if not bidder:
            return paced((simulator.draw_with_truth(size, broken) for size in sizes), pace, stopping)
        turns = paced(([None] * size for size in sizes), pace, stopping)  # no ad is chosen before it is due
        return filter(None, (bidder.draw(len(turn)) for turn in turns))

    with ExitStack() as stack:
        producer: EventProducer | _EventFile = (
            _EventFile(stack.enter_context(output.open("wb")))
            if output
            else stack.enter_context(EventProducer(config.kafka))
        )
        stopping, progress = stack.enter_context(stop_on_signals()), stack.enter_context(Progress("simulate"))
        bidder = stack.enter_context(of_market.bidder(config, seed or 0, stopping)) if market else None
        topics = [config.join and config.join.clicks_topic, config.conversions and config.conversions.topic]
        senders = [
            (feed, topic, stack.enter_context(EventProducer(config.kafka.model_copy(update={"topic": topic}))))
            for feed, topic in zip(world.feeds, filter(None, topics), strict=not output)
        ]
        for number, (count, broken, odd) in enumerate(phases):
            if number and count and not stopping.is_set():
                log.info("The fault %s at %s", "begins" if number == 1 else "has ended", spell_time(*times_of_next(1)))
            for piece in pieces(count, broken):
                times, shown = times_of_next(len(piece)), shown + len(piece)
                messages = world.show(piece, times, odd, _REPLAY_SECONDS * (broken is SimulatedFault.REPLAY))
                _send(producer, (each for each in messages if not only_clicks or each.record["click"]), time_name)
                for feed, _, sender in senders:
                    _send(sender, feed.due(float(times[-1]), odd), feed.time_name)
                progress.show(producer.offered)
        for feed, _, sender in senders:
            _send(sender, feed.rest(), feed.time_name)
    print(
        f"Wrote {producer.sent:,} events to {output}"
        if output
        else f'Sent {producer.sent:,} events to "{config.kafka.topic}"'
    )
    for feed, topic, sender in senders:
        print(f'Sent {sender.sent:,} {feed.kind} to "{topic}"')
    if bidder:
        print(bidder.report())


class _EventFile:
    """Takes the place of a producer, with a line of JSON for each event."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.offered, self.sent = file, 0, 0

    def send(self, events: Iterable[Mapping[str, Any]], *, seconds_ago: float = 0) -> None:
        for event in events:
            self._file.write(msgspec.json.encode(event) + b"\n")
            self.offered = self.sent = self.sent + 1


def _check_file(output: Path, config_path: Path, *, is_bounded: bool, ways: set[str]) -> None:
    if output.suffix not in _JSON_SUFFIXES:
        raise ConfigError(f"--output writes a line of JSON for each event. Name it {output.stem}.jsonl")
    if not is_bounded:
        raise ConfigError("--output needs --events or --rate, or it would soon fill the disk")
    if ways:
        raise ConfigError("--feedback needs topics. Leave out --output")
    check_output(output, [config_path])


def _send(
    producer: "EventProducer | _EventFile", messages: Iterable["SimulatedMessage"], time_name: str | None
) -> None:
    """Timestamps are dated back only where they are the messages' time, since retention goes by them."""
    for record, stamp in messages:
        producer.send([record], seconds_ago=0 if time_name else time.time() - stamp)


def _time_name(config: Config, name: str | None = None) -> str | None:
    """One that has a format of its own is left out, so that the Kafka timestamp counts."""
    if features := config.declared_features:
        name = name or features.time
        return None if features.time_format_of(name) else name
    return name


def _feeds(config: Config) -> tuple["SimulatedFeed | None", "SimulatedFeed | None"]:
    from onnstream.stream.simulator.feedback import SimulatedFeed

    clicks = conversions = None
    if join := config.join:
        clicks = SimulatedFeed("clicks", join.id, _time_name(config), join.window_seconds)
    if wanted := config.conversions:
        names = wanted.id_beside(join), _time_name(config, wanted.time)
        conversions = SimulatedFeed("conversions", *names, wanted.window_seconds)
    return clicks, conversions


def _check_ways(
    ways: set[str], time_name: str | None, clicks: "SimulatedFeed | None", conversions: "SimulatedFeed | None"
) -> None:
    from onnstream.stream.simulator.feedback import WAYS

    feeds = {
        "clicks": (clicks, "[join]"),
        "conversions": (conversions, "[conversions]"),
        "macro": (clicks or conversions, "[join] or [conversions]"),
    }
    for way in sorted(ways):
        if way not in WAYS:
            raise ConfigError(f"--feedback {way} is unknown. Give one of {', '.join(WAYS)}")
        feed, section = feeds.get(way.partition("-")[0], (None, None))
        if section and not feed:
            raise ConfigError(f"--feedback {way} needs {section} in the configuration")
        if way.endswith(("-ahead", "-2100")) and not (feed.time_name if feed else time_name):
            raise ConfigError(
                f"--feedback {way} needs [features] time, with no format of its own, "
                "since Kafka refuses a timestamp so far ahead"
            )
