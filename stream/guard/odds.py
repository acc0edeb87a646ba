"""The click rate of some events, from their four counts, and how sure it is."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.kernels.compiling import kernel

EVENTS, CLICKS, WEIGHT, CLICK_WEIGHT = range(4)  # the first two measure evidence, and the others the real traffic
_TINY = 1e-30

Counts = Sequence[float] | np.ndarray  # plain floats wherever each batch comes by, since NumPy is slow on four numbers


def counts_of(batch: Batch) -> Counts:
    return _count(batch.labels, batch.weights)


@kernel
def _count(labels: np.ndarray, weights: np.ndarray) -> tuple[float, float, float, float]:
    clicks = weight = click_weight = 0.0
    for event in range(len(labels)):
        clicks += labels[event]
        weight += weights[event]
        click_weight += labels[event] * weights[event]
    return float(len(labels)), clicks, weight, click_weight


def added(first: Counts, second: Counts) -> list[float]:
    return [first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]]


def total_of(several: Sequence[Counts]) -> list[float]:
    return reduce(added, several, [0.0] * 4)


def rarer(counts: Counts) -> float:
    """The clicks, or the non-clicks where those are fewer. Where the guard counts clicks, it means these."""
    return float(min(counts[CLICKS], counts[EVENTS] - counts[CLICKS]))


def rate_of(counts: Counts) -> float:
    return float(counts[CLICK_WEIGHT] / max(counts[WEIGHT], _TINY))


def log_odds(counts: Counts) -> float:
    """Half an event is added to each label, so that none is infinite. A kernel compiles it too."""
    clicks, others = counts[CLICKS], counts[EVENTS] - counts[CLICKS]
    ours, theirs = max(counts[CLICK_WEIGHT], 0.0), max(counts[WEIGHT] - counts[CLICK_WEIGHT], 0.0)
    usual = max(counts[WEIGHT], _TINY) / max(counts[EVENTS], 1.0)
    ours += 0.5 * (max(ours, _TINY) / max(clicks, 1.0) if clicks > 0 else usual)
    theirs += 0.5 * (max(theirs, _TINY) / max(others, 1.0) if others > 0 else usual)
    return math.log(ours / theirs)


def chance_in(counts: Counts, deviations: float) -> float:
    """How far chance may have moved their log odds, by so many standard deviations. It holds for few clicks too."""
    labels = counts[CLICKS], counts[EVENTS] - counts[CLICKS]
    return math.hypot(*(2 * math.log1p(deviations / 2 / math.sqrt(count + 0.5)) for count in labels))


def logit(rate: float) -> float:
    return math.log(max(rate, 1e-9) / max(1 - rate, 1e-9))


def percent(level: float) -> str:
    """Of log odds."""
    return f"{100 / (1 + math.exp(-level)):.3g}%"
