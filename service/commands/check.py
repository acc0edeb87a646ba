"""`onnstream check`"""

from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption, NameOption
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.stream.store.settings import MAIN


def check(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE", help="Files or folders to try, in place of the topic.")
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: NameOption = MAIN,
) -> None:
    """Tries the configuration, broker, topic, store and device.

    It reads the topic's latest events against the features too, or a file's first ones. It tries whether clicks and
    conversions find their events, and says what to mend. The exit status is 1 if anything failed.

    Example: onnstream check --config production.toml
    """
    config = load_config(config_path)
    config.require_features()
    from onnstream.service.checkup.findings import check_up

    failed = []
    for finding in check_up(config, paths or [], name):
        print(finding, flush=True)
        if finding.outcome == "FAILED":
            failed.append(finding.subject)
    if failed:
        raise Failure(f"mend what failed: {', '.join(failed)}")
