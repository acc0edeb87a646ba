"""Vowpal Wabbit on the same features and buckets as ours.

All fields share one namespace. `-q ::` then forms the same pairs as with one for each, in a third of the time.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from onnstream.model.batch import Batch


def progressive_run(
    batch: Batch, arguments: str, clock: Callable[[], float] = time.perf_counter, block: int = 1
) -> tuple[np.ndarray, float]:
    """Each event's score from before it was learned, and the seconds that its native driver took over the file."""
    from vowpalwabbit import Workspace

    keys = batch.keys
    if batch.history_keys is not None:
        keys = np.hstack([keys, batch.history_keys.reshape(len(batch), -1)])
    with tempfile.TemporaryDirectory() as folder:
        data, scores = Path(folder, "events.vw"), Path(folder, "scores")
        with data.open("w") as file:
            for start in range(0, len(batch), block):
                rows = (keys[start : start + block] >> np.uint64(24)).tolist()
                lines = ["| " + " ".join(f"x{key:x}" for key in row if key) for row in rows]
                file.writelines(f"{line}\n" for line in lines * (block > 1))  # with no label, a line is only scored
                labels = batch.labels[start : start + block]
                file.writelines(f"{1 if label else -1} {line}\n" for label, line in zip(labels, lines, strict=True))
        fixed = ["--quiet", "-b", "24", "--loss_function", "logistic", "--link", "logistic"]
        started = clock()
        Workspace(arg_list=[*fixed, *arguments.split(), "-d", str(data), "-p", str(scores)]).finish()
        seconds = clock() - started
        blocks = [np.arange(2 * start, start + min(start + block, len(batch))) for start in range(0, len(batch), block)]
        return np.loadtxt(scores)[np.concatenate(blocks) if block > 1 else ...], seconds
