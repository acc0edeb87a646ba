"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path("onnstream.toml")

ConfigOption = Annotated[Path, typer.Option("--config", metavar="FILE", help="The configuration file.")]
FilesArgument = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", help="CSV, TSV, JSON Lines or Parquet, in order; - is standard input."),
]
