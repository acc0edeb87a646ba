"""Stores with a known history, written by a real learner."""

import numpy as np

from onnstream.model.settings import StepSettings
from onnstream.model.state import State
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from tests.support.streams import new_loop, scores_when_served, simulated

STEP = StepSettings(device="cpu", batch_size=100, precision="float32")
EVENTS = simulated(4000)
PROBE = EVENTS[:50]


class History:
    """Learns a little before each snapshot, and remembers what each version should predict."""

    def __init__(self, url):
        self.store = Store(str(url))
        self.writer = Writer(self.store, keep_days=1)
        self.learner = new_loop(step=STEP).trainer.learner
        self.predictions = {}

    def write(self, *kinds):
        for kind in kinds:
            self.learner.learn(EVENTS[self.learner.events : self.learner.events + 100])
            stream = State() if kind == "checkpoint" else None
            manifest = self.writer.write(Draft(kind, self.learner.export(kind), stream, self.learner.events))
            self.predictions[manifest.version] = scores_when_served(self.learner, PROBE)
        return self

    def served_version(self, url=None):
        """As a new server finds it, once its predictions are seen to be that version's."""
        scorer, manifest = load_scorer(Store(str(url or self.store.url)))
        np.testing.assert_allclose(scorer.score(PROBE).ctr, self.predictions[manifest.version], atol=1e-5)
        return manifest.version
