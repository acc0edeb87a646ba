"""An auction's processor time inside a bidder and over HTTP, and the export and swap of a large table."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import serving_rig as rig
from benchmarks.measuring import hardware, print_table
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from tests.support import ports
from tests.support.processes import ONNSTREAM, run
from tests.support.servers import serving

HERE = Path(__file__).parent
REPEATS, TURNS = 5, 21
SERVER, ROUND_TRIP, JAVA = "`serve`, one worker", "`serve`: the round trip, by the clock", "Java, from raw values"
VOWPAL = "--quiet -t -b 24 -q :: --random_weights --loss_function logistic --csoaa_ldf=mc --probabilities"
# A child's peak starts from its parent's size, so a small process starts the exporter.
PEAK_OF = (
    "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(r.RUSAGE_CHILDREN)[2])"
)

Auction = dict[str, Any]
Turn = Callable[[float], float]  # works for about so many seconds, and gives the seconds that an auction cost


class Shape(NamedTuple):
    context: tuple[str, ...]
    candidate: tuple[str, ...]
    candidates: int
    numeric: tuple[str, ...] = ()

    @property
    def features(self) -> FeatureSettings:
        categorical = [name for name in self.context + self.candidate if name not in self.numeric]
        return FeatureSettings(label="click", categorical=categorical, numeric=self.numeric)

    def rows(self, names: tuple[str, ...], count: int) -> list[dict[str, Any]]:
        rows = rig.random_rows(names, count)
        return [row | {name: int(row[name], 16) for name in self.numeric if name in row} for row in rows]

    def auctions(self, count: int = 50) -> list[Auction]:
        contexts = self.rows(self.context, count)
        return [{"features": row, "candidates": self.rows(self.candidate, self.candidates)} for row in contexts]


SHAPES = {
    "20 candidates, 12 + 4 fields": Shape(rig.CONTEXT[:12], rig.CANDIDATE[:4], 20),
    "500 candidates, 26 + 13 fields": Shape(rig.CONTEXT, rig.CANDIDATE, 500),
    "the same, 13 of them numeric": Shape(rig.CONTEXT, rig.CANDIDATE, 500, rig.CONTEXT[:9] + rig.CANDIDATE[:4]),
}


def store_of(folder: Path, features: FeatureSettings, rows: list[dict[str, Any]]) -> int:
    """Gives the IDs in its table."""
    table, step = TableSettings(memory_mb=256 + len(rows) // 16, admit_after=1), StepSettings(device="cpu")
    learner = ModelLearner(features, ModelSettings(), table, step)
    learner.learn(Encoder(features).encode_records(rig.labelled(rows)).batch)
    Writer(Store(str(folder / "snapshots")), keep_days=1).write(Draft("full", learner.export("full"), None, len(rows)))
    return learner.table_stats().ids


def export_arguments(shape: Shape) -> list[str]:
    return ["export", "model.onnx", "--candidate-fields", ",".join(shape.candidate)]


def processor_seconds(pid: int) -> float:
    family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
    return sum(sum(each.cpu_times()[:2]) for each in family)


def calling(call: Callable[[Any], object], pieces: list[Any], clock: Callable[[], float]) -> Turn:
    def turn(seconds: float) -> float:
        before, until = clock(), time.perf_counter() + seconds
        for done, piece in enumerate(cycle(pieces), 1):
            call(piece)
            if time.perf_counter() > until:
                return (clock() - before) / done
        raise ValueError("no auctions")

    return turn


class Driver:
    """A process that scores with one of the manual's bidders, on orders."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process
        self.load_seconds = float(process.stdout.readline())

    def order(self, order: object) -> list[float]:
        print(order, file=self._process.stdin, flush=True)
        return [*map(float, self._process.stdout.readline().split())]

    def turn(self, seconds: float) -> float:
        before = processor_seconds(self._process.pid)
        (done,) = self.order(seconds)
        return (processor_seconds(self._process.pid) - before) / done


@contextmanager
def driving(language: str, folder: Path, auctions: list[Auction]) -> Iterator[Driver]:
    (folder / "auctions.json").write_text(json.dumps(auctions))
    if language == "java":
        command = ["java", "-cp", ports.class_path(), HERE / "ExportTiming.java"]
    else:
        shutil.copy(HERE / "export_timing.go", shutil.copytree(ports.DOCS / "go", folder / "go") / "main.go")
        subprocess.run(["go", "build"], cwd=folder / "go", check=True)
        command = ports.command_of("go", folder / "go")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "model.onnx", "auctions.json"], cwd=folder, **pipes) as process:
        yield Driver(process)


def bare_graph(folder: Path, auctions: list[Auction]) -> Turn:
    from tests.support.exports import Bidder

    bidder = Bidder(folder / "model.onnx")
    inputs = [bidder.inputs(**auction) for auction in auctions]
    return calling(lambda own: bidder.session.run(None, own), inputs, time.process_time)


def vowpal(auctions: list[Auction]) -> Turn:
    """Three calls into its C++ for an auction, which cost less than its own driver does over a file."""
    from vowpalwabbit import Workspace

    def words(row: dict[str, Any]) -> str:
        return " ".join(f"{field}={value}" for field, value in enumerate(row.values()))

    def text_of(auction: Auction) -> str:
        candidates = (f"{number} |a {words(row)}" for number, row in enumerate(auction["candidates"], 1))
        return "\n".join([f"shared |c {words(auction['features'])}", *candidates])

    def score(text: str) -> None:
        examples = workspace._parse(text)
        workspace.predict_multi(examples)
        workspace._finish_example_multi_ex(examples)

    workspace = Workspace(VOWPAL)
    return calling(score, [*map(text_of, auctions)], time.process_time)


def costs_of(shape: Shape, seconds: float) -> dict[str, np.ndarray]:
    """They take turns, so that a change in the machine's pace falls on all."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, auctions = Path(name), shape.auctions()
        store_of(folder, shape.features, shape.rows(shape.features.fields, 20_000))
        run(folder, *export_arguments(shape))
        server = stack.enter_context(serving(folder, {"workers": 1}))
        server.wait_for_version(1)
        java, go = (stack.enter_context(driving(language, folder, auctions)) for language in ports.LANGUAGES)
        bodies = [json.dumps(auction).encode() for auction in auctions]

        def over_http(clock: Callable[[], float]) -> Turn:
            def turn(seconds: float) -> float:
                with rig.caller(server.port) as call:
                    return calling(call, bodies, clock)(seconds)

            return turn

        turns = {
            SERVER: over_http(lambda: processor_seconds(server.process.pid)),
            ROUND_TRIP: over_http(time.perf_counter),
            JAVA: java.turn,
            "Go, from raw values": go.turn,
            "the graph alone, from Python": bare_graph(folder, auctions),
            "Vowpal Wabbit in its own process, from text": vowpal(auctions),
        }
        java.turn(20 * seconds)  # until it is compiled
        _, *repeats = ({name: turn(seconds) for name, turn in turns.items()} for _ in range(TURNS + 1))
    return {name: np.array([repeat[name] for repeat in repeats]) for name in turns}


def large_table(ids: int) -> list[tuple[str, str]]:
    shape, fields = Shape(rig.CONTEXT, rig.CANDIDATE, 20), rig.FEATURES.fields
    events = -(-ids // len(fields))
    with tempfile.TemporaryDirectory() as name:
        rows = rig.rows_of(fields, np.arange(events).repeat(len(fields)).reshape(events, -1))
        held = store_of(folder := Path(name), rig.FEATURES, rows)

        def export() -> tuple[float, int]:
            command, started = [sys.executable, "-c", PEAK_OF, ONNSTREAM, *export_arguments(shape)], time.perf_counter()
            kilobytes = int(subprocess.check_output(command, cwd=folder))
            return time.perf_counter() - started, kilobytes * 1024

        exports, steady, swaps = [export()], [], []
        size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
        with driving("java", folder, shape.auctions(500)) as java:
            java.turn(3)
            for _ in range(REPEATS):
                steady.append(java.order("swap"))  # the file has not changed
                exports.append(export())
                swaps.append(java.order("swap"))
    export_seconds, peaks = zip(*exports, strict=True)
    swap_seconds, auctions, failed, slowest = zip(*swaps, strict=True)
    return [
        ("IDs, with 39 fields", f"{held:,}"),
        ("the model and its data", f"{size / 1e6:,.0f} MB"),
        ("`onnstream export`, as a process", f"{statistics.median(export_seconds):.1f} s"),
        ("its peak memory, with the snapshot's mapped pages", f"{max(peaks) / 1e6:,.0f} MB"),
        ("Java's first load, with the runtime's start and the test vectors", f"{java.load_seconds:.2f} s"),
        ("a swap, while two threads score without pause", f"{statistics.median(swap_seconds):.2f} s"),
        (f"failed auctions, around {REPEATS} swaps", f"{sum(failed):,.0f} of {sum(auctions):,.0f}"),
        ("the slowest of those auctions", f"{max(slowest) * 1e3:.0f} ms"),
        ("the slowest under the same load, with no swap", f"{max(each[3] for each in steady) * 1e3:.0f} ms"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    parser.add_argument("--ids", type=int, default=1_000_000, help="in the large table")
    arguments = parser.parse_args()
    os.environ.update(ports.NO_TELEMETRY)
    columns = [costs_of(shape, arguments.seconds) for shape in SHAPES.values()]
    rows = [[name, *(f"{np.median(costs[name]) * 1e6:,.0f}" for costs in columns)] for name in columns[0]]
    for label, other in (("`serve`", SERVER), ("the round trip", ROUND_TRIP)):
        quartiles = (np.percentile(costs[JAVA] / costs[other], [50, 25, 75]) for costs in columns)
        rows.append([f"Java over {label}", *("**{:.2f}** ({:.2f} to {:.2f})".format(*own) for own in quartiles)])
    print(hardware(), end="\n\n")
    print_table(["processor time for an auction, µs", *SHAPES], rows)
    print_table(["a large table", ""], large_table(arguments.ids))


if __name__ == "__main__":
    main()
