"""The breaker's statistics: how the labels compare with the usual click rate, and with the model's scores."""

import math
from dataclasses import dataclass

import numpy as np

from onnstream.model.kernels.compiling import kernel, part
from onnstream.stream.guard.odds import logit

_TINY = 1e-9
_RANGE_CLICKS = 200_000  # over which the known range forgets
_RANGE_MARGIN = math.log(3.5)


@dataclass
class KnownRange:
    """The lowest and highest click rates that the stream has lately had for a while, as log odds.

    This tells a storm from an outage: when a storm ends, the rate falls far, but only to where it has been before.
    """

    low: float | None = None
    high: float | None = None

    def add(self, rate: float, clicks: float) -> None:
        """Both ends creep toward the present rate, by the clicks that have come since the last call."""
        level, share = logit(rate), min(1.0, clicks / _RANGE_CLICKS)
        self.low = level if self.low is None else min(level, self.low + share * (level - self.low))
        self.high = level if self.high is None else max(level, self.high + share * (level - self.high))

    def excludes(self, rate: float) -> bool:
        if self.low is None or self.high is None:
            return True
        return not self.low - _RANGE_MARGIN < logit(rate) < self.high + _RANGE_MARGIN


@dataclass
class Change:
    """Weighted counts since a suspected change began, of the label that became rare."""

    rare_label: int  # 1 when clicks fell, 0 when they rose
    events: int = 0
    weight: float = 0.0
    expected: float = 0.0
    observed: float = 0.0
    variance: float = 0.0  # of `observed`

    def add(self, ctr: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        weights = weights.astype(np.float64)
        rare = weights[labels == self.rare_label]
        self.events += len(labels)
        self.weight += float(weights.sum())
        self.expected += float((weights * (ctr if self.rare_label else 1 - ctr)).sum())
        self.observed += float(rare.sum())
        self.variance += float((rare**2).sum())

    def may_reach(self, ratio: float) -> bool:
        """Whether the odds moved by this ratio, give or take one standard deviation of the count."""
        return self._odds(self.observed - math.sqrt(self.variance)) * ratio <= self._odds(self.expected)

    @property
    def extreme_rate(self) -> float:
        """The click rate since the change, moved one standard deviation further the way that it went."""
        rare = max(self.observed - math.sqrt(self.variance), 0.0) / max(self.weight, _TINY)
        return rare if self.rare_label else 1 - rare

    def _odds(self, count: float) -> float:
        return max(count, _TINY) / max(self.weight - count, _TINY)


@kernel
def shift_evidence(
    of_rise: float, of_fall: float, labels: np.ndarray, rate: float, rise: float, fall: float
) -> tuple[tuple[float, int], tuple[float, int]]:
    """For each of two ratios: Page's CUSUM, in nats, that it has multiplied the odds of `rate`, and since where."""
    return _cumulative_sum(of_rise, labels, rate, rise), _cumulative_sum(of_fall, labels, rate, fall)


@part
def _cumulative_sum(evidence: float, labels: np.ndarray, rate: float, ratio: float) -> tuple[float, int]:
    for_click, for_any = np.log(ratio), -np.log1p(rate * (ratio - 1))
    onset = 0
    for event in range(len(labels)):
        evidence += labels[event] * for_click + for_any
        onset, evidence = event + 1 if evidence <= 0 else onset, max(evidence, 0.0)
    return evidence, onset


def evidence_against(other_ratio: float, evidence: float, events: int, rate: float, ratio: float) -> float:
    """In nats: that so many events, which have that `shift_evidence`, lie even beyond `other_ratio` times the odds."""
    clicks = min(max((evidence + events * math.log1p(rate * (ratio - 1))) / math.log(ratio), 0.0), events)
    other = rate * other_ratio / (1 + rate * (other_ratio - 1))
    if (clicks > other * events) != (ratio > 1):
        return 0.0
    pairs = (clicks, other * events), (events - clicks, (1 - other) * events)
    return sum(count * math.log(count / max(expected, _TINY)) for count, expected in pairs if count > 0)


@kernel
def recovery_evidence(evidence: float, ctr: np.ndarray, labels: np.ndarray, counts: np.ndarray, ratio: float) -> float:
    """The same statistic the other way round: that the scores are right again, and not off by `ratio`."""
    for event in range(len(labels)):
        step = np.log1p(ctr[event] * (ratio - 1)) - labels[event] * np.log(ratio)
        evidence = max(evidence + counts[event] * step, 0.0)
    return evidence
