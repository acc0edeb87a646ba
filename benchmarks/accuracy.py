"""Progressive logloss on the last fifth of each public log: the default configuration against a tuned Vowpal Wabbit."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_table
from benchmarks.vowpal import progressive_run
from tests.support.commands import call
from tests.support.logs import LOGS
from tests.support.processes import write_config
from tests.support.streams import real

# The best of 8 to 14 for each file.
VOWPAL_ARGUMENTS = {
    "criteo": "-q :: -l 0.07",
    "avazu": "--ftrl --ftrl_alpha 0.1",
    "talkingdata": "-l 1",
    "bank": "--ftrl --ftrl_alpha 0.1",
    "ebnerd": "--ftrl --ftrl_alpha 0.3",
    "airbnb": "-q :: -l 0.07",
    "flights": "-l 3",
}
VOWPAL_BLOCKS = {"ebnerd": 256, "flights": 256}  # there it does better when it sees labels this late
# Fwumious Wabbit has no package. These were measured elsewhere by the same method, as the best of 7 to 10 settings.
FWUMIOUS = {"criteo": 0.4813, "bank": 0.5045, "ebnerd": 0.2480, "airbnb": 0.6430, "flights": 0.5080}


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
        call(folder, "train", log.path, "--predictions", "scores.csv")
        return last_fifth(*np.loadtxt(Path(folder, "scores.csv"), delimiter=",", skiprows=1).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--preset", default="stream")
    options = parser.parse_args()
    rows = []
    for name, arguments in VOWPAL_ARGUMENTS.items():
        losses, calibrations = np.array([train(name, options.preset, seed) for seed in range(options.seeds)]).T
        batch, block = real(name), VOWPAL_BLOCKS.get(name, 1)
        theirs, _ = last_fifth(batch.labels, progressive_run(batch, arguments, block=block)[0])
        how = f"`{arguments}`" + f", in blocks of {block}" * (block > 1)
        ours = f"{losses.mean():.5f} ({losses.min():.5f} to {losses.max():.5f})"
        rows.append(
            [
                name,
                ours,
                f"{calibrations.mean():.2f}",
                f"{theirs:.5f}",
                how,
                f"{FWUMIOUS[name]:.4f}" if name in FWUMIOUS else "",
            ]
        )
    print_table(
        [
            "log",
            f"`{options.preset}` (range)",
            "predicted / observed",
            "Vowpal Wabbit",
            "its arguments",
            "Fwumious Wabbit",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
