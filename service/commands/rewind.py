"""`onnstream rewind`"""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.commands.options import ConfigOption, ServedNameOption
from onnstream.service.config import DEFAULT_CONFIG, load_config

if TYPE_CHECKING:
    from onnstream.stream.store.store import Store


class RewindCommand(TyperCommand):
    """Typer has no option that takes two values and may be repeated, so each value is given its own `--skip`."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        spread, remaining = [], iter(arguments)
        for argument in remaining:
            spread.append(argument)
            if argument.partition("=")[0] == "--skip":
                spread += [*islice(remaining, argument == "--skip"), "--skip", *islice(remaining, 1)]
        return super().parse_args(context, spread)


def rewind(
    version: Annotated[int | None, typer.Argument(metavar="N", help="The checkpoint to go on from.")] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="In place of N: the newest checkpoint from before this event time."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FROM UNTIL",
            help="Score events between these two times, but don't learn them. May be repeated. "
            "UNTIL may be `now`: the latest event time that the learner has read.",
        ),
    ] = None,
) -> None:
    """Make the learner's next start continue from an earlier checkpoint.

    Example: onnstream rewind --to 2026-03-01T14:00 --skip 2026-03-01T14:00 2026-03-01T16:30
    """
    from onnstream.service.stored import chosen_model
    from onnstream.stream.status import spell_time
    from onnstream.stream.store import steering

    if (version is None) == (to is None):
        raise ConfigError("say where to go back to with either a checkpoint's number or --to TIME")
    model, times = chosen_model(load_config(config_path), name), skip or []
    store = model.store
    ends = [spell_time(_latest_event_time(store) + 1) if end == "now" else end for end in times[1::2]]
    spans = list(map(_parse_span, times[::2], ends))
    if version is None:
        version = steering.checkpoint_before(store, _parse_time("--to", to or "")).version
    steering.rewind(store, version, spans)
    print(f"The next start of the learner{model.of_it} continues from checkpoint {version}. Restart it now.")
    for first, last in spans:
        print(f"It will not learn the events from {spell_time(first)} until {spell_time(last)}.")
    if model.not_in_service:
        print(model.not_in_service)
    if (pinned := store.read_pin()[0]) is not None:
        print(f"The model stays pinned to snapshot {pinned} until `onnstream snapshots unpin{model.option}`.")


def _latest_event_time(store: "Store") -> float:
    status, newest = store.read_status(), [*store.catalog().manifests.values()][-1:]
    times = [*(each.traffic.event_time for each in newest), status.event_time if status else None]
    if not (known := [time for time in times if time is not None]):
        raise Failure("--skip: the learner has read no event with a time, so nothing can be skipped by time")
    return max(known)


def _parse_time(option: str, text: str) -> float:
    from onnstream.model.encoding.values import BadValue, parse_time

    try:
        seconds = parse_time(text)
    except BadValue as error:
        raise ConfigError(f"{option}: {error.detail}") from error
    if seconds is None:
        raise ConfigError(f"{option}: give a time, such as 2026-03-01T14:00")
    return seconds


def _parse_span(start: str, end: str) -> tuple[float, float]:
    first, last = _parse_time("--skip", start), _parse_time("--skip", end)
    if first >= last:
        raise ConfigError(f'--skip: "{start}" is not before "{end}". Give the earlier time first')
    return first, last
