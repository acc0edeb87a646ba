"""Which monitored values get surely more or fewer clicks than were predicted. For `cvr`, the clicks are conversions."""

from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import Struct

# The columns of a value's sums are those of `Sums`, and one more: the squared error, weighted twice.
EVENTS, WEIGHT, CLICKS, PREDICTED, _, _, SQUARED_ERROR, VARIANCE = range(COLUMNS := 8)
COUNTED = [WEIGHT, PREDICTED, CLICKS]

LEAST_RATIO = 1.1  # a large value is always surely off by something, which nobody would act on
MOST_LISTED = 10
# The chance that any value at all is listed, where none is mispriced. It leaves room for the approximations.
_FALSE_ALARMS = 0.02
# It is shared out by claims. A short span is for large values, which have clicks to spare, and a long tail of values
# that can hardly show anything must not blunt the test of the others.
_SHORT_SPANS_CLAIM, _LEAST_CLAIM, _CLICKS_FOR_A_WHOLE_CLAIM = 0.1, 0.01, 20
_CLICKS_TO_SHOW_A_HALF = 100  # predicted
_PRIOR_CLICKS = 3

Counters = dict[str, dict[str, tuple[float, float, float]]]  # by field and value: weight, predicted and observed


class Mispricing(Struct, frozen=True):
    field: str
    value: str
    predicted: float
    observed: float
    # The interval of predicted over observed. All the values' intervals hold together at least 19 times in 20.
    low: float
    high: float | None  # there is none while no click has come
    among: float  # the clicks of all values in the same stretch of the stream

    @property
    def ratio(self) -> float | None:
        return self.predicted / self.observed if self.observed > 0 else None

    @property
    def excess(self) -> float:
        """What is at stake: the clicks that were predicted and did not come. Negative where more came."""
        return self.predicted - self.observed


class Coverage(Struct, frozen=True):
    """How much of a field's recent traffic the list speaks for."""

    field: str
    values: int
    too_small: int  # of those: a click rate of half the predicted one might not show
    uncounted_share: float  # of the traffic, whose values have no counters, or have lost them


class Pricing(Struct, frozen=True):
    counters: Counters = {}
    mispriced: tuple[Mispricing, ...] = ()  # the surest first
    unlisted: int = 0  # mispriced too, and less surely
    coverage: tuple[Coverage, ...] = ()

    @property
    def count(self) -> int:
        return len(self.mispriced) + self.unlisted

    def without(self, is_gone: Callable[[str, str], bool]) -> "Pricing":
        """`is_gone` takes a field and a value."""
        counters = {
            field: {value: counts for value, counts in values.items() if not is_gone(field, value)}
            for field, values in self.counters.items()
        }
        mispriced = tuple(each for each in self.mispriced if not is_gone(each.field, each.value))
        return Pricing(counters, mispriced, self.unlisted, self.coverage)


class FieldSums(NamedTuple):
    field: str
    values: list[str]
    spans: np.ndarray  # [spans of the stream, values and then all others, COLUMNS], the longest span last


def click_weight(sums: np.ndarray) -> float:
    """What one event weighs, as far as chance goes. It is 1 without weights, and about 1 with sampled non-clicks."""
    return float(sums[VARIANCE] / sums[SQUARED_ERROR]) if sums[SQUARED_ERROR] > 0 else 1.0


def pricing_of(fields: Sequence[FieldSums], counters: Counters) -> Pricing:
    spans = [
        (each, span, _claims(span) * (1 if number == len(each.spans) else _SHORT_SPANS_CLAIM))
        for each in fields
        for number, span in enumerate(each.spans, 1)
    ]
    chance = _FALSE_ALARMS / max(1.0, sum(claims.sum() for *_, claims in spans))
    found = (pair for each, span, claims in spans for pair in _mispriced(each, span, chance * claims))
    surest: dict[tuple[str, str], Mispricing] = {}
    for _, each in sorted(found, key=lambda pair: -pair[0]):
        surest.setdefault((each.field, each.value), each)
    listed = tuple(surest.values())[:MOST_LISTED]
    return Pricing(counters, listed, len(surest) - len(listed), tuple(map(_coverage, fields)))


def _units(span: np.ndarray) -> np.ndarray:
    """The weight of one independent click, for each value. One with few clicks goes by the whole field's."""
    usual, own = click_weight(span.sum(axis=0)), span[:-1]
    prior = _PRIOR_CLICKS * usual
    weights = (own[:, VARIANCE] + prior * usual) / (own[:, SQUARED_ERROR] + prior)
    rates = np.minimum(own[:, PREDICTED], own[:, CLICKS]) / own[:, WEIGHT].clip(1e-300)
    return weights * (1 - rates.clip(0, 0.9))  # where clicks are common, their count varies less


def _claims(span: np.ndarray) -> np.ndarray:
    """They go by the predicted clicks, since the observed ones are what is tested."""
    predicted = span[:-1, PREDICTED] / _units(span)
    return (predicted / _CLICKS_FOR_A_WHOLE_CLAIM).clip(_LEAST_CLAIM, 1) * (span[:-1, EVENTS] > 0)


def _mispriced(sums: FieldSums, span: np.ndarray, chances: np.ndarray) -> Iterator[tuple[float, Mispricing]]:
    """Each with its sureness, in standard deviations. The tails of a Poisson count are taken after Byar."""
    own, units, among = span[:-1], _units(span), float(span[:, CLICKS].sum())
    predicted, observed = own[:, PREDICTED] / units, own[:, CLICKS] / units
    is_over = predicted > observed
    counts = (observed + is_over).clip(1e-9)
    sureness = np.where(is_over, 3, -3) * np.sqrt(counts) * (np.cbrt(predicted / counts) - 1 + 1 / (9 * counts))
    is_far = np.maximum(predicted, observed) > LEAST_RATIO * np.minimum(predicted, observed)
    for row in np.flatnonzero(is_far & (chances > 0) & (sureness >= _deviations(_FALSE_ALARMS))).tolist():
        if sureness[row] < (deviations := _deviations(chances[row])):
            continue
        expected, count = float(predicted[row]), float(observed[row])
        fewest, most = _bound(count, -deviations) if count > 0 else 0.0, _bound(count + 1, deviations)
        low, high = expected / most, expected / fewest if fewest > 0 else None
        clicks = float(own[row, PREDICTED]), float(own[row, CLICKS])
        yield float(sureness[row]), Mispricing(sums.field, sums.values[row], *clicks, low, high, among)


def _deviations(chance: float) -> float:
    return NormalDist().inv_cdf(1 - chance / 2)


def _bound(count: float, deviations: float) -> float:
    return float(count * (1 - 1 / (9 * count) + deviations / (3 * count**0.5)) ** 3)


def _coverage(sums: FieldSums) -> Coverage:
    span = sums.spans[-1]
    is_seen, weight = span[:-1, EVENTS] > 0, span[:, WEIGHT].sum()
    is_small = is_seen & (span[:-1, PREDICTED] < _CLICKS_TO_SHOW_A_HALF * _units(span))
    uncounted = float(span[-1, WEIGHT] / weight) if weight > 0 else 0.0
    return Coverage(sums.field, int(is_seen.sum()), int(is_small.sum()), uncounted)
