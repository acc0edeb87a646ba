"""Progressive logloss on the last fifth of each public log: the default configuration against a tuned Vowpal Wabbit."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_table
from benchmarks.streams import batch_of
from benchmarks.vowpal import progressive_run
from tests.support.logs import LOGS
from tests.support.processes import run, write_config

# The best of eleven for each file.
VOWPAL_ARGUMENTS = {
    "criteo": "-q :: -l 0.07",
    "avazu": "--ftrl --ftrl_alpha 0.1",
    "talkingdata": "-l 1",
    "bank": "--ftrl --ftrl_alpha 0.1",
}


def last_fifth(labels: np.ndarray, ctr: np.ndarray) -> tuple[float, float]:
    """Logloss, and predicted over observed clicks."""
    start = len(labels) * 4 // 5
    labels, ctr = labels[start:], ctr[start:].clip(1e-7, 1 - 1e-7)
    return float(-np.log(np.where(labels == 1, ctr, 1 - ctr)).mean()), float(ctr.sum() / labels.sum())


def train(name: str, preset: str, seed: int) -> tuple[float, float]:
    log = LOGS[name]
    with tempfile.TemporaryDirectory() as folder:
        features = log.features.model_dump(exclude_defaults=True)
        files = {"columns": log.columns} if log.columns else {}
        write_config(folder, features=features, files=files, model={"preset": preset, "seed": seed})
        run(folder, "train", log.path, "--predictions", "scores.csv")
        return last_fifth(*np.loadtxt(Path(folder, "scores.csv"), delimiter=",", skiprows=1).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--preset", default="online")
    options = parser.parse_args()
    rows = []
    for name, arguments in VOWPAL_ARGUMENTS.items():
        losses, calibrations = np.array([train(name, options.preset, seed) for seed in range(options.seeds)]).T
        batch = batch_of(name)
        theirs, _ = last_fifth(batch.labels, progressive_run(batch, arguments)[0])
        ours = f"{losses.mean():.5f} ({losses.min():.5f} to {losses.max():.5f})"
        rows.append([name, ours, f"{calibrations.mean():.2f}", f"{theirs:.5f}", f"`{arguments}`"])
    print_table(["log", f"`{options.preset}` (range)", "predicted / observed", "Vowpal Wabbit", "its arguments"], rows)


if __name__ == "__main__":
    main()
