"""The step's rate with ten times as many IDs in the table, when each rare ID is drawn from anywhere in it."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from benchmarks.measuring import hardware, print_table, rates_of
from benchmarks.step import BATCH, FEATURES, learning
from benchmarks.streams import batch_of, is_frequent, pieces
from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings


def spread_over(log: Batch, ids: int) -> Iterator[Batch]:
    """Criteo with its rare IDs replaced by draws from a population of so many."""
    random, is_rare = np.random.default_rng(0), ~is_frequent(log.keys)
    population = random.integers(2**64, size=ids, dtype=np.uint64)
    fields = np.nonzero(is_rare)[1]
    sizes = np.maximum(1, np.bincount(fields) * ids // len(fields))  # each field keeps its share of them
    keys = log.keys.copy()
    keys[is_rare] = population[((sizes.cumsum() - sizes)[fields] + random.integers(sizes[fields])) % ids]
    return cycle(pieces(replace(log, keys=keys), BATCH))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, nargs=2, default=[25_000, 5_000_000], help="the two populations")
    log, works = batch_of("criteo"), {}
    for ids in parser.parse_args().ids:
        table = TableSettings(memory_mb=4096, admit_after=1)
        learner = ModelLearner(FEATURES, ModelSettings(), table, StepSettings(batch_size=BATCH))
        batches = spread_over(log, ids)
        for batch in islice(batches, len(log) // BATCH):
            learner.learn(batch)
        works[f"{learner.table_stats().ids:,}"] = learning(learner, batches)
    rates = rates_of(works, 2)
    first = next(iter(rates.values()))
    print(hardware(), end="\n\n")
    print_table(
        ["IDs in the table", "events a second (range)", "ratio"],
        ([ids, rate, f"{rate.median / first.median:.2f}"] for ids, rate in rates.items()),
    )


if __name__ == "__main__":
    main()
