"""`onnstream forget`"""

import logging
import time
from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption, check_name
from onnstream.service.config import DEFAULT_CONFIG, load_config

logger = logging.getLogger(__name__)


def forget(
    field: Annotated[str, typer.Argument(metavar="FIELD", help="A categorical or multi-valued field.")],
    values: Annotated[list[str] | None, typer.Argument(metavar="VALUE...", help="As the events have them.")] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", metavar="FILE", help="A file of values, one a line; - is standard input."),
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", callback=check_name, help="One model, and not all that have the field."),
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for a running learner to do it.")
    ] = 30,
) -> None:
    """Remove values, such as a user's ID, from the store's models, with their counts and waiting clicks.

    They then score as values that were never seen.

    Example: onnstream forget user_id u-1042 u-2207
    """
    from onnstream.service.forgetting.following import outcome, see_through
    from onnstream.service.forgetting.orders import give_order, models_with
    from onnstream.service.forgetting.values import read_values

    config = load_config(config_path)
    models, notes = models_with(config, field, name)
    texts = read_values(field, values or [], files or [])
    orders = [give_order(config, model, field, texts) for model in models]  # all first, so that no failure stops one
    print(f'Forgetting {len(set(texts)):,} value(s) of "{field}".', *notes, sep="\n", flush=True)
    deadline, failures = time.monotonic() + wait, []
    for model, order in zip(models, orders, strict=True):
        try:
            see_through(model.store, order, config.store.keep_days, deadline)
            print(*(f"{model.name}: {line}" for line in outcome(model, order)), sep="\n", flush=True)
            for damage in model.store.erasures.read().damage.values():
                logger.warning("%s", damage)
        except Failure as failure:
            failures.append(f'model "{model.name}" has its order, but has not forgotten yet: {failure}')
    if failures:
        raise Failure(". ".join(failures))
