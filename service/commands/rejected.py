"""`onnstream rejected`: which events the learner rejected, and the messages that held them."""

import json
import logging
import re
import sys
from contextlib import closing
from itertools import islice
from typing import Annotated

import typer

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.commands.options import ConfigOption, JsonOption, ServedNameOption
from onnstream.service.config import DEFAULT_CONFIG, load_config

log = logging.getLogger(__name__)

_ON_A_SCREEN = 20
_EVERY_OFFSET = range(sys.maxsize)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="List the events that the learner rejected, and read them again.\n\nExample: onnstream rejected list",
)

_Reason = Annotated[str | None, typer.Option("--reason", metavar="REASON", help="Only those with this reason.")]
_Field = Annotated[str | None, typer.Option("--field", metavar="NAME", help="Only those with this name at fault.")]
_Topic = Annotated[str | None, typer.Option("--topic", metavar="TOPIC", help="Only those of this topic.")]
_Partition = Annotated[int | None, typer.Option(metavar="N", min=0, help="Only those of this partition.")]


@app.command("list")
def list_rejected(
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
    reason: _Reason = None,
    field: _Field = None,
    topic: _Topic = None,
    partition: _Partition = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="Give the newest N places; 0 for all.")] = _ON_A_SCREEN,
    as_json: JsonOption = False,
) -> None:
    """Count the rejected events by reason and field, and give their places in Kafka.

    The list is that of the newest checkpoint. It needs no broker.

    Example: onnstream rejected list --field price
    """
    from onnstream.service.rejected import listing

    wanted = listing.Filter(reason, field, topic, partition, _EVERY_OFFSET)
    listed = listing.read_list(load_config(config_path), name, wanted)
    print(json.dumps(listing.as_object(listed, limit), indent=2) if as_json else listing.as_text(listed, limit))


@app.command()
def show(
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
    reason: _Reason = None,
    field: _Field = None,
    topic: _Topic = None,
    partition: _Partition = None,
    offsets: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Only these offsets, as in 120, 120-180 or 120-.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Stop after N; 0 for all. Unset: 20, or all with --json or --events."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each, with its place.")] = False,
    as_events: Annotated[bool, typer.Option("--events", help="Print only the events, for `produce`.")] = False,
) -> None:
    """Read rejected messages from Kafka again, and print them with the reason.

    They are printed whole, with any personal data in them.

    Example: onnstream rejected show --field price --events > to-mend.jsonl
    """
    from onnstream.service.rejected import listing, showing

    if as_json and as_events:
        raise ConfigError("give --json or --events, not both")
    config = load_config(config_path)
    if as_events:
        topic = topic or config.kafka.topic  # `produce` would send a click to the topic of events
    wanted = listing.Filter(reason, field, topic, partition, _parse_offsets(offsets))
    listed = listing.read_list(config, name, wanted)
    for note in listed.notes():
        log.info("%s", note)
    if not listed.entries:
        log.info("It lists no such event")
        return
    if limit is None:
        limit = 0 if as_json or as_events else _ON_A_SCREEN
    write = showing.as_json if as_json else showing.as_event if as_events else showing.as_text
    shown = left_out = 0
    with closing(showing.read_again(config, name, listed, wanted.offsets)) as found:
        for line in map(write, islice(found, limit or None)):
            shown, left_out = shown + (line is not None), left_out + (line is None)
            if line is not None:
                print(line)
        if next(found, None):
            log.info("There are more. Give --limit 0 for all, or choose some with --partition and --offsets")
    if left_out:
        log.warning("Left out %s message(s) that hold no readable event. --json gives their bytes", f"{left_out:,}")
    if not shown:
        raise Failure("none of those that are listed could be shown; the lines above say why")


def _parse_offsets(text: str | None) -> range:
    if text is None:
        return _EVERY_OFFSET
    if match := re.fullmatch(r"([0-9]{1,18})(-([0-9]{0,18}))?", text):
        last = match[3] if match[2] else match[1]
        if offsets := range(int(match[1]), int(last) + 1 if last else _EVERY_OFFSET.stop):
            return offsets
    raise ConfigError(f'--offsets: "{text}" is no range of offsets. Write it as 120, 120-180 or 120-')
