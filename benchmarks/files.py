"""`train` from a CSV file against the bare learning step, on Criteo's rows."""

import argparse
import gzip
import tempfile
import threading
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measuring import hardware, print_table
from benchmarks.step import step_rate
from model.batch import Batch
from service.config import build_config
from service.training.plan import RunPlan
from service.training.trial import Trial
from tests.support.logs import LOGS


def read_all(plan: RunPlan) -> tuple[Batch, float]:
    """The encoded events, and how many a second were read."""
    start = time.perf_counter()
    with closing(plan.open(quiet=True)) as source:
        batches = list(iter(lambda: source.read(1 << 14), None))
    seconds = time.perf_counter() - start
    events = Batch.concat(batches)
    return events, len(events) / seconds


def train_rate(plan: RunPlan) -> float | None:
    trial = Trial(plan, plan.config.model, breaker=True)
    trial.run("train", threading.Event())
    return trial.events_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=160_000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2500, 256])
    arguments = parser.parse_args()
    log, rows = LOGS["criteo"], []
    with tempfile.TemporaryDirectory() as folder, gzip.open(log.path, "rt") as lines:
        path = Path(folder, "criteo.csv")
        with path.open("w") as file:
            print(*log.columns, sep=",", file=file)
            file.writelines(line.replace("\t", ",") for line in islice(cycle(lines), arguments.events))
        for size in arguments.batch_sizes:
            plan = RunPlan(build_config({"features": log.features, "learn": {"batch_size": size}}, path), [path])
            read_all(plan)  # loads the encoder's kernels
            events, reading = read_all(plan)
            step, train = step_rate(plan.config, events, seconds=1.5), train_rate(plan) or 0.0
            rows.append([f"{size:,}", *(f"{rate:,.0f}" for rate in (reading, step, train)), f"{train / step:.2f}"])
    print(hardware(), end="\n\n")
    print_table(["batch", "reading alone, events a second", "bare step", "`train`", "of the bare step"], rows)


if __name__ == "__main__":
    main()
