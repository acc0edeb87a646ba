"""`onnstream train`"""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnstream.model.errors import ConfigError
from onnstream.service.commands.options import (
    ConfigOption,
    EpochsOption,
    FilesArgument,
    HoldoutOption,
    JsonOption,
    KeepOption,
    NameOption,
    check_output,
)
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.logs import warnings_logged_by
from onnstream.service.outputs import whole_or_absent
from onnstream.service.stopping import stop_on_signals
from onnstream.service.training.launching import ranks_for
from onnstream.stream.store.settings import MAIN

if TYPE_CHECKING:
    from onnstream.service.training.trial import Trial

log = logging.getLogger(__name__)

# The report repeats their warnings. The guard and rejected rows have notices of its own, which hold no row's text.
_REPORTED_LOGS = tuple(
    f"onnstream.{package}"
    for package in ("stream.files", "stream.conversions", "stream.publishing", "model.history", "service.training")
)


def train(
    paths: FilesArgument,
    as_json: JsonOption = False,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write label,ctr for each row, and any cvr, scored before it was learned."),
    ] = None,
    keep: KeepOption = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Write a page of what went wrong, charts, and the fields that matter."),
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Write a checkpoint to the store.")] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Start from the store's latest checkpoint, and pass over the rows it has learned."
        ),
    ] = False,
    holdout: HoldoutOption = None,
    epochs: EpochsOption = 1,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: NameOption = MAIN,
) -> None:
    """Learns from files, with no broker.

    Each row is scored before it is learned, so the metrics are those that a live model would have had.

    Example: onnstream train monday.csv.gz tuesday.csv.gz --save --report week.html
    """
    from onnstream.service.training.plan import planned
    from onnstream.stream.files.opening import CutOff

    if keep and not predictions:
        raise ConfigError("--keep adds columns to the file of --predictions. Give that too")
    config = load_config(config_path)
    if resume:
        from onnstream.service.training.assembly import config_to_resume

        config = config_to_resume(config, name)
    for output in (predictions, report):
        check_output(output, [*paths, config_path])
    title, trial = ", ".join(path.name for path in paths), None
    with ExitStack() as whole:
        logged = whole.enter_context(warnings_logged_by(_REPORTED_LOGS))
        try:
            with stop_on_signals() as stopping, ExitStack() as stack:
                team = whole.enter_context(ranks_for(config.learn))
                plan = stack.enter_context(
                    planned(config, paths, epochs, holdout, stopping, resume=resume, keep=keep or ())
                )
                from onnstream.service.training.trial import Trial

                scores = stack.enter_context(whole_or_absent(predictions)) if predictions else None
                # Going back to the first row would look to the breaker like a sudden change in the traffic.
                trial = Trial(plan, breaker=epochs == 1, predictions=scores, team=team)
                if save or resume:
                    trial.use_store(stack, name, resume=resume, save=save)
                if report:
                    trial.keep_chronicle(tries_fields=True)
                trial.run("train", stopping)
        except CutOff as cut:
            if report:  # or an earlier run's page would pass for this one's
                _write_report(report, trial, title, "", logged, cut)
            raise
        _show(trial, as_json, save)
        from onnstream.service.training.outcome import name_option, require_served

        option = name_option(trial, config, name)
        if report and trial.events:
            _write_report(report, trial, title, option, logged)
        require_served(trial, option)


def _show(trial: "Trial", as_json: bool, save: bool) -> None:
    from onnstream.service.training import outcome

    if trial.was_stopped:
        log.warning("stopped after %d events; the results cover those", trial.events)
    print(json.dumps(outcome.as_json(trial)) if as_json else outcome.as_text(trial))
    if as_json and (passed_over := outcome.passed_over(trial)):
        log.info("%s", passed_over.strip())
    if overlap := outcome.overlap(trial):
        log.warning("%s", overlap)
    if save:
        outcome.log_where_to_go_on(trial)


def _write_report(
    path: Path, trial: "Trial | None", title: str, option: str, logged: list[str], cut: Exception | None = None
) -> None:
    from onnstream.service.training.report.page import render_failure, render_report

    page = render_report(trial, title, option, logged, cut) if trial and trial.events else render_failure(title, cut)
    path.write_text(page, encoding="utf-8", errors="replace")
