"""The click rate of some events, from their four counts, and how sure it is."""

import math

import numpy as np

from onnstream.model.batch import Batch

EVENTS, CLICKS, WEIGHT, CLICK_WEIGHT = range(4)  # the first two measure evidence, and the others the real traffic
_TINY = 1e-30


def counts_of(batch: Batch) -> np.ndarray:
    labels, weights = batch.labels, batch.weights
    return np.array([len(batch), labels.sum(), weights.sum(), weights.dot(labels)], np.float64)


def rarer(counts: np.ndarray) -> float:
    """The clicks, or the non-clicks where those are fewer. Where the guard counts clicks, it means these."""
    return float(min(counts[CLICKS], counts[EVENTS] - counts[CLICKS]))


def rate_of(counts: np.ndarray) -> np.ndarray:
    return counts[..., CLICK_WEIGHT] / np.maximum(counts[..., WEIGHT], _TINY)


def log_odds(counts: np.ndarray) -> np.ndarray:
    """Half an event is added to each label, so that none is infinite."""
    events, clicks = counts[..., EVENTS], counts[..., CLICKS]
    weights = np.maximum(counts[..., CLICK_WEIGHT], 0), np.maximum(counts[..., WEIGHT] - counts[..., CLICK_WEIGHT], 0)
    usual = np.maximum(counts[..., WEIGHT], _TINY) / np.maximum(events, 1)
    ours, others = (
        weight + 0.5 * np.where(count > 0, np.maximum(weight, _TINY) / np.maximum(count, 1), usual)
        for weight, count in zip(weights, (clicks, events - clicks), strict=True)
    )
    return np.log(ours / others)


def chance_in(counts: np.ndarray, deviations: float) -> float:
    """How far chance may have moved their log odds, by so many standard deviations. It holds for few clicks too."""
    labels = counts[CLICKS], counts[EVENTS] - counts[CLICKS]
    return math.hypot(*(2 * math.log1p(deviations / 2 / math.sqrt(count + 0.5)) for count in labels))


def logit(rate: float) -> float:
    return math.log(max(rate, 1e-9) / max(1 - rate, 1e-9))


def percent(level: float) -> str:
    """Of log odds."""
    return f"{100 / (1 + math.exp(-level)):.3g}%"
