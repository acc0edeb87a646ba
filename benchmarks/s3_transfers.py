"""A large file's way to S3 and back, over many connections and over one, where each connection's rate is capped."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from benchmarks.measuring import hardware, print_table
from onnstream.stream.store.storage import open_storage, transfers
from onnstream.stream.store.tensors import encode_arrays
from tests.support.s3 import new_store, seaweed
from tests.support.s3_meter import metered

Costs = dict[str, tuple[float, float]]  # by direction: seconds on the clock, and of this process's CPU


def timed(work: Callable[[], object]) -> tuple[float, float]:
    started, used = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - started, time.process_time() - used


def there_and_back(endpoint: str, connections: int, pieces: list[bytes | memoryview]) -> Costs:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "CONNECTIONS", connections)
        bucket, sizes = open_storage(new_store(endpoint, patch)), list[int]()
        bucket.write("first", [bytes(1 << 20)])  # makes the client, and has a new server make its volumes
        costs = {
            "up": timed(lambda: bucket.write("large", pieces)),
            "down": timed(lambda: sizes.extend(map(len, bucket.stream("large")))),
        }
        assert sum(sizes) == sum(map(len, pieces))
        bucket.remove("large")
        return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the file's size")
    parser.add_argument("--cap", type=float, default=9, help="MB/s for each connection; S3's is about 90")
    options = parser.parse_args()
    data = np.random.default_rng(0).integers(0, 256, (options.mib << 20) - 128, np.uint8)  # the rest is its header
    pieces, megabytes, many = list(encode_arrays({"rows": data})), data.nbytes / 1e6, transfers.CONNECTIONS

    runs: dict[int, list[Costs]] = {1: [], many: []}
    with tempfile.TemporaryDirectory() as folder, seaweed(Path(folder)) as endpoint:
        with metered(endpoint, options.cap * 1e6) as meter:
            for connections in (1, many, many, 1):  # in this order a steady drift of the machine's speed cancels out
                runs[connections].append(there_and_back(meter.endpoint, connections, pieces))
        direct = there_and_back(endpoint, many, pieces)

    def row(way: str) -> list[str]:
        one, all_at_once = (megabytes / statistics.mean(run[way][0] for run in runs[count]) for count in (1, many))
        seconds, cpu_seconds = direct[way]
        rates = [f"{one:,.1f}", f"{all_at_once:,.1f}", f"{all_at_once / one:.1f}", f"{megabytes / seconds:,.0f}"]
        return [way, *rates, f"{megabytes / cpu_seconds:,.0f}"]

    print(f"{options.mib:,} MiB, at most {options.cap:g} MB/s on each connection, on {hardware()}\n")
    header = ["way", "MB/s on one connection", f"on {many}", "ratio", "with no cap", "MB a second of the client's CPU"]
    print_table(header, map(row, ("up", "down")))


if __name__ == "__main__":
    main()
