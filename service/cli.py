"""The `onnstream` command: its subcommands, logging and exit statuses."""

import io
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.commands import models, rejected, snapshots
from onnstream.service.commands.accept import accept
from onnstream.service.commands.check import check
from onnstream.service.commands.compare import compare
from onnstream.service.commands.demo import demo
from onnstream.service.commands.evaluate import evaluate
from onnstream.service.commands.explain import explain
from onnstream.service.commands.export import export
from onnstream.service.commands.forget import forget
from onnstream.service.commands.init import init
from onnstream.service.commands.learn import learn
from onnstream.service.commands.predict import predict
from onnstream.service.commands.produce import produce
from onnstream.service.commands.rewind import RewindCommand, rewind
from onnstream.service.commands.serve import serve
from onnstream.service.commands.simulate import simulate
from onnstream.service.commands.train import train
from onnstream.service.logs import log_to_stderr

# Plain help, because Rich would read "[features]" as markup.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"onnstream {version('onnstream')}")
        raise typer.Exit


@app.callback()
def _onnstream(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Learns click-through rates from a Kafka topic or from files, and serves them over HTTP.

    Example: onnstream init clicks.csv && onnstream train clicks.csv
    """


app.command()(demo)
app.command()(init)
app.command()(check)
app.command()(train)
app.command()(serve)
app.command()(predict)
app.command()(export)
app.command()(explain)
app.command()(compare)
app.command()(evaluate)
app.command()(learn)
app.command()(produce)
app.add_typer(rejected.app, name="rejected")
app.add_typer(snapshots.app, name="snapshots")
app.add_typer(models.app, name="models")
app.command()(models.promote)
app.command(cls=RewindCommand)(rewind)
app.command()(accept)
app.command(context_settings={"ignore_unknown_options": True})(forget)  # an ID may begin with a minus
app.command()(simulate)


def main() -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a field's name may not fit the locale
    try:
        app(prog_name="onnstream")
    except ConfigError as error:
        _exit(2, str(error))
    except Failure as error:
        _exit(1, str(error))
    except OSError as error:
        _exit(1, f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _exit(status: int, message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
