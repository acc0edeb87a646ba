"""The loop's rate on Criteo's IDs with snapshots over its rate with none, and what the snapshots weigh."""

import argparse
import tempfile
import threading
import time
from collections.abc import Iterator

from benchmarks.measuring import hardware, print_table
from benchmarks.streams import batch_of, endless
from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.model.state import State
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher, Publisher
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from onnstream.stream.source import StillSource
from onnstream.stream.status import Status
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.trainer import Trainer
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features


class TimedSource(StillSource):
    """Ends after so many seconds, and keeps the loop's status of that moment: the last checkpoint is not measured."""

    def __init__(self, batches: Iterator[Batch], seconds: float, loop: Loop) -> None:
        super().__init__(State({"kind": "benchmark"}))
        self._batches, self._seconds, self._loop = batches, seconds, loop
        self._started: float | None = None
        self.events, self.seconds, self.status = 0, 0.0, Status(0)

    def read(self, count: int) -> Batch | None:
        self._started = self._started or time.perf_counter()
        self.seconds, self.status = time.perf_counter() - self._started, self._loop.status()
        if self.seconds >= self._seconds:
            return None
        self.events += count
        return next(self._batches)


def measure(log: Batch, options: argparse.Namespace, seconds: float, store: StoreSettings | None) -> TimedSource:
    step = StepSettings(batch_size=options.batch_size)
    learner = ModelLearner(FEATURES, ModelSettings(preset=options.preset), TableSettings(), step)
    loop = Loop(Trainer(learner, SamplingSettings(), GuardSettings(), MonitorSettings()))
    source = TimedSource(endless(log, options.batch_size), seconds, loop)
    loop.run(source, threading.Event(), Publisher(store, loop.trainer) if store else NoPublisher())
    return source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="the length of each of the four runs")
    parser.add_argument("--every-seconds", type=float, default=1)
    parser.add_argument("--preset", default="stream")
    parser.add_argument("--batch-size", type=int, default=256)
    options = parser.parse_args()
    log = batch_of("criteo")
    measure(log, options, 1, None)  # loads the kernels

    runs = []
    for snapshots in (False, True, True, False):  # in this order a steady drift of the machine's speed cancels out
        with tempfile.TemporaryDirectory() as folder:
            store = StoreSettings(url=folder, every_seconds=options.every_seconds) if snapshots else None
            runs.append((snapshots, measure(log, options, options.seconds, store)))
    plain = sum(run.events / run.seconds for snapshots, run in runs if not snapshots) / 2

    def row(snapshots: bool, run: TimedSource) -> list[str]:
        written, rate = run.status.snapshots, run.events / run.seconds
        return [
            f"every {options.every_seconds:g} s" if snapshots else "none",
            f"{rate:,.0f}",
            f"{rate / plain:.3f}",
            f"{run.status.stage_seconds['snapshot'] / run.seconds:.1%}",
            ", ".join(f"{count} {kind}" for kind, count in written.written.items()),
            f"{written.written_bytes:,}",
            f"{written.written_bytes / run.events:,.0f}",
        ]

    print(f"`{options.preset}`, batches of {options.batch_size:,}, on {hardware()}\n")
    header = ["snapshots", "events a second", "of the mean with none", "learning thread's time", "written", "bytes"]
    print_table([*header, "bytes an event"], [row(*run) for run in runs])


if __name__ == "__main__":
    main()
