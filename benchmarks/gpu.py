"""The default preset on a GPU, in the batches of a grown model: the step alone, and then `learn` and `train`."""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.files import train_rate
from benchmarks.kafka_rig import learn_topic, open_topic
from benchmarks.measuring import Rate, hardware, rate_of
from benchmarks.step import FEATURES, LIMIT, dense_limit, learning, peer_rates, print_against_peers
from benchmarks.streams import as_event, batch_of, endless, in_lap, renamed_rows
from benchmarks.vowpal import progressive_run
from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.step.schedule import GROWN_WIDE_BATCH
from onnstream.service.config import Config, build_config
from onnstream.service.training.plan import RunPlan
from tests.support.brokers import Broker, apache_kafka

PARTITIONS = 8
_EVENTS_A_MILLISECOND = 500


def send(address: str, topic: str, laps: int, start: int, partition: int, messages: list[bytes]) -> None:
    with Broker(address).producer() as producer:
        for lap in range(laps):
            for number, message in enumerate(messages, lap * len(messages)):
                time_ms = start + number * PARTITIONS // _EVENTS_A_MILLISECOND
                producer.send(topic, in_lap(message, lap), partition=partition, timestamp_ms=time_ms)
        producer.flush()


def filled_topic(broker: Broker, rows: list[dict[str, str]], laps: int) -> str:
    topic, start = broker.new_topic(PARTITIONS), round(1000 * time.time()) - 600_000
    messages = [json.dumps(as_event(row), separators=(",", ":")).encode() for row in rows]
    with ProcessPoolExecutor(PARTITIONS, multiprocessing.get_context("fork")) as pool:
        shares = (messages[partition::PARTITIONS] for partition in range(PARTITIONS))
        list(pool.map(partial(send, broker.address, topic, laps, start), range(PARTITIONS), shares))
    return topic


def write_csv(path: Path, rows: list[dict[str, str]], laps: int) -> None:
    text = "".join(",".join(row.values()) + "\n" for row in rows).encode()
    with path.open("wb") as file:
        file.write(",".join(rows[0]).encode() + b"\n")
        file.writelines(in_lap(text, lap) for lap in range(laps))


def step_rate(config: Config, batches: list[Batch]) -> float:
    """The first steps compile the kernels and capture the graphs."""
    work = learning(ModelLearner(config.features, config.model, config.table, config.learn), iter(batches))
    for batch in islice(work.pieces, 4):
        work.run(batch)
    started = time.perf_counter()
    for batch in work.pieces:
        work.run(batch)
    torch.cuda.synchronize()
    return (len(batches) - 4) * GROWN_WIDE_BATCH / (time.perf_counter() - started)


def reading_rate(config: Config) -> float:
    with closing(open_topic(config)) as source:
        batches = filter(len, iter(lambda: source.read(GROWN_WIDE_BATCH), None))
        _, started = next(batches), time.perf_counter()
        return sum(map(len, batches)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python of the peers' environment")
    parser.add_argument("--laps", type=int, default=40, help="of the log, with new rare IDs in each")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    log, rows = batch_of("criteo"), renamed_rows()

    with apache_kafka() as broker, tempfile.TemporaryDirectory() as folder:
        kafka = {"bootstrap_servers": broker.address, "topic": filled_topic(broker, rows, options.laps)}
        write_csv(file := Path(folder, "criteo.csv"), rows, options.laps)
        batches = list(islice(endless(log, GROWN_WIDE_BATCH), options.laps * len(log) // GROWN_WIDE_BATCH))
        del rows

        def configured() -> Config:
            sections = {
                "features": FEATURES,
                "learn": {"device": "cuda", "batch_size": GROWN_WIDE_BATCH},
                "kafka": kafka,
            }
            return build_config(sections, Path(tempfile.mkdtemp(dir=folder), "onnstream.toml"))

        measures = {
            "the step": lambda: step_rate(configured(), batches),
            "`learn` from Kafka": lambda: learn_topic(configured()).rate,
            "reading that topic alone": lambda: reading_rate(configured()),
            "`train` from a CSV file": lambda: train_rate(RunPlan(configured(), [file])),
            "Vowpal Wabbit `-q ::`, on one core": lambda: 40_000 / progressive_run(log[:40_000], "-q ::")[1],
        }
        turns = [{name: measure() for name, measure in measures.items()} for _ in range(options.turns)]
    rates = {name: Rate([turn[name] for turn in turns]) for name in measures}
    rates[LIMIT] = rate_of(dense_limit("stream", GROWN_WIDE_BATCH, torch.device("cuda"), bfloat16=True), 0.2)
    rates |= peer_rates(log, "stream", GROWN_WIDE_BATCH, options.peer_python, 0.5)
    print(f"{options.laps * len(log):,} events; {hardware()}\n")
    print_against_peers("", rates)


if __name__ == "__main__":
    main()
