"""Two ranks of one thread against one, on Criteo's IDs in batches of 2,500, and the bytes that cross."""

import numpy as np

from benchmarks.measuring import hardware, print_table, rates_of
from benchmarks.step import BATCH, FEATURES, learning
from benchmarks.streams import batch_of, endless
from model.learner import Learner
from model.network.layout import Layout
from model.network.network import Network
from model.ranks.learner import start_learner
from model.settings import ModelSettings, TableSettings
from service.config import LearnSettings
from service.training.launching import ranks_for


def main() -> None:
    log, rows, step = batch_of("criteo"), [], LearnSettings(device="cpu", threads=1, batch_size=BATCH, devices=2)
    with ranks_for(step) as team:
        for preset in ("stream", "online"):
            settings = FEATURES, ModelSettings(preset=preset), TableSettings(), step
            learners = {"one": Learner(*settings), "two": start_learner(team, *settings)}
            one, two = rates_of(
                {name: learning(each, endless(log, BATCH)) for name, each in learners.items()}, 1.5
            ).values()
            rows.append([f"`{preset}`", one, two, f"{two.median / one.median:.2f}"])
    print(hardware(), end="\n\n")
    print_table(["preset", "one rank, events a second", "two ranks", "ratio"], rows)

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


if __name__ == "__main__":
    main()
