"""`onnstream rewind`"""

from typing import Annotated

import typer

from model.errors import ConfigError
from service.commands.options import ConfigOption
from service.config import DEFAULT_CONFIG, load_config


def rewind(
    version: Annotated[int, typer.Argument(metavar="N")],
    config_path: ConfigOption = DEFAULT_CONFIG,
    skip: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="FROM UNTIL", help="Score events between these two times, but don't learn them."),
    ] = None,
) -> None:
    """Make the learner's next start continue from checkpoint N.

    Example: onnstream rewind 42 --skip 2026-03-01T14:00 2026-03-01T16:30
    """
    from stream.store import steering
    from stream.store.store import Store

    store = Store(load_config(config_path).store.url)
    steering.rewind(store, version, _parse_span(*skip) if skip else None)
    print(f"The learner's next start continues from checkpoint {version}. Restart it now.")


def _parse_span(start: str, end: str) -> tuple[float, float]:
    from model.encoding.values import BadValue, parse_time

    try:
        first, last = parse_time(start), parse_time(end)
    except BadValue as error:
        raise ConfigError(f"--skip: {error.detail}") from error
    if first is None or last is None or first >= last:
        raise ConfigError(f'--skip: "{start}" is not before "{end}". Give the earlier time first')
    return first, last
