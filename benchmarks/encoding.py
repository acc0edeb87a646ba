"""From raw Criteo messages to IDs: on one core against json.loads, and in worker processes that feed a learner."""

import argparse
import json
import multiprocessing
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import count, cycle, repeat

from benchmarks.measuring import Work, hardware, print_table, rate_of, rates_of
from benchmarks.streams import as_event, records_of
from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from tests.model.events import encode_json
from tests.support import bids
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
PARSING = "`json.loads` alone"
BATCH = 2500


@cache
def message_batches() -> list[list[bytes]]:
    messages = [json.dumps(as_event(record)).encode() for record in records_of("criteo")]
    return [messages[start : start + BATCH] for start in range(0, len(messages) - BATCH, BATCH)]


def encode(turn: int) -> Batch:
    return encode_json(Encoder(FEATURES), message_batches()[turn % len(message_batches())]).batch


def from_workers(pool: ProcessPoolExecutor, workers: int) -> Iterator[Batch]:
    """In order, with a bounded number waiting. Each worker has the messages already, as if it had fetched them."""
    waiting = deque()
    for turn in count():
        waiting.append(pool.submit(encode, turn))
        if len(waiting) > 2 * workers:
            yield waiting.popleft().result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[], help="counts of worker processes to try")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each of five repeats")
    options = parser.parse_args()

    def parse(messages: list[bytes]) -> None:
        for message in messages:
            json.loads(message)

    works = {
        PARSING: Work(parse, cycle(message_batches()), BATCH),
        "bytes to IDs, one core": Work(partial(encode_json, Encoder(FEATURES)), cycle(message_batches()), BATCH),
    }
    rates = rates_of(works, options.seconds)
    bid_messages = [
        json.dumps(bid, separators=(",", ":")).encode() for bid in bids.draw_bids(BATCH, seconds_apart=0.001)
    ]
    bid_works = (
        Work(parse, repeat(bid_messages), BATCH),
        Work(partial(encode_json, Encoder(bids.FEATURES)), repeat(bid_messages), BATCH),
    )
    parsing, reading = rates_of(dict(zip("ab", bid_works, strict=True)), options.seconds).values()
    size = sum(map(len, bid_messages)) / BATCH / 1000
    pools = {workers: ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) for workers in options.workers}
    for pool in pools.values():
        pool.submit(int).result()  # forks them now, before there are threads or a CUDA context
    for workers, pool in pools.items():
        from benchmarks.step import learning, new_learner

        with pool:
            rate = rate_of(learning(new_learner("stream", BATCH), from_workers(pool, workers)), options.seconds)
        rates[f"bytes to learned, {workers} workers"] = rate
    print(hardware(), end="\n\n")
    print_table(
        ["", "events a second (range)", "over `json.loads`"],
        [
            *([name, rate, f"{rate.median / rates[PARSING].median:.2f}"] for name, rate in rates.items()),
            [f"bid requests of {size:.1f} kB: {PARSING}", parsing, "1.00"],
            ["the same from bytes to IDs, one core", reading, f"{reading.median / parsing.median:.2f}"],
        ],
    )


if __name__ == "__main__":
    main()
