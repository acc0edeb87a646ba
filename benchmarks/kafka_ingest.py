"""`learn` from Apache Kafka with default settings, on Criteo's rows at one event a message."""

import argparse
import tempfile
import time
from contextlib import closing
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
STEP, VOWPAL = "the bare step, on the same batches", "Vowpal Wabbit `-q ::`, from its own file"
_VOWPAL_EVENTS = 40_000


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

        def configured(threads: int | None = None) -> Config:
            kafka = {"bootstrap_servers": broker.address, "topic": topic, "workers": arguments.workers}
            sections = {"features": FEATURES, "learn": {"threads": threads}, "kafka": kafka}
            return build_config(sections, Path(tempfile.mkdtemp(dir=folder), "onnstream.toml"))

        def one_turn() -> dict[str, float]:
            events, reading = read_all(configured())
            step, learned, on_one = (
                bare_rate(configured(), events),
                learn_topic(configured()),
                learn_topic(configured(1)),
            )
            return {
                STEP: step,
                "`learn`": learned.rate,
                "reading and encoding alone": reading,
                "`learn`, for each second of processor time": learned.rate_by_processor,
                "the same with `threads = 1`": on_one.rate_by_processor,
                VOWPAL: _VOWPAL_EVENTS / progressive_run(events[:_VOWPAL_EVENTS], "-q ::", time.process_time)[1],
            }

        turns = [one_turn() for _ in range(arguments.turns)]
    rates = {name: Rate([turn[name] for turn in turns]) for name in turns[0]}
    print(f"{arguments.events:,} events on {arguments.partitions} partitions; {hardware()}\n")
    rows = [
        (name, rate, f"{rate.median / rates[STEP if number < 3 else VOWPAL].median:.2f}")
        for number, (name, rate) in enumerate(rates.items())
    ]
    print_table(("", "events a second (range)", "over the bare step; for the last three, over Vowpal Wabbit"), rows)


if __name__ == "__main__":
    main()
