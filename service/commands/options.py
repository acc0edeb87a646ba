"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import ConfigError
from onnstream.stream.store.settings import MODEL_NAME

ConfigOption = Annotated[Path, typer.Option("--config", metavar="FILE", help="The configuration file.")]
FilesArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE", help="Files of events, such as CSV, JSON or Parquet, or folders, in order; - is standard input."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")]
EpochsOption = Annotated[int, typer.Option(metavar="N", min=1, help="Learn the rows this many times.")]
KeepOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Write this column, such as an ID, before the scores. Give it again for more."),
]


def check_name(name: str | None) -> str | None:
    if name is not None and not MODEL_NAME.fullmatch(name):
        raise typer.BadParameter(
            "a name is up to 64 small letters, digits, dots, dashes and underscores, such as wide-2"
        )
    return name


NameOption = Annotated[
    str, typer.Option("--name", metavar="NAME", callback=check_name, help="Which of the store's models.")
]
ServedNameOption = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", callback=check_name, help="A model other than the one in service."),
]


def check_fraction(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise typer.BadParameter("give a share above 0 and below 1, such as 0.2")
    return value


HoldoutOption = Annotated[
    float | None,
    typer.Option(
        metavar="FRACTION", callback=check_fraction, help="Never learn this last share of the rows, and measure on it."
    ),
]


def check_output(path: Path | None, inputs: list[Path]) -> None:
    """Finds a wrong place for a result before the work is done."""
    if path is None:
        return
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise ConfigError(f"{path} is an input too, and would be overwritten. Name another file for the result")
    if any(other.is_dir() and path.resolve().is_relative_to(other.resolve()) for other in inputs):
        raise ConfigError(f"{path} lies in a folder that is read, and would be taken for a part. Put it elsewhere")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"{path} cannot be written. Name a file in a folder that exists and is writable")
