"""`learn` from Apache Kafka with default settings, on Criteo's rows at one event a message."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from pathlib import Path

from benchmarks.kafka_rig import learn_topic, open_topic
from benchmarks.measuring import Rate, hardware, print_table
from benchmarks.simulated import learn
from benchmarks.streams import as_event, records_of
from benchmarks.vowpal import progressive_run
from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.service.config import Config, build_config
from tests.support.brokers import apache_kafka
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
VOWPAL = "Vowpal Wabbit `-q ::` from its own file, for each processor second"
ONE_CORE, TWO_CORES = "`learn` on one core", "`learn` on two cores"
_CALLED = {VOWPAL: "Vowpal Wabbit", ONE_CORE: "one core", TWO_CORES: "two quiet cores"}
AGAINST = {
    VOWPAL: None,
    "`learn` on two cores, for each processor second": VOWPAL,
    ONE_CORE: None,
    TWO_CORES: ONE_CORE,
    "the same beside two busy processes": TWO_CORES,
    "the step alone, with its planning, on one core": None,
    "reading and encoding alone, on one core": None,
}


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """This thread, and the threads and processes that it starts. The broker may use any."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def read_all(config: Config) -> tuple[Batch, float]:
    """The encoded events, and how many a second were read."""
    with closing(open_topic(config)) as source:
        batches = filter(len, iter(lambda: source.read(256), None))
        first, started = next(batches), time.perf_counter()
        rest = list(batches)
        seconds = time.perf_counter() - started
    return Batch.concat([first, *rest]), sum(map(len, rest)) / seconds


def bare_rate(config: Config, events: Batch) -> float:
    learner = ModelLearner(config.features, config.model, config.table, config.learn)
    learn(learner, events[:4992])
    started = time.perf_counter()
    learn(learner, events[4992:])
    return (len(events) - 4992) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=500_000, help="the log is sent over and over")
    parser.add_argument("--partitions", type=int, default=3)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--workers", type=int, help="[kafka] workers")
    arguments = parser.parse_args()

    with apache_kafka() as broker, tempfile.TemporaryDirectory() as folder:
        topic = broker.new_topic(arguments.partitions)
        broker.send(topic, map(as_event, islice(cycle(records_of("criteo")), arguments.events)))

        def configured() -> Config:
            kafka = {"bootstrap_servers": broker.address, "topic": topic, "workers": arguments.workers}
            sections = {"features": FEATURES, "kafka": kafka}
            return build_config(sections, Path(tempfile.mkdtemp(dir=folder), "onnstream.toml"))

        def one_turn() -> dict[str, float]:
            with on_cores(1):
                events, reading = read_all(configured())
                step, on_one = bare_rate(configured(), events), learn_topic(configured())
            with on_cores(2):
                on_two = learn_topic(configured())
                vowpal = len(events) / progressive_run(events, "-q ::", time.process_time)[1]
                with busy_processes(2):
                    crowded = learn_topic(configured())
            rates = vowpal, on_two.rate_by_processor, on_one.rate, on_two.rate, crowded.rate, step, reading
            return dict(zip(AGAINST, rates, strict=True))

        turns = [one_turn() for _ in range(arguments.turns)]
    rates = {name: Rate([turn[name] for turn in turns]) for name in AGAINST}
    print(f"{arguments.events:,} events on {arguments.partitions} partitions; {hardware()}\n")
    print_table(
        ("", "events a second (range)", "ratio"),
        (
            (name, rates[name], f"{rates[name].median / rates[other].median:.2f} of {_CALLED[other]}" if other else "")
            for name, other in AGAINST.items()
        ),
    )


if __name__ == "__main__":
    main()
