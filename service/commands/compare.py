"""`onnstream compare`"""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import ConfigError
from onnstream.service.commands.options import (
    ConfigOption,
    EpochsOption,
    FilesArgument,
    HoldoutOption,
    JsonOption,
    check_fraction,
    check_output,
)
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.stopping import stop_on_signals

log = logging.getLogger(__name__)


def compare(
    paths: FilesArgument,
    specs: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="SPEC",
            help="Architectures or presets joined by commas, then any [model] keys: 'pnn,onn dropout=0.3'. "
            "May be repeated. The default is every architecture.",
        ),
    ] = None,
    learning_rates: Annotated[
        str | None, typer.Option(metavar="A,B", help="Run each model at each of these learning rates.")
    ] = None,
    varied: Annotated[
        list[str] | None,
        typer.Option(
            "--vary",
            metavar="KEY=A,B",
            help="Try each of these values of any key, as table.admit_after=1,2. Repeat it to try every combination.",
        ),
    ] = None,
    last: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", callback=check_fraction, help="Measure only this last share of the rows."),
    ] = None,
    vw_predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="What `vw -p` wrote for this log. It is ranked among the models."),
    ] = None,
    holdout: HoldoutOption = None,
    epochs: EpochsOption = 1,
    curves: Annotated[Path, typer.Option(metavar="FILE", help="The picture: .png, .svg or .pdf.")] = Path(
        "compare.png"
    ),
    as_json: JsonOption = False,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Runs several models on the same rows: a table and curves.

    Each is set against the best with a paired confidence interval, so that noise does not pass for a win.

    Example: onnstream compare clicks.csv --model linear,fm,onn --model 'onn operations=inner,outer' --last 0.2
    """
    from onnstream.service.training.plan import counted
    from onnstream.service.training.variants import parse_variants
    from onnstream.service.training.vowpal import require_like_terms, vowpal_scores
    from onnstream.stream.files.opening import require_files

    config = load_config(config_path)
    variants = parse_variants(config, specs or [], learning_rates, varied or [])
    if last and holdout:
        raise ConfigError("--last and --holdout both say which rows to measure. Give one of them")
    if curves.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--curves {curves}: end the name in .png, .svg or .pdf")
    check_output(curves, paths)
    if vw_predictions:
        require_files([vw_predictions])
        require_like_terms([variant.config for variant in variants], holdout)
    with stop_on_signals() as stopping, ExitStack() as stack:
        plan = stack.enter_context(counted(config, paths, epochs, holdout, last, stopping))
        if vw_predictions:
            plan = replace(plan, peer=stack.enter_context(vowpal_scores(vw_predictions, plan.paths, config, stopping)))
        from onnstream.service.training.comparison import Comparison
        from onnstream.service.training.plots import learning_curves
        from onnstream.service.training.tables import aligned

        comparison = Comparison(plan, variants, stopping)
    print(json.dumps(comparison.as_json()) if as_json else aligned(comparison.rows()))
    if varied and not as_json:
        lines = comparison.lines_to_paste()
        print(
            f"\nFor the best of these, put this in {config_path}:\n\n{lines}"
            if lines
            else f"\n{config_path} has the best of these already."
        )
    figure = learning_curves({entry.name: entry.curve for entry in comparison.entries}, plan.holdout_from)
    figure.savefig(curves, dpi=130)
    log.info("the curves are in %s", curves)
