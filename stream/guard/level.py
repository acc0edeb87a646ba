"""Steadies the level of a snapshot's scores where clicks are rare.

Each click raises the weights of all its IDs, so the learner's mean score follows its last few dozen clicks, and chance
alone moves it by a tenth or more. A snapshot is shifted to fit the clicks of the usual traffic, which are far more.
"""

import numpy as np

from onnstream.stream.guard.mix import Score
from onnstream.stream.guard.odds import CLICKS, EVENTS, logit, rate_of
from onnstream.stream.guard.spells import FEWEST_CLICKS, Spells

_RARE_CLICKS = 0.05  # of the events
_FEWEST_KEPT = 200
_TRUST = 0.8  # the rest is left to the learner, which is the quicker to follow a real drift
_USUAL_OFFSET = 0.1


def level_offset(spells: Spells, score: Score) -> float:
    """In log odds."""
    usual = spells.usual
    if not FEWEST_CLICKS <= usual[CLICKS] < _RARE_CLICKS * usual[EVENTS]:
        return 0.0
    if len(kept := spells.usual_sample()) < _FEWEST_KEPT:
        return 0.0
    scores, shares = score(kept).astype(np.float64), kept.weights / kept.weights.sum(dtype=np.float64)
    mean = float(shares.dot(scores))
    if not mean > 0:  # the gate holds a model that is not finite
        return 0.0
    variance = float(((shares * (scores / mean - 1)) ** 2).sum())  # a few high scores make a sample's mean unsure
    return _TRUST * (logit(rate_of(usual)) - logit(mean)) / (1 + variance / _USUAL_OFFSET**2)
