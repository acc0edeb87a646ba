"""`onnstream export`"""

import math
from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import ConfigError
from onnstream.service.commands.options import ConfigOption, ServedNameOption, check_output
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.stopping import stop_on_signals


def _check_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise typer.BadParameter("give a number of seconds above 0, such as 30")
    return seconds


def export(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write, such as model.onnx.")],
    candidate_fields: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B", help="The fields that differ among an auction's candidates. Left out, all of them may."
        ),
    ] = None,
    every: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", callback=_check_seconds, help="Follow the store, and replace the file so often."
        ),
    ] = None,
    max_ids: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep only so many IDs: those that were seen last.")
    ] = None,
    version: Annotated[
        int | None, typer.Option(metavar="N", help="The snapshot to export, in place of the one that is served.")
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
) -> None:
    """Writes the model that `serve` would use as an ONNX file, for a bidder to score with in its own process.

    Test vectors are written beside it. The file is replaced in one step, so a bidder may load it at any time.

    Example: onnstream export model.onnx --candidate-fields ad,campaign --every 30
    """
    from onnstream.service.stored import existing_store
    from onnstream.stream.store.loading import load_scorer
    from onnstream.stream.store.roster import Roster

    try:
        from onnstream.service.exporting.exports import Exports, follow
        from onnstream.service.exporting.files import ExportFiles
    except ModuleNotFoundError:
        raise ConfigError('export needs the extra "onnx". In the repository, run: pip install ".[onnx]"') from None

    if every and version is not None:
        raise ConfigError("--every follows the store, and --version names one snapshot. Give only one of them")
    config = load_config(config_path)
    check_output(path, [config_path])
    exports = Exports(ExportFiles(path), candidate_fields or [], max_ids)
    if not every:
        name = name or Roster(config.store.url).read().serving
        exports.write(*load_scorer(existing_store(config, name), version), name)
        return
    if name:
        existing_store(config, name)
    with stop_on_signals() as stopping:
        follow(exports, config.store.url, name, config.limits, every, stopping)
