"""Vowpal Wabbit on the same features and buckets as ours."""

import tempfile
import time
from pathlib import Path

import numpy as np

from model.batch import Batch

NAMESPACES = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"  # -q pairs them by first letter


def progressive_run(batch: Batch, arguments: str) -> tuple[np.ndarray, float]:
    """Each event's score from before it was learned, and the seconds that its native driver took over the file."""
    from vowpalwabbit import Workspace

    with tempfile.TemporaryDirectory() as folder:
        data, scores = Path(folder, "events.vw"), Path(folder, "scores")
        with data.open("w") as file:
            for label, keys in zip(batch.labels, (batch.keys >> np.uint64(24)).tolist(), strict=True):
                print(
                    1 if label else -1,
                    *(f"|{space} x{key:x}" for space, key in zip(NAMESPACES, keys, strict=False)),
                    file=file,
                )
        fixed = ["--quiet", "-b", "24", "--loss_function", "logistic", "--link", "logistic"]
        started = time.perf_counter()
        Workspace(arg_list=[*fixed, *arguments.split(), "-d", str(data), "-p", str(scores)]).finish()
        seconds = time.perf_counter() - started
        return np.loadtxt(scores), seconds
