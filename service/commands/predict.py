"""`onnstream predict`"""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption, KeepOption, ServedNameOption
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.csv_lines import EMPTY, line_of

if TYPE_CHECKING:
    from onnstream.model.batch import Batch
    from onnstream.model.scorer import ModelScorer

log = logging.getLogger(__name__)


def predict(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A file or folder of rows; - is standard input.")],
    version: Annotated[
        int | None, typer.Option(metavar="N", help="The snapshot to use, in place of the one that is served.")
    ] = None,
    keep: KeepOption = None,
    spread: Annotated[
        bool, typer.Option("--spread", help="Add spread, the standard deviation of ctr's log odds, and cvr_spread.")
    ] = False,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
) -> None:
    """Scores a file's rows with the snapshot that `serve` would use.

    Prints a CSV with the column ctr, and cvr where the model has it, one line a row. The cells of cvr are empty while
    it is not fit to bid on. A bad row gets empty cells and a message, and the exit status is then 1.

    Example: onnstream predict tomorrow.csv --keep request_id > ctr.csv
    """
    from onnstream.model.state import SPREAD_NAMES
    from onnstream.service.progress import Progress
    from onnstream.service.stopping import stop_on_signals
    from onnstream.service.stored import existing_store
    from onnstream.stream.files.opening import require_files
    from onnstream.stream.files.scoring import score_file
    from onnstream.stream.store.loading import load_scorer

    config = load_config(config_path)
    require_files([path])
    scorer, manifest = load_scorer(existing_store(config, name), version)
    for output, why in scorer.unfit.items():
        log.warning("%s is empty, since it is not fit to bid on in snapshot %d: %s", output, manifest.version, why)
    columns = [*scorer.outputs, *(SPREAD_NAMES[output] for output in scorer.outputs if spread)]
    header = line_of(keep or (), columns)  # it waits until the file has proved readable
    no_scores, rows, bad_rows, work = (EMPTY,) * len(columns), 0, 0, partial(_cells, spread=spread)
    with stop_on_signals() as stopping, Progress("predict") as progress:
        for scores in score_file(path, config.files, config.limits, scorer, stopping, work, keep or ()):
            lines = [line_of(kept, cells or no_scores) for kept, cells in zip(scores.kept, scores.rows, strict=True)]
            print(header + "".join(lines), end="", flush=True)
            header = ""
            rows, bad_rows = rows + len(lines), bad_rows + scores.rows.count(None)
            progress.show(rows, fraction=scores.fraction_read)
        if stopping.is_set():
            raise Failure(f"stopped after {rows:,} rows, so the output is incomplete")
    print(header, end="")
    if bad_rows:
        raise Failure(f"{bad_rows:,} of {rows:,} rows could not be scored, and have an empty cell")


def _cells(scorer: "ModelScorer", batch: "Batch", *, spread: bool) -> list[tuple[str, ...]]:
    scored = scorer.score(batch, spread=spread)
    columns = (
        [EMPTY] * len(batch) if scores is None else map(repr, scores.tolist())
        for scores in (*scored.scores.values(), *scored.spreads.values())
    )
    return list(zip(*columns, strict=True))
