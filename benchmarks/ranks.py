"""Several ranks: two of one thread against one, on Criteo's IDs in batches of 2,500; the bytes that cross; memory."""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import serving_rig as rig
from benchmarks.measuring import hardware, print_table, rates_of
from benchmarks.step import BATCH, FEATURES, learning
from benchmarks.streams import batch_of, endless
from onnstream.model.learner import ModelLearner
from onnstream.model.network.layout import Layout
from onnstream.model.network.network import Network
from onnstream.model.ranks.engine import start_ranks
from onnstream.model.settings import ModelSettings, TableSettings
from onnstream.service.config import LearnSettings
from onnstream.service.training.launching import ranks_for
from onnstream.stream.store.store import Store
from tests.support.processes import ONNSTREAM, write_config


def speed() -> None:
    log, rows, step = batch_of("criteo"), [], LearnSettings(device="cpu", threads=1, batch_size=BATCH, devices=2)
    with ranks_for(step) as team:
        for preset in ("stream", "online"):
            settings = FEATURES, ModelSettings(preset=preset), TableSettings(), step
            learners = {
                "one": ModelLearner(*settings),
                "two": ModelLearner(*settings, None, partial(start_ranks, team)),
            }
            one, two = rates_of(
                {name: learning(each, endless(log, BATCH)) for name, each in learners.items()}, 1.5
            ).values()
            rows.append([f"`{preset}`", one, two, f"{two.median / one.median:.2f}"])
    print(hardware(), end="\n\n")
    print_table(["preset", "one rank, events a second", "two ranks", "ratio"], rows)


def traffic() -> None:
    log = batch_of("criteo")
    layout, rows = Layout(FEATURES.fields, ModelSettings()), []
    replicated = 4 * (sum(each.numel() for each in Network(layout).parameters()) + len(layout.fields) * layout.width)
    for events in (128, 1024, 8192):
        distinct = np.mean([len(np.unique(log.keys[start : start + events])) for start in range(0, 16 * 8192, 8192)])
        sent = distinct * (2 * 4 * layout.width + 32)  # a row and its gradient; a key, its field and two counts
        rows.append([f"{events:,}", f"{distinct / events:.1f}", f"{sent / events:,.0f}", f"{replicated:,}"])
    print_table(
        [
            "events in a rank's slice",
            "distinct keys an event",
            "bytes an event by all-to-all",
            "bytes a step by all-reduce",
        ],
        rows,
    )


def memory() -> None:
    """`train` fills every table with new IDs and saves. A second run resumes, and saves again."""
    rows, fields = [], rig.FEATURES.fields
    for ranks in (1, 2, 3):
        with tempfile.TemporaryDirectory() as name:
            folder, events = (
                Path(name),
                rig.labelled(rig.rows_of(fields, np.arange(9000 * ranks)[:, None].repeat(len(fields), 1))),
            )
            (folder / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
            (folder / "more.jsonl").write_text("\n".join(map(json.dumps, events[:500])))
            table, learn = {"memory_mb": 256, "admit_after": 1}, {"device": "cpu", "devices": ranks, "batch_size": 500}
            write_config(folder, features=rig.FEATURES.model_dump(exclude_defaults=True), table=table, learn=learn)
            peaks = [_peak_megabytes(folder, file) for file in ("log.jsonl", "more.jsonl")]
            rows.append([ranks, f"{Store(str(folder / 'snapshots')).read_status().table.ids:,}", *peaks])
    print_table(["ranks, at `memory_mb = 256`", "IDs held", "the largest rank's peak MB, saving", "and resuming"], rows)


def _peak_megabytes(folder: Path, file: str) -> str:
    with subprocess.Popen(
        [ONNSTREAM, "train", file, "--save", "--resume"], cwd=folder, stdout=subprocess.DEVNULL
    ) as leader:
        peak = 0
        while leader.poll() is None:
            with suppress(psutil.Error):
                whole = psutil.Process(leader.pid)
                peak = max(peak, *(each.memory_info().rss for each in (whole, *whole.children())))
            time.sleep(0.01)
    assert leader.returncode == 0
    return f"{peak / 1e6:,.0f}"


def main() -> None:
    parts = {part.__name__: part for part in (speed, traffic, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
