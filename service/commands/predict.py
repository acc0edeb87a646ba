"""`onnstream predict`"""

from pathlib import Path
from typing import Annotated

import typer

from model.errors import Failure
from service.commands.options import ConfigOption, ServedNameOption
from service.config import DEFAULT_CONFIG, load_config


def predict(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A file or folder of rows; - is standard input.")],
    version: Annotated[
        int | None, typer.Option(metavar="N", help="The snapshot to use, in place of the one that is served.")
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    name: ServedNameOption = None,
) -> None:
    """Scores a file's rows with the snapshot that `serve` would use.

    Prints a CSV with the column ctr, and cvr where the model has it, one line a row. A bad row gets an empty cell and
    a message, and the exit status is then 1.

    Example: onnstream predict tomorrow.csv > ctr.csv
    """
    from service.progress import Progress
    from service.stopping import stop_on_signals
    from stream.files.opening import require_files
    from stream.files.scoring import score_file, scores_of
    from stream.store.loading import load_scorer
    from stream.store.store import Store

    config = load_config(config_path).existing(name)
    require_files([path])
    scorer, _ = load_scorer(Store(config.store.url), version)
    header, rows, bad_rows = (
        ",".join(scorer.outputs) + "\n",
        0,
        0,
    )  # the header waits until the file has proved readable
    with stop_on_signals() as stopping, Progress("predict") as progress:
        for scores in score_file(path, config.files, config.limits, scorer, stopping, scores_of):
            # A blank line would be no row at all to most readers of CSV.
            cells = [",".join(map(repr, row) if row else ['""'] * len(scorer.outputs)) + "\n" for row in scores.rows]
            print(header + "".join(cells), end="", flush=True)
            header = ""
            rows, bad_rows = rows + len(cells), bad_rows + scores.rows.count(None)
            progress.show(rows, fraction=scores.fraction_read)
        if stopping.is_set():
            raise Failure(f"stopped after {rows:,} rows, so the output is incomplete")
    print(header, end="")
    if bad_rows:
        raise Failure(f"{bad_rows:,} of {rows:,} rows could not be scored, and have an empty cell")
