"""`learn` from Apache Kafka against the bare learning step, on Criteo's rows at one event a message."""

import argparse
import tempfile
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from benchmarks.kafka_rig import learn_topic, open_topic
from benchmarks.measuring import Rate, hardware, print_table
from benchmarks.step import step_rate
from benchmarks.streams import as_event, records_of
from model.batch import Batch
from service.config import Config, build_config
from tests.support.brokers import apache_kafka
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
BATCH_SIZE = 2500
STEP = f"bare step, batches of {BATCH_SIZE:,}"


def read_all(config: Config) -> tuple[Batch, float]:
    """The encoded events, and how many a second were read."""
    with closing(open_topic(config)) as source:
        batches = filter(len, iter(lambda: source.read(BATCH_SIZE), None))
        first, started = next(batches), time.perf_counter()
        rest = list(batches)
        seconds = time.perf_counter() - started
    return Batch.concat([first, *rest]), sum(map(len, rest)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=160_000)
    parser.add_argument("--partitions", type=int, default=3)
    parser.add_argument("--workers", type=int, help="[kafka] workers")
    arguments = parser.parse_args()

    with apache_kafka() as broker, tempfile.TemporaryDirectory() as folder:
        topic = broker.new_topic(arguments.partitions)
        broker.send(topic, map(as_event, islice(cycle(records_of("criteo")), arguments.events)))

        def configured(batch_size: int | None) -> Config:
            kafka = {"bootstrap_servers": broker.address, "topic": topic, "workers": arguments.workers}
            sections = {"features": FEATURES, "learn": {"batch_size": batch_size}, "kafka": kafka}
            return build_config(sections, Path(tempfile.mkdtemp(dir=folder), "onnstream.toml"))

        def one_turn() -> dict[str, float]:
            events, reading = read_all(config := configured(BATCH_SIZE))
            return {
                STEP: step_rate(config, events, seconds=1),
                f"`learn`, batches of {BATCH_SIZE:,}": learn_topic(config).rate,
                "reading and encoding alone": reading,
                "Kafka to snapshot, default settings": learn_topic(configured(None)).rate_to_snapshot,
            }

        turns = [one_turn() for _ in range(3)]
    rates = {name: Rate([turn[name] for turn in turns]) for name in turns[0]}
    print(f"{arguments.events:,} events on {arguments.partitions} partitions; {hardware()}\n")
    rows = [(name, rate, f"{rate.median / rates[STEP].median:.2f}") for name, rate in rates.items()]
    print_table(("", "events a second (range)", "of the bare step"), rows)


if __name__ == "__main__":
    main()
