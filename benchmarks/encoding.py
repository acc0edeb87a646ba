"""From raw Criteo messages to IDs: on one core against json.loads."""

import argparse
import json
from functools import cache, partial
from itertools import cycle, repeat

from benchmarks.measuring import Work, hardware, print_table, rates_of
from benchmarks.streams import as_event, records_of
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
