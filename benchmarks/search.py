"""Searches for a preset's rates over all the logs at once, and leaves each log out in turn to see what carries over.

The first trial is the default, and each other moves some of its keys at random. A trial's cost is its mean logloss over
the best trial's, log by log, so that no log counts for more because its logloss is large.
"""

import argparse
import math
import random
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from benchmarks.accuracy import last_fifth
from benchmarks.measuring import print_table
from benchmarks.simulated import learn
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from tests.support.logs import LOGS
from tests.support.streams import real

RATES = (
    "learning_rate",
    "embedding_rate",
    "linear_rate",
    "embedding_damping",
    "linear_damping",
    "adaptation",
    "bias_drift",
)
CHOICES = {
    "fields_power": (0.5, 1.4),
    "hidden": ((32, 16), (128, 64)),
    "inherit_embeddings": (True,),
    "admit_after": (1,),
}


def draw(number: int) -> dict[str, Any]:
    chance, default = random.Random(number), ModelSettings()
    keys = {key: float(f"{getattr(default, key) * math.exp(chance.gauss(0, 0.6)):.2g}") for key in RATES}
    keys |= {key: chance.choice(choices) for key, choices in CHOICES.items()}
    return {key: value for key, value in keys.items() if number and chance.random() < 0.3}


def losses_of(keys: dict[str, Any]) -> list[float]:
    table = TableSettings(admit_after=keys.get("admit_after", TableSettings().admit_after))
    model = ModelSettings(**{key: value for key, value in keys.items() if key != "admit_after"})
    learners = {name: ModelLearner(log.features, model, table, StepSettings(threads=1)) for name, log in LOGS.items()}
    return [last_fifth(real(name).labels, learn(learners.pop(name), real(name)))[0] for name in LOGS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    trials = [draw(number) for number in range(options.trials)]
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        losses = np.array(list(pool.map(losses_of, trials)))
    costs = losses / losses.min(axis=0)
    rows = []
    for at, name in enumerate(LOGS):
        chosen = int(np.delete(costs, at, axis=1).mean(axis=1).argmin())
        keys = ", ".join(f"`{key} = {value}`" for key, value in trials[chosen].items()) or "the default"
        rows.append([name, *(f"{loss:.5f}" for loss in (losses[0, at], losses[chosen, at], losses[:, at].min())), keys])
    print_table(
        ["log", "the default", "chosen on the other six", "the best trial on this log", "what the six chose"], rows
    )


if __name__ == "__main__":
    main()
