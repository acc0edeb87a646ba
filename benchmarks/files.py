"""`train` from a CSV file with the default preset and with `online`, on Criteo's rows."""

import gzip
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from benchmarks.measuring import Rate, hardware, print_table
from onnstream.model.batch import Batch
from onnstream.service.config import build_config
from onnstream.service.training.plan import RunPlan
from onnstream.service.training.trial import Trial
from tests.support.logs import LOGS


def read_all(plan: RunPlan) -> tuple[Batch, float]:
    """The encoded events, and how many a second were read."""
    start = time.perf_counter()
    with closing(plan.open(quiet=True)) as source:
        batches = list(iter(lambda: source.read(1 << 14), None))
    seconds = time.perf_counter() - start
    events = Batch.concat(batches)
    return events, len(events) / seconds


def train_rate(plan: RunPlan) -> float:
    trial = Trial(plan, breaker=True)
    trial.run("train", threading.Event())
    return trial.events_per_second or 0.0


def main() -> None:
    log = LOGS["criteo"]
    with tempfile.TemporaryDirectory() as folder, gzip.open(log.path, "rt") as lines:
        path = Path(folder, "criteo.csv")
        with path.open("w") as file:
            print(*log.columns, sep=",", file=file)
            file.writelines(line.replace("\t", ",") for line in lines)
        plans = {
            f"`train`, `{preset}`": RunPlan(
                build_config({"features": log.features, "model": {"preset": preset}}, path), [path]
            )
            for preset in ("online", "stream")
        }
        read_all(plan := next(iter(plans.values())))  # loads the encoder's kernels
        turns = [[*map(train_rate, plans.values()), read_all(plan)[1]] for _ in range(3)]
    rates = dict(zip([*plans, "reading alone"], map(Rate, map(list, zip(*turns, strict=True))), strict=True))
    online = next(iter(rates.values())).median
    print(hardware(), end="\n\n")
    print_table(
        ["", "events a second (range)", "over `online`"],
        ([name, rate, f"{rate.median / online:.2f}"] for name, rate in rates.items()),
    )


if __name__ == "__main__":
    main()
