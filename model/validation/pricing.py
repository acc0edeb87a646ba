"""Which monitored values get surely more or fewer clicks than were predicted. For `cvr`, the clicks are conversions."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import Struct

# The columns of a value's sums are those of `Sums`, and one more: the squared error, weighted twice.
EVENTS, WEIGHT, CLICKS, PREDICTED, LOSS, _, SQUARED_ERROR, VARIANCE = range(COLUMNS := 8)
COUNTED = [WEIGHT, PREDICTED, CLICKS]

LEAST_RATIO = 1.1  # a large value is always surely off by something, which nobody would act on
MOST_LISTED = 10
_FALSE_ALARMS = 0.05  # the chance that any value at all is listed, where none is mispriced
_FEWEST_CLICKS = 5  # predicted or observed. With fewer a value is not judged, and so widens no interval
_CLICKS_TO_SHOW_A_HALF = 60  # predicted
_PRIOR_CLICKS = 3

Counters = dict[str, dict[str, tuple[float, float, float]]]  # by field and value: weight, predicted and observed


class Mispricing(Struct, frozen=True):
    field: str
    value: str
    predicted: float
    observed: float
    # The interval of predicted over observed. All the values' intervals hold together 19 times in 20.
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
    uncounted_share: float  # of the traffic, whose values have no counters


class Pricing(Struct, frozen=True):
    counters: Counters = {}
    mispriced: tuple[Mispricing, ...] = ()  # the surest first
    unlisted: int = 0  # mispriced too, and less surely
    coverage: tuple[Coverage, ...] = ()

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


class _Judged(NamedTuple):
    """One span's values that have enough clicks. These are counted in independent ones."""

    field: str
    values: list[str]
    predicted: np.ndarray
    observed: np.ndarray
    units: np.ndarray
    among: float


def click_weight(sums: np.ndarray) -> float:
    """What one event weighs, as far as chance goes. It is 1 without weights, and about 1 with sampled non-clicks."""
    return float(sums[VARIANCE] / sums[SQUARED_ERROR]) if sums[SQUARED_ERROR] > 0 else 1.0


def pricing_of(fields: Sequence[FieldSums], counters: Counters) -> Pricing:
    judged = [_judged(each, span) for each in fields for span in each.spans]
    tests = sum(len(each.values) for each in judged)
    deviations = NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / max(tests, 1))
    found = sorted((pair for each in judged for pair in _mispriced(each, deviations)), key=lambda pair: -pair[0])
    surest: dict[tuple[str, str], Mispricing] = {}
    for _, each in found:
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


def _judged(sums: FieldSums, span: np.ndarray) -> _Judged:
    units = _units(span)
    predicted, observed = span[:-1, PREDICTED] / units, span[:-1, CLICKS] / units
    rows = np.flatnonzero(np.maximum(predicted, observed) >= _FEWEST_CLICKS)
    values = [sums.values[row] for row in rows.tolist()]
    return _Judged(sums.field, values, predicted[rows], observed[rows], units[rows], float(span[:, CLICKS].sum()))


def _mispriced(judged: _Judged, deviations: float) -> list[tuple[float, Mispricing]]:
    """Each with its sureness, in standard deviations. The tails of a Poisson count are taken after Byar."""
    predicted, observed = judged.predicted, judged.observed
    is_over = predicted > observed
    counts = (observed + is_over).clip(1e-9)
    sureness = np.where(is_over, 3, -3) * np.sqrt(counts) * (np.cbrt(predicted / counts) - 1 + 1 / (9 * counts))
    is_far = np.maximum(predicted, observed) >= LEAST_RATIO * np.minimum(predicted, observed)
    found = []
    for row in np.flatnonzero(is_far & (sureness >= deviations)).tolist():
        expected, count, unit = float(predicted[row]), float(observed[row]), float(judged.units[row])
        fewest, most = _bound(count, -deviations) if count > 0 else 0.0, _bound(count + 1, deviations)
        interval = expected / most, expected / fewest if fewest > 0 else None
        mispricing = Mispricing(
            judged.field, judged.values[row], expected * unit, count * unit, *interval, judged.among
        )
        found.append((float(sureness[row]), mispricing))
    return found


def _bound(count: float, deviations: float) -> float:
    return float(count * (1 - 1 / (9 * count) + deviations / (3 * count**0.5)) ** 3)


def _coverage(sums: FieldSums) -> Coverage:
    span = sums.spans[-1]
    is_seen, weight = span[:-1, EVENTS] > 0, span[:, WEIGHT].sum()
    is_small = is_seen & (span[:-1, PREDICTED] < _CLICKS_TO_SHOW_A_HALF * _units(span))
    uncounted = float(span[-1, WEIGHT] / weight) if weight > 0 else 0.0
    return Coverage(sums.field, int(is_seen.sum()), int(is_small.sum()), uncounted)
