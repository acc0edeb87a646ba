"""Loads what a learner needs, for a fork server whose children then start in a fraction of the time."""

import onnstream.service.metrics.learner
import onnstream.stream.kafka.source  # noqa: F401
from tests.support.streams import simulated

simulated(1)  # Numba loads its compiler at the first call of any kernel
