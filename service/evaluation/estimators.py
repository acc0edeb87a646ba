"""The self-normalised and the doubly robust estimate of a policy's click rate, from running sums.

An event's ratio is the policy's chance of what was shown, over the logged one. The estimates are those of Swaminathan
and Joachims (2015) and of Dudík, Langford and Li (2011).

Where clicks are rare, most events with a large ratio have none, and the sample's variance is far too small. So an
interval holds each rate that is near enough by the variance which that rate would give, as Wilson's does.
"""

import math
from typing import NamedTuple

import numpy as np

_Z = 1.959964  # for 95 %
_ONE, _CLICK, _RATIO, _RATIO_CLICK, _ROBUST = np.eye(5)  # each picks one of an event's terms
# What the log never tried is taken to click between never and twice as often as the rest, up to this share of choices.
MOST_UNTRIED = 0.2


class EventTerms(NamedTuple):
    """float64 [events]"""

    labels: np.ndarray
    weights: np.ndarray  # how many events of the real traffic each stands for
    ratios: np.ndarray
    shown_ctr: np.ndarray  # the model's score of what was shown
    expected_ctr: np.ndarray  # and the mean of its scores, by the policy's chances


class RateInterval(NamedTuple):
    low: float
    high: float


class Estimate(NamedTuple):
    rate: float
    interval: RateInterval | None  # None where the log does not bound it
    difference: float  # from the logged rate
    difference_interval: RateInterval | None


class Estimates(NamedTuple):
    self_normalised: Estimate | None  # None where the policy would never have chosen anything that was shown
    doubly_robust: Estimate
    effective_sample_size: float
    plain_events: float  # so many, with no weights, would give a rate as exactly
    mean_weight: float  # of the ratios. It is near 1 where the log tried all that the policy chooses
    untried: float  # how far that is below 1, beyond chance
    excess: float  # and above

    @property
    def effective_clicks(self) -> float:
        return self.plain_events * self.self_normalised.rate if self.self_normalised else 0.0


class _Rate(NamedTuple):
    """Were the truth r, the estimate's variance would be step * r * (1 - r) + other_variance."""

    rate: float
    errors: np.ndarray  # an event's share of the estimate's error, as a mix of its terms
    step: float  # how far one click moves it
    other_variance: float

    @property
    def bounded(self) -> float:
        return min(max(self.rate, 0.0), 1.0)

    @property
    def variance(self) -> float:
        return self.step * self.bounded * (1 - self.bounded) + self.other_variance

    def interval(self, untried: float = 0.0) -> RateInterval:
        """With half a click more to each side, since clicks are whole."""
        low, high = self._limit(self.bounded - self.step / 2, -1), self._limit(self.bounded + self.step / 2, 1)
        return RateInterval(low * (1 - untried), min(high * (1 + untried), 1.0))

    def _limit(self, rate: float, side: int) -> float:
        if not 0 < rate < 1:
            return float(side > 0)
        reach = _Z**2 * self.step
        root = math.sqrt(reach * rate * (1 - rate) + reach**2 / 4 + (1 + reach) * _Z**2 * self.other_variance)
        return min(max((rate + reach / 2 + side * root) / (1 + reach), 0.0), 1.0)


class PolicySums:
    """`upstream_negatives` is the share of non-clicks that reached the log, which the weights make up for."""

    def __init__(self, upstream_negatives: float = 1.0) -> None:
        self.events = self.clicks = 0
        self._upstream_negatives = upstream_negatives
        self._sums, self._products, self._squared_ratios = np.zeros(5), np.zeros((5, 5)), 0.0

    def add(self, terms: EventTerms) -> None:
        labels, weights, ratios, shown_ctr, expected_ctr = terms
        robust = expected_ctr + ratios * (labels - shown_ctr)
        weighted = np.stack([np.ones(len(labels)), labels, ratios, ratios * labels, robust]) * weights
        self._sums += weighted.sum(axis=1)
        self._products += weighted @ weighted.T
        self._squared_ratios += float(weights @ ratios**2)
        self.events, self.clicks = self.events + len(labels), self.clicks + int(np.count_nonzero(labels))

    def logged(self) -> tuple[float, RateInterval]:
        logged = self._logged()
        return logged.rate, logged.interval()

    def estimates(self) -> Estimates:
        """Of one event or more."""
        total, ratios = self._sum(_ONE), self._sum(_RATIO)
        mean = ratios / total
        by_chance = _Z * math.sqrt(self._variance((_RATIO - mean * _ONE) / total))
        untried, excess = max(0.0, 1 - mean - by_chance), max(0.0, mean - 1 - by_chance)
        robust = self._against_logged(self._rate(_ROBUST, _ONE, self._squared_ratios), untried)
        if not self._squared_ratios:
            return Estimates(None, robust, 0.0, 0.0, mean, untried, excess)
        own = self._rate(_RATIO_CLICK, _RATIO, self._squared_ratios)
        size = ratios**2 / self._variance(_RATIO)
        return Estimates(self._against_logged(own, untried), robust, size, 1 / own.step, mean, untried, excess)

    def _sum(self, mix: np.ndarray) -> float:
        return float(self._sums @ mix)

    def _variance(self, mix: np.ndarray) -> float:
        return max(0.0, float(mix @ self._products @ mix))

    def _logged(self) -> _Rate:
        return self._rate(_CLICK, _ONE, self._sum(_ONE), clicks=_CLICK)

    def _rate(self, above: np.ndarray, below: np.ndarray, squares: float, clicks: np.ndarray = _RATIO_CLICK) -> _Rate:
        """One sum over another. A click's step is what all events' ratios foretell, or the clicks' own if larger."""
        total = self._sum(below)
        rate = self._sum(above) / total
        errors = (above - rate * below) / total
        foretold = self._weight_of_a_click() * squares / total**2
        step = max(foretold, self._variance(clicks) / (self._sum(clicks) * total) if self._sum(clicks) else 0.0)
        of_clicks = _Rate(rate, errors, step, 0.0)
        return of_clicks._replace(other_variance=max(0.0, self._variance(errors) - of_clicks.variance))

    def _weight_of_a_click(self) -> float:
        if self.clicks:
            return self._variance(_CLICK) / self._sum(_CLICK)
        return self._upstream_negatives * self._variance(_ONE) / self._sum(_ONE)

    def _against_logged(self, own: _Rate, untried: float) -> Estimate:
        """The difference's limits are made of the two rates' own, as Newcombe's for paired shares (1998)."""
        logged = self._logged()
        difference = own.rate - logged.rate
        if untried > MOST_UNTRIED:
            return Estimate(own.rate, None, difference, None)
        scale = math.sqrt(own.variance * logged.variance)
        correlation = min(1.0, float(own.errors @ self._products @ logged.errors) / scale) if scale else 0.0

        def joined(ours: float, theirs: float) -> float:
            return math.sqrt(max(0.0, ours**2 + theirs**2 - 2 * correlation * ours * theirs))

        ours, theirs, middle = own.interval(), logged.interval(), own.bounded - logged.rate
        wider = own.interval(untried)
        low = middle - joined(own.bounded - ours.low, theirs.high - logged.rate) - (ours.low - wider.low)
        high = middle + joined(ours.high - own.bounded, logged.rate - theirs.low) + (wider.high - ours.high)
        return Estimate(own.rate, wider, difference, RateInterval(low, high))
