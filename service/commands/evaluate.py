"""`onnstream evaluate`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import ConfigError
from onnstream.service.commands.options import ConfigOption, FilesArgument, JsonOption, ServedNameOption, check_output
from onnstream.service.config import DEFAULT_CONFIG, load_config


def evaluate(
    paths: FilesArgument,
    exploration: Annotated[
        float | None,
        typer.Option(metavar="X", help="In place of [serve] exploration, from 0 to 10. 0 is the top score."),
    ] = None,
    learn: Annotated[
        bool,
        typer.Option(
            "--learn",
            help="Judge a model that learns each event after choosing: a new one, or the checkpoint that --name or "
            "--version gives. Nothing is saved.",
        ),
    ] = False,
    version: Annotated[
        int | None, typer.Option(metavar="N", help="The snapshot to use, in place of the one that is served.")
    ] = None,
    include_learned: Annotated[
        bool, typer.Option("--include-learned", help="Keep the events that the snapshot seems to have learned.")
    ] = False,
    candidate_fields: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            show_default=False,
            help="For a log with no list of candidates: the ad's ID, and then its other columns.",
        ),
    ] = "",
    within: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            show_default=False,
            help="With --candidate-fields: an event's candidates are the ads that share its values of these.",
        ),
    ] = "",
    terms: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write each event's scores and the model's propensities, as JSON Lines."),
    ] = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
) -> None:
    """Estimates the click rate that a model's choices would have had.

    Each event of the log is a training event with its propensity, its "candidates" and its "choice". The model is the
    one that is served, and the events that it has learned are passed over. If that leaves next to none, or there is
    no snapshot, a new model learns from the log, as with --learn.

    Example: onnstream evaluate choices.jsonl --name wide
    """
    from onnstream.service.evaluation.run import Evaluation, EvaluationPlan
    from onnstream.service.stopping import stop_on_signals
    from onnstream.stream.files.opening import require_files

    fields, groups = _names_in(candidate_fields), _names_in(within)
    if groups and not fields:
        raise ConfigError("--within narrows the candidates that --candidate-fields gives. Give that too")
    if exploration is not None and not 0 <= exploration <= 10:
        raise ConfigError(f"--exploration {exploration:g} is not between 0 and 10")
    config = load_config(config_path)
    require_files(paths)
    check_output(terms, [*paths, config_path])
    exploration = config.serve.exploration if exploration is None else exploration
    plan = EvaluationPlan(paths, name, version, learn, include_learned, exploration, fields, groups, terms)
    with stop_on_signals() as stopping:
        findings = Evaluation(config, plan, stopping).run()
    print(json.dumps(findings.as_json()) if as_json else findings.as_text())


def _names_in(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
