"""`onnstream explain`"""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.commands.options import ConfigOption, ServedNameOption
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.stopping import stop_on_signals

if TYPE_CHECKING:
    from onnstream.service.explanations import ExplainedChange, Explanation

log = logging.getLogger(__name__)

_SHOWN_FIELDS = 12
_ABOUT_HISTORY = (
    "history(...) is how often those values had lately been shown and clicked, as the snapshot counted them.\n"
    "The values' own shares stand apart, under their fields' names."
)


def explain(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="Rows to explain; - is standard input.")],
    versions: Annotated[
        str | None, typer.Option(metavar="A,B", help="Explain how each score changed from snapshot A to snapshot B.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with null for a bad row.")] = False,
    name: ServedNameOption = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Says how much each field adds to a row's scores, or to their change between two snapshots.

    Example: onnstream explain rows.csv --versions 41,57
    """
    numbers: list[int | None] = _parse_versions(versions) if versions else [None]
    config = load_config(config_path)
    from onnstream.service.explanations import change_between, explanations, nothing_to_explain
    from onnstream.service.stored import existing_store
    from onnstream.service.training.plan import rereadable
    from onnstream.stream.files.scoring import score_file
    from onnstream.stream.store.loading import load_scorer

    store, scorers = existing_store(config, name), []
    for scorer, manifest in (load_scorer(store, number) for number in numbers):
        if why := nothing_to_explain(scorer):
            raise Failure(f"in snapshot {manifest.version} {why}")
        for output, why in scorer.unfit.items():
            log.warning("%s is not explained, since it is null in snapshot %d: %s", output, manifest.version, why)
        scorers.append(scorer)
    with stop_on_signals() as stopping, rereadable([path]) as (file,):
        first, *second = (
            chain.from_iterable(
                map(attrgetter("rows"), score_file(file, config.files, config.limits, scorer, stopping, explanations))
            )
            for scorer in scorers
        )
        rows = (
            (old and new and change_between(old, new) for old, new in zip(first, *second, strict=False))
            if second
            else first
        )
        entries = {name for scorer in scorers for name in scorer.features.history_entries}
        bad_rows = sum(row is None for row in (_print_json(rows) if as_json else _print_text(rows, entries)))
        if stopping.is_set():
            raise Failure("stopped, so the output is incomplete")
    if bad_rows:
        raise Failure(f"{bad_rows:,} row(s) could not be read, and have no explanation")


def _parse_versions(text: str) -> list[int | None]:
    numbers = [part.strip() for part in text.split(",")]
    if len(numbers) != 2 or not all(number.isdecimal() for number in numbers):
        raise ConfigError(f'--versions "{text}": give two snapshots\' numbers, as 41,57')
    return [int(number) for number in numbers]


Rows = Iterable["Explanation | ExplainedChange | None"]


def _print_json(rows: Rows) -> Iterator[object]:
    opening = "["
    for row in rows:
        print(f"{opening}\n{row.model_dump_json(exclude_unset=True) if row else 'null'}", end="")
        opening = ","
        yield row
    print("[]" if opening == "[" else "\n]")


def _print_text(rows: Rows, entries: Collection[str]) -> Iterator[object]:
    squares, count = defaultdict[str, Counter[str]](Counter), 0
    for number, row in enumerate(rows, 1):
        parts = [part for part in (row, row and row.cvr_explanation) if part]
        print(
            f"Row {number}:", "\n".join(_describe(part, entries) for part in parts) or "could not be read", end="\n\n"
        )
        for part in parts:
            squares[part.output].update({field: share**2 for field, share in part.shares.items()})
        count += row is not None
        yield row
    for output, totals in squares.items() if count > 1 else ():
        print(f"Over all {count:,} rows, the fields' typical shares{' of cvr' * (output == 'cvr')} (root mean square):")
        for field in _shown([field for field, _ in totals.most_common()], entries):
            print(f"  {math.sqrt(totals[field] / count):7.3f}  {_spelt(field)}")
    if entries and count:
        print("\n" * (count > 1) + _ABOUT_HISTORY)


def _shown(ranked: Sequence[str], entries: Collection[str]) -> list[str]:
    """Each entry of history costs speed, so its share is shown however small."""
    return [field for rank, field in enumerate(ranked) if rank < _SHOWN_FIELDS or field in entries]


def _describe(row: "Explanation | ExplainedChange", entries: Collection[str]) -> str:
    from onnstream.service.explanations import Explanation

    name, score = "cvr " * (row.output == "cvr"), attrgetter(row.output)
    if isinstance(row, Explanation):
        then, now, lines = row, row, [f"{name}{score(row):.3%}, a logit of {row.logit:.3f}"]
        rest = f"  {row.baseline:+7.3f}  (the baseline: every field average)"
    else:
        then, now = row.before, row.after
        lines = [
            f"{name}from {score(row.before):.3%} to {score(now):.3%}, a change in the logit of {row.logit_change:+.3f}"
        ]
        rest = f"  {row.baseline_change:+7.3f}  (the baseline, which moves every score)"
    shown = _shown(list(row.shares), entries)
    for field in shown:
        mark = "  (missing)" if field in now.missing else "  (unknown value)" if field in now.unknown else ""
        mark += "  (added)" if field not in then.shares else "  (removed)" if field not in now.shares else ""
        lines.append(f"  {row.shares[field]:+7.3f}  {_spelt(field)}{mark}")
    if others := [share for field, share in row.shares.items() if field not in shown]:
        lines.append(f"  {sum(others):+7.3f}  ({len(others)} other fields)")
    return "\n".join([*lines, rest])


def _spelt(field: str) -> str:
    return field if field.isprintable() else json.dumps(field)
