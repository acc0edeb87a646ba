"""`Learner.learn` on pandas, Polars and Arrow frames, beside `train` on the same rows of Criteo in a file."""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import polars
import pyarrow.csv
import pyarrow.parquet

import onnstream
from benchmarks.measuring import Rate, hardware, print_table
from onnstream.service.config import build_config
from onnstream.service.training.plan import RunPlan
from onnstream.service.training.trial import Trial
from tests.support.logs import LOGS

LOG = LOGS["criteo"]


def train_seconds(path: Path, *, with_scores: bool) -> float:
    with path.with_name("scores.csv").open("w") as scores:
        plan = RunPlan(build_config({"features": LOG.features}, path), [path])
        return seconds_of(
            partial(Trial(plan, breaker=True, predictions=scores if with_scores else None).run, "", threading.Event())
        )


def learn_seconds(frame: Any) -> float:
    return seconds_of(partial(onnstream.Learner(features=LOG.features.model_dump()).learn, frame))


def seconds_of(work: Callable[[], object]) -> float:
    """From the first byte read to the last step. Making the model counts on neither side."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="Only the first so many.")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    table = LOG.table().slice(0, options.rows)
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.csv.write_csv(table, csv := Path(folder, "log.csv"), pyarrow.csv.WriteOptions(quoting_style="none"))
        pyarrow.parquet.write_table(table, parquet := Path(folder, "log.parquet"))
        ways = {
            "`train --predictions`, from CSV": partial(train_seconds, csv, with_scores=True),
            "`train`, from CSV": partial(train_seconds, csv, with_scores=False),
            "`train`, from Parquet": partial(train_seconds, parquet, with_scores=False),
            "`learn`, from pandas": partial(learn_seconds, table.to_pandas()),
            "`learn`, from Polars": partial(learn_seconds, polars.from_arrow(table)),
            "`learn`, from Arrow": partial(learn_seconds, table),
        }
        _, *turns = ([len(table) / seconds() for seconds in ways.values()] for _ in range(1 + options.repeats))
    rates = [Rate(list(own)) for own in zip(*turns, strict=True)]
    print(f"{hardware()}; {len(table):,} rows", end="\n\n")
    print_table(
        ["", "events a second (range)", "over `train --predictions`", "over `train` from CSV"],
        (
            [name, rate, *(f"{rate.median / base.median:.2f}" for base in rates[:2])]
            for name, rate in zip(ways, rates, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
