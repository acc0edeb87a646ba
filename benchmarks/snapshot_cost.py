"""The processor time of snapshots in all threads, as a share of the learning loop's on Criteo's IDs. Needs Linux."""

import argparse
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks.measuring import hardware, print_table
from benchmarks.streams import batch_of, endless
from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.model.state import State
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from onnstream.stream.source import StillSource
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.trainer import Trainer
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
PARTS = {
    "publisher": "the loop's thread: checks, copies and the ledger",
    "refresh": "the loop's thread: the status, also for the metrics",
    "snapshots": "another thread: checksums, writing and pruning",
    "status": "another thread: the status file and the orders",
}


class Meter:
    """Processor seconds by part, and the whole process's."""

    def __init__(self) -> None:
        self._in_methods = Counter[str]()

    def watch(self, part: str, owner: object, name: str) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any) -> None:
            started = time.thread_time()
            method(*arguments)
            self._in_methods[part] += time.thread_time() - started

        setattr(owner, name, timed)

    def read(self) -> Counter[str]:
        seconds = self._in_methods + Counter(process=time.process_time(), wall=time.perf_counter())
        for thread in threading.enumerate():
            if (part := thread.name.partition("_")[0]) in PARTS:
                seconds[part] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return seconds


class TimedSource(StillSource):
    """Ends after so many seconds, and keeps the figures of that moment: the last checkpoint is not measured."""

    def __init__(self, batches: Iterator[Batch], seconds: float, loop: Loop, meter: Meter) -> None:
        super().__init__(State({"kind": "benchmark"}))
        self._batches, self._seconds, self._loop, self._meter = batches, seconds, loop, meter
        self.events, self.spent, self.status = 0, Counter[str](), loop.status()

    def read(self, count: int) -> Batch | None:
        if not self.events:
            self._first = self._meter.read()
        elif time.perf_counter() - self._first["wall"] >= self._seconds:
            self.spent, self.status = self._meter.read() - self._first, self._loop.status()
            return None
        self.events += count
        return next(self._batches)


def measure(log: Batch, options: argparse.Namespace, seconds: float) -> TimedSource:
    step = StepSettings(batch_size=options.batch_size)
    learner = ModelLearner(FEATURES, ModelSettings(preset=options.preset), TableSettings(), step)
    loop, meter = Loop(Trainer(learner, SamplingSettings(), GuardSettings(), MonitorSettings())), Meter()
    source = TimedSource(endless(log, options.batch_size), seconds, loop, meter)
    with tempfile.TemporaryDirectory() as folder:
        publisher = Publisher(StoreSettings(url=folder, every_seconds=options.every_seconds), loop.trainer)
        for name in ("save_before_doubt", "follow_orders", "save_if_due", "send_if_due"):
            meter.watch("publisher", publisher, name)
        meter.watch("refresh", loop, "refresh_status")
        loop.run(source, threading.Event(), publisher)
    return source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--every-seconds", type=float, default=1)
    parser.add_argument("--preset", default="stream")
    parser.add_argument("--batch-size", type=int, default=256)
    options = parser.parse_args()
    log = batch_of("criteo")
    measure(log, options, 1)  # loads the kernels
    run = measure(log, options, options.seconds)
    spent, written = run.spent, run.status.snapshots

    def row(name: str, seconds: float) -> list[str]:
        return [name, f"{1000 * seconds / spent['wall']:,.0f}", f"{seconds / spent['process']:.1%}"]

    print(f"`{options.preset}`, batches of {options.batch_size:,}, on {hardware()}\n")
    rows = [row(name, spent[part]) for part, name in PARTS.items()]
    rows += [row("all of these", sum(spent[part] for part in PARTS)), row("the whole process", spent["process"])]
    print_table([f"a snapshot every {options.every_seconds:g} s", "processor ms a second", "share"], rows)
    kinds = ", ".join(f"{count} {kind}" for kind, count in written.written.items())
    print(
        f"It learned {run.events / spent['wall']:,.0f} events a second, up to {run.status.table.ids:,} IDs, "
        f"and wrote {written.written_bytes / run.events:,.0f} bytes an event: {kinds}."
    )


if __name__ == "__main__":
    main()
