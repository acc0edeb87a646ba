"""What the join costs in memory and speed, against the same events with their labels on them. 3 % are clicked."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.kafka_rig import Learned, learn_topic
from benchmarks.measuring import hardware, print_table
from onnstream.service.config import build_config
from onnstream.stream.simulator import Simulator
from tests.support.brokers import Broker, apache_kafka

WINDOW_SECONDS = 600
WINDOWS = 2
CLICKED = 0.03
EVENTS_A_MESSAGE = 100  # makes reading cheap, so that the join's share shows
START = 1_700_000_000


def fill(broker: Broker, per_window: int) -> None:
    random, simulator, count = np.random.default_rng(0), Simulator(), WINDOWS * per_window
    shown = START + np.arange(count) * WINDOW_SECONDS / per_window
    clicked = random.random(count) < CLICKED

    def impressions() -> Iterator[bytes]:
        for first in range(0, count, 10_000):
            events = simulator.draw(min(10_000, count - first))[0]
            for n, event in enumerate(events, first):
                event |= {"click": int(clicked[n]), "impression_id": f"{n:032x}", "ts": float(shown[n])}
            for start in range(0, len(events), EVENTS_A_MESSAGE):
                yield msgspec.json.encode(events[start : start + EVENTS_A_MESSAGE])

    numbers = np.flatnonzero(clicked)
    times = shown[numbers] + random.uniform(0, WINDOW_SECONDS, len(numbers))
    clicks = [{"impression_id": f"{numbers[i]:032x}", "ts": float(times[i])} for i in np.argsort(times)]
    closing_all = {"impression_id": "none", "ts": START + (WINDOWS + 2) * WINDOW_SECONDS}
    broker.send(broker.new_topic(3, "events"), impressions())
    broker.send(broker.new_topic(3, "clicks"), [*clicks, closing_all])


def learn(address: str, preset: str, joined: bool) -> Learned:
    sections = {
        "features": Simulator.features.model_dump() | {"time": "ts"},
        "model": {"preset": preset},
        "table": {"memory_mb": 64},
        "kafka": {"bootstrap_servers": address, "workers": 0},
        "join": {"window_seconds": WINDOW_SECONDS} if joined else None,
    }
    with tempfile.TemporaryDirectory() as folder:
        return learn_topic(build_config(sections, Path(folder, "onnstream.toml")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=1_000_000, help="in one window")
    parser.add_argument("--preset", default="small")
    arguments = parser.parse_args()

    # A process for each run, so that each has its own peak of memory.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with apache_kafka() as broker, fresh:
        fill(broker, arguments.impressions)
        plain, joined = (fresh.submit(learn, broker.address, arguments.preset, on).result() for on in (False, True))
    assert plain.events == joined.events == WINDOWS * arguments.impressions

    print(f"{arguments.impressions:,} impressions in a window, preset {arguments.preset}; {hardware()}\n")
    print_table(
        ("", "events a second", "of plain", "peak MB", "added MB", "MB added to a checkpoint"),
        [
            (
                name,
                f"{run.rate:,.0f}",
                f"{run.rate / plain.rate:.2f}",
                f"{run.peak_bytes / 1e6:,.0f}",
                f"{(run.peak_bytes - plain.peak_bytes) / 1e6:,.0f}",
                f"{run.join_bytes / 1e6:.1f}",
            )
            for name, run in (("labelled topic", plain), ("join", joined))
        ],
    )


if __name__ == "__main__":
    main()
