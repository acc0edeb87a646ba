"""`learn` from Apache Kafka against the bare learning step, on Criteo's rows at one event a message."""

import argparse
import tempfile
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from benchmarks.kafka_rig import learn_topic, open_topic
from benchmarks.measuring import hardware, print_table, rate_of
from benchmarks.step import learning
from benchmarks.streams import as_event, endless, records_of
from model.batch import Batch
from model.learner import Learner
from service.config import Config, build_config
from tests.support.brokers import apache_kafka
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
BATCH_SIZE = 2500


def read_all(config: Config) -> tuple[Batch, float]:
    """The encoded events, and how many a second were read."""
    with closing(open_topic(config)) as source:
        batches = filter(len, iter(lambda: source.read(BATCH_SIZE), None))
        first, started = next(batches), time.perf_counter()
        rest = list(batches)
        seconds = time.perf_counter() - started
    return Batch.concat([first, *rest]), sum(map(len, rest)) / seconds


def step_rate(config: Config, events: Batch) -> float:
    learner = Learner(config.features, config.model, config.table, config.learn)
    return rate_of(learning(learner, endless(events, BATCH_SIZE)), seconds=1.5).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=160_000)
    parser.add_argument("--partitions", type=int, default=3)
    parser.add_argument("--workers", type=int, help="[kafka] workers")
    arguments = parser.parse_args()

    with apache_kafka() as broker, tempfile.TemporaryDirectory() as folder:
        topic = broker.new_topic(arguments.partitions)
        broker.send(topic, map(as_event, islice(cycle(records_of("criteo")), arguments.events)))

        def configured(store: str, batch_size: int | None) -> Config:
            kafka = {"bootstrap_servers": broker.address, "topic": topic, "workers": arguments.workers}
            sections = {"features": FEATURES, "learn": {"batch_size": batch_size}, "store": {"url": store}}
            return build_config(sections | {"kafka": kafka}, Path(folder, "onnstream.toml"))

        config = configured("large-batches", BATCH_SIZE)
        events, reading = read_all(config)
        step = step_rate(config, events)
        rates = {
            f"bare step, batches of {BATCH_SIZE:,}": step,
            "reading and encoding alone": reading,
            f"`learn`, batches of {BATCH_SIZE:,}": learn_topic(config).rate,
            "Kafka to snapshot, default settings": learn_topic(configured("defaults", None)).rate_to_snapshot,
        }
    print(f"{len(events):,} events on {arguments.partitions} partitions; {hardware()}\n")
    rows = [(name, f"{rate:,.0f}", f"{rate / step:.2f}") for name, rate in rates.items()]
    print_table(("", "events a second", "of the bare step"), rows)


if __name__ == "__main__":
    main()
