"""`onnstream produce`"""

import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.progress import Progress
from onnstream.service.stopping import stop_on_signals
from onnstream.stream.rejections import Rejections

if TYPE_CHECKING:
    from onnstream.stream.files.blocks import Block

_PIECES_A_SECOND = 20
_LARGEST_PIECE = 1000


def _check_rate(rate: float | None) -> float | None:
    if rate is not None and not rate > 0:
        raise typer.BadParameter("give a number above 0, such as 500")
    return rate


def produce(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file or folder of events; - is standard input.")],
    config_path: ConfigOption = DEFAULT_CONFIG,
    rate: Annotated[
        float | None, typer.Option(metavar="N", callback=_check_rate, help="Send at most this many events a second.")
    ] = None,
) -> None:
    """Send a file's rows to the topic as events.

    Creates the topic if it is missing.

    Example: onnstream produce clicks.csv --rate 500
    """
    from onnstream.service.stored import as_stored
    from onnstream.stream.files.opening import CutOff
    from onnstream.stream.files.reading import Files, require_whole
    from onnstream.stream.files.selection import Selection
    from onnstream.stream.kafka.producer import EventProducer

    config = load_config(config_path)
    selection = Selection()
    if config.declared_features:
        features = as_stored(config).features  # a stored model's rules say how a Parquet decimal is spelt
        join_id = [config.join.id] if config.join else []
        selection = Selection.for_learning(features, join_id, labelled=not config.join)
    selection = replace(selection, with_others=True)

    with stop_on_signals() as stopping:
        require_whole(file, config.files, config.limits, selection, stopping)
        blocks = _events_in(Files([file], config.files, config.limits, selection).blocks())
        with EventProducer(config.kafka) as producer, Progress("produce") as progress:
            try:
                for events in paced(blocks, rate or float("inf"), stopping):
                    producer.send(events)
                    progress.show(producer.offered)
            except CutOff as cut:
                producer.flush()
                raise Failure(f"after {producer.sent:,} events were sent: {cut}") from None
    print(f'Sent {producer.sent:,} events to "{config.kafka.topic}"')
    if refused := producer.offered - producer.sent:
        raise Failure(f"Events over 1 MiB were left out: {refused:,}. The lines above name them")


def _events_in(blocks: Iterable["Block"]) -> Iterator[list[msgspec.Raw]]:
    """Rows that cannot be read are logged and left out."""
    rejections = Rejections()
    for block in blocks:
        for fault in block.unreadable():
            rejections.add(fault.reason, block.place_of(fault), fault.detail)
        yield list(map(msgspec.Raw, block.events()))


def paced(blocks: Iterable[list[Any]], rate: float, stopping: threading.Event) -> Iterator[list[Any]]:
    """The blocks in small pieces, each when it is due. Time lost in a pause is not made up in a burst."""
    size = max(1, int(min(rate / _PIECES_A_SECOND, _LARGEST_PIECE)))
    due = time.monotonic()
    for block in blocks:
        for first in range(0, len(block), size):
            if stopping.wait(max(0.0, due - time.monotonic())):
                return
            piece = block[first : first + size]
            due = max(due, time.monotonic() - 1 / _PIECES_A_SECOND) + len(piece) / rate
            yield piece
