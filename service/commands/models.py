"""`onnstream models` and `onnstream promote`: the models of a store, and which is in service."""

import json
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption, check_name
from onnstream.service.config import DEFAULT_CONFIG, load_config

if TYPE_CHECKING:
    from onnstream.stream.store.standings import ModelStanding, OutputStanding

log = logging.getLogger(__name__)

NameArgument = Annotated[str, typer.Argument(metavar="NAME", callback=check_name)]

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="See how the store's models compare, or remove one.\n\nExample: onnstream models list",
)


@app.command("list")
def list_models(
    config_path: ConfigOption = DEFAULT_CONFIG,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Compare each model with the one in service, on the latest traffic that both have scored.

    Example: onnstream models list --json
    """
    from onnstream.service.training.tables import aligned
    from onnstream.stream.store.roster import Roster
    from onnstream.stream.store.standings import standings

    roster = Roster(load_config(config_path).store.url)
    models = roster.read()
    found = standings({name: roster.store_of(name) for name in models.names}, models.serving)
    if as_json:
        print(json.dumps([_describe(each) for each in found], indent=2))
        return
    tables = []
    for output in found[0].outputs:
        model, shared = ("model", "events in common") if output == "ctr" else (f"{output} of", "clicks in common")
        headings = [model, "events", "learner", "calibration", shared, "logloss difference (95 %)", "verdict"]
        tables.append(aligned([headings, *(_cells(each, each.outputs[output]) for each in found)]))
    print("\n\n".join(tables))


@app.command()
def remove(name: NameArgument, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Delete a model and all its snapshots. It must not be in service, and its learner must have stopped.

    Example: onnstream models remove wide
    """
    from onnstream.stream.store.roster import Roster

    Roster(load_config(config_path).store.url).remove(name)
    print(f'Removed the model "{name}".')


def promote(
    name: NameArgument,
    force: Annotated[bool, typer.Option("--force", help="Even if the model is in doubt or far behind.")] = False,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Put a model in service. Running servers load it and then switch, with no restart.

    Example: onnstream promote wide
    """
    from onnstream.model.encoding.encoder import Encoder
    from onnstream.model.snapshot.definition import read_definition
    from onnstream.stream.store.errors import DamagedOrder
    from onnstream.stream.store.loading import load_scorer
    from onnstream.stream.store.roster import Roster
    from onnstream.stream.store.standings import doubts_about

    config = load_config(config_path)
    roster = Roster(config.store.url)
    store = roster.require(name)
    try:
        before = roster.read().serving
    except DamagedOrder:
        before = None
    if before == name:
        if roster.damage():
            roster.put_in_service(name)
        print(f'"{name}" is in service already.')
        return
    # Scoring with it shows that servers can, and leaves its kernels compiled for those on this machine.
    scorer, manifest = load_scorer(store)
    scorer.score(Encoder(scorer.features, config.limits, scoring=True).encode_records([{}]).batch)
    in_service = roster.store_of(before or name)
    if doubts := "; and ".join(doubts_about(store, scorer.unfit, in_service)):
        if not force:
            raise Failure(f'"{name}" was not promoted: {doubts}. To promote it all the same, add --force')
        log.warning('Promoting "%s", though %s', name, doubts)
    roster.put_in_service(name)
    print(f'"{name}" is in service, from its snapshot {manifest.version}. Servers switch within seconds.')
    if before is None or not (served := in_service.catalog().served()):
        return
    known = read_definition(served.definition)[0].fields
    if needed := [json.dumps(field) for field in scorer.features.fields if field not in known]:
        print(f'It needs fields that "{before}" does not, so bidders must send them: {", ".join(needed)}.')
    ours, theirs = (
        each and each.definition.get("conversions", {}).get("window_seconds") for each in (manifest, served)
    )
    if ours and theirs and ours != theirs:
        print(f'Its cvr counts conversions within {ours:,.0f} seconds, and that of "{before}" within {theirs:,.0f}.')
    print(f"To go back, run `onnstream promote {before}`.")


def _describe(standing: "ModelStanding") -> dict[str, object]:
    """The figures of the first output lie among the model's own keys."""
    figures = {output: _figures(each) for output, each in standing.outputs.items()}
    return {
        "name": standing.name,
        "serving": standing.serving,
        "events": standing.events,
        **next(iter(figures.values())),
        "running": standing.is_running,
        "holds": standing.holds,
    } | ({"cvr": figures["cvr"] | {"unfit_because": cvr.unfit_because}} if (cvr := standing.outputs.get("cvr")) else {})


def _figures(output: "OutputStanding") -> dict[str, object]:
    result = output.result
    return {
        "logloss_difference": result and result.logloss_difference,
        "interval": result and result.interval,
        "verdict": output.verdict,
        "shared_events": result and result.events,
        "calibration": output.calibration,
        "serving_calibration": result and result.other_calibration,
    }


def _cells(standing: "ModelStanding", output: "OutputStanding") -> list[str]:
    result, state = output.result, "running" if standing.is_running else "not running"
    return [
        standing.name,
        f"{standing.events:,}",
        ", ".join([state, *(f"held by {hold.replace('_', '-')}" for hold in standing.holds)]),
        "-" if output.calibration is None else f"{output.calibration:.3f}",
        f"{result.events:,}" if result else "-",
        "{:+.5f} ({:+.5f} to {:+.5f})".format(result.logloss_difference, *result.interval) if result else "-",
        output.verdict + ", served as null" * bool(output.unfit_because),
    ]
