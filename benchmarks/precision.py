"""What 16-bit rows and int8 layers do to logloss: a model of each log's first four fifths scores the rest."""

import numpy as np

from benchmarks.measuring import print_table
from benchmarks.simulated import learn
from onnstream.model.learner import ModelLearner
from onnstream.model.scorer import ModelScorer
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from tests.model.events import logloss
from tests.support.logs import LOGS
from tests.support.streams import real


def main() -> None:
    rows = []
    for name, log in LOGS.items():
        events, learner = real(name), ModelLearner(log.features, ModelSettings(), TableSettings(), StepSettings())
        learn(learner, events[: len(events) * 4 // 5])
        rest, snapshot = events[len(events) * 4 // 5 :], learner.export("full")
        exact, *served = (
            logloss(rest.labels, ctr.astype(np.float64))
            for ctr in (
                learner.score(rest),
                *(ModelScorer(snapshot, each).score(rest).ctr for each in ("float32", "int8")),
            )
        )
        rows.append([name, *(f"{loss - exact:+.6f}" for loss in served)])
    print_table(["logloss, less the learner's own", "16-bit rows", "and `int8` layers"], rows)


if __name__ == "__main__":
    main()
