"""The paper's experiments on the excerpt of Criteo, through `compare`'s code, with the paper's figures beside ours."""

import argparse
import threading
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import print_table
from onnstream.service.config import build_config
from onnstream.service.training.comparison import Comparison, Entry
from onnstream.service.training.plan import counted
from onnstream.service.training.plots import learning_curves
from onnstream.service.training.tables import METRIC_HEADINGS, metric_cells
from onnstream.service.training.variants import parse_variants
from tests.support.logs import LOGS

DOCS = Path(__file__).parents[1] / "docs"
MEASURED = 0.2


class Experiment(NamedTuple):
    published: dict[str, float | None]  # the paper's logloss for each of compare's --model specs
    preset: str = "paper"
    rates: str | None = "0.001,0.003"
    is_offline: bool = False
    epochs: int = 1
    picture: str | None = None


DEEP = ("dnn", "pnn", "deepfm", "onn")
SIX = ("fm", "ffm", *DEEP)
OPERATIONS = tuple(f"operations={names}" for names in ("subnetwork", "outer", "inner", "inner,outer"))
EXPERIMENTS = {
    "table1": Experiment(
        dict(zip(SIX, (0.44233, 0.43846, 0.43700, 0.43636, 0.43671, 0.43577), strict=True)), is_offline=True, epochs=2
    ),
    "table3": Experiment(
        dict(zip(SIX, (0.44348, 0.44083, 0.44132, 0.44156, 0.44275, 0.43751), strict=True)), picture="figure7.png"
    ),
    "table5": Experiment(dict(zip(OPERATIONS, (0.43597, 0.43673, 0.43571, 0.43541), strict=True)), rates="0.001"),
    "figure6": Experiment(
        dict.fromkeys(f"{name}{keys}" for name in DEEP for keys in ("", " norm=none dropout=0.3")),
        rates="0.001",
        is_offline=True,
        picture="figure6.png",
    ),
    "architectures": Experiment(dict.fromkeys(("linear", *SIX, "ipnn", "opnn")), preset="online", rates=None),
}


def best_of_each(experiment: Experiment) -> tuple[dict[str, Entry], int | None]:
    """Each model at its best rate, from the lowest logloss up, and the first event of any holdout."""
    log, stopping = LOGS["criteo"], threading.Event()
    sections = {"features": log.features, "files": {"columns": log.columns}, "model": {"preset": experiment.preset}}
    config = build_config(sections, Path("onnstream.toml"))
    holdout, last = (MEASURED, None) if experiment.is_offline else (None, MEASURED)
    with counted(config, [log.path], experiment.epochs, holdout, last, stopping) as plan:
        best = {
            spec: Comparison(plan, parse_variants(config, [spec], experiment.rates), stopping).best
            for spec in experiment.published
        }
    return dict(sorted(best.items(), key=lambda item: item[1].logloss)), plan.holdout_from


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    experiment = EXPERIMENTS[parser.parse_args().experiment]
    entries, holdout_from = best_of_each(experiment)
    best, published = next(iter(entries.values())), sorted(filter(None, experiment.published.values()))

    def row(spec: str, entry: Entry) -> list[str]:
        excess = entry.measured.excess_over(best.measured)
        cells = [f"`{spec}`", f"{entry.settings.learning_rate:g}", *metric_cells(entry.metrics)]
        cells.append("best" if entry is best else f"{excess.low:+.4f} to {excess.high:+.4f}")
        if theirs := experiment.published[spec]:
            cells.append(f"{theirs:.5f} ({published.index(theirs) + 1})")
        return cells

    header = ["model", "rate", *METRIC_HEADINGS, "logloss over the best (95 %)"]
    header += ["the paper's logloss (rank)"] if published else []
    print_table(header, (row(*item) for item in entries.items()))
    if experiment.picture:
        curves = {spec: entry.curve for spec, entry in entries.items()}
        learning_curves(curves, holdout_from).savefig(DOCS / experiment.picture, dpi=90)
        print(f"![Each model's logloss along the stream]({experiment.picture})")


if __name__ == "__main__":
    main()
