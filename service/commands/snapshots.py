"""`onnstream snapshots`: what is stored, and what is served."""

import json
import logging
from typing import TYPE_CHECKING, Annotated

import rich.console
import rich.table
import typer

from onnstream.service.commands.options import ConfigOption, ServedNameOption
from onnstream.service.config import DEFAULT_CONFIG, load_config

if TYPE_CHECKING:
    from onnstream.stream.store.catalog import Catalog
    from onnstream.stream.store.manifest import Manifest

logger = logging.getLogger(__name__)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="See what is stored, and choose what is served.\n\nExample: onnstream snapshots list",
)


@app.command("list")
def list_snapshots(
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the snapshots, oldest first.

    Example: onnstream snapshots list --json
    """
    from onnstream.service.stored import chosen_model

    model = chosen_model(load_config(config_path), name)
    store = model.store
    if model.others:
        state = "is" if model.name == model.serving else "is not"
        logger.info(
            'These are the snapshots of "%s", which %s in service. The store also has: %s',
            model.name,
            state,
            ", ".join(model.others),
        )
    catalog, erasures = store.catalog(), store.erasures.names()
    for damage in store.order_damage(catalog):
        logger.warning("%s", damage)
    if as_json:
        print(json.dumps([_describe(manifest, catalog, erasures) for manifest in catalog.manifests.values()], indent=2))
    elif catalog.manifests:
        _print_table(catalog, erasures, "served if promoted" if model.not_in_service else "served")
    else:
        logger.info("The store %s has no snapshot yet", store.url)


@app.command()
def pin(
    version: Annotated[int, typer.Argument(metavar="N")],
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
) -> None:
    """Serve snapshot N until `unpin`. The learner goes on.

    Example: onnstream snapshots pin 42
    """
    from onnstream.service.stored import chosen_model
    from onnstream.stream.store import steering

    model = chosen_model(load_config(config_path), name)
    steering.pin(model.store, version)
    print(f"Pinned snapshot {version}{model.of_it}.", model.not_in_service or "Servers take it within seconds.")


@app.command()
def unpin(config_path: ConfigOption = DEFAULT_CONFIG, name: ServedNameOption = None) -> None:
    """Serve the latest published snapshot again.

    Example: onnstream snapshots unpin
    """
    from onnstream.service.stored import chosen_model
    from onnstream.stream.store.orders import Pin

    model = chosen_model(load_config(config_path), name)
    model.store.remove_order(Pin)
    print(f"Nothing{model.of_it} is pinned.", model.not_in_service or "Servers follow the latest published snapshot.")


def _describe(manifest: "Manifest", catalog: "Catalog", erasures: set[str]) -> dict[str, object]:
    return {
        "version": manifest.version,
        "events": manifest.events,
        "checkpoint": manifest.checkpoint,
        "published": manifest.published,
        "served": manifest is catalog.served(),
        "pinned": manifest.version == catalog.pinned,
        "kind": manifest.kind,
        "created": _spelt(manifest.created),
        "bytes": manifest.size,
        "held_by": manifest.held_by,
        "held_because": manifest.held_because,
        "unfit": manifest.unfit,
        "before_forget": manifest.is_from_before(erasures),
        "event_time": _spelt(manifest.traffic.event_time),
        "observed_ctr": manifest.traffic.observed_ctr,
        "logloss": manifest.traffic.logloss,
        "warnings": manifest.traffic.warnings,
    }


def _print_table(catalog: "Catalog", erasures: set[str], served: str) -> None:
    numbers = (rich.table.Column(name, justify="right") for name in ("version", "events", "MB"))
    recent = (rich.table.Column(name, justify="right") for name in ("click rate", "logloss"))
    table = rich.table.Table(*numbers, "created", "event time", *recent, "kind", "state", box=None, pad_edge=False)
    for manifest in catalog.manifests.values():
        traffic = manifest.traffic
        states = (
            manifest is catalog.served() and served,
            manifest.version == catalog.pinned and "pinned",
            manifest.held_by and f"held by {manifest.held_by.replace('_', '-')}",
            *traffic.warnings,
            manifest.held_because,
            *(f"{output} is null" for output in manifest.unfit),
            manifest.is_from_before(erasures) and "from before a forget",
        )
        table.add_row(
            str(manifest.version),
            f"{manifest.events:,}",
            f"{manifest.size / 1e6:,.1f}",
            _spelt(manifest.created),
            _spelt(traffic.event_time) or "-",
            "-" if traffic.observed_ctr is None else f"{100 * traffic.observed_ctr:.3g}%",
            "-" if traffic.logloss is None else f"{traffic.logloss:.4f}",
            manifest.kind,
            ", ".join(state for state in states if state),
        )
    rich.console.Console(markup=False, width=400).print(table)


def _spelt(seconds: float | None) -> str | None:
    from onnstream.stream.status import spell_time

    return None if seconds is None else spell_time(seconds)
