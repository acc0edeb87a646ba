"""Which candidate to show: Thompson sampling, with each one's chance of winning worked out and not drawn.

A candidate's worth is its score times its value. That is taken to be log-normal, with the doubt about the IDs that set
the candidate apart from the others. Doubt about their context moves them all alike, so it is no reason to explore.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from onnstream.model.kernels.compiling import inlined_part, kernel, part

BOLDNESS = 0.6  # the share of a spread that is drawn, at an exploration of 1
_SEED_SALT = 0x63686F6F7365  # or a bidder that split its traffic by the same hash would steer the choices too

# The best draw falls in one of so many bins. A draw is taken to lie within so many deviations of its mean.
_BINS, _REACH = 24, 4.0
_LEAST_DEVIATION = 1e-4
_STEPS = 32  # of the table, in each deviation
_LOG_CDF = np.log([0.5 * math.erfc(-z / math.sqrt(2)) for z in np.arange(-_REACH, _REACH + 2 / _STEPS, 1 / _STEPS)])
_LOG_CDF = np.minimum(_LOG_CDF - _LOG_CDF[-2], 0.0)


class Offers(NamedTuple):
    """The candidates of one or more requests, one request after another."""

    scores: np.ndarray  # float32 [candidates]
    variances: np.ndarray  # float32 [candidates, fields + 1], as in Scored
    keys: np.ndarray  # uint64 [candidates, fields]
    sizes: np.ndarray  # int64 [requests]; a request may have none
    values: np.ndarray  # float64 [candidates], finite and not negative: what a click on each is worth


class Choices(NamedTuple):
    choices: np.ndarray  # int64 [requests]: a place among its own candidates, or -1 where it has none
    propensities: np.ndarray  # float64 [candidates]
    explored: int  # the choices that were worth less than their request's best, by the model's own scores
    greedy_clicks: float  # the sum of the scores of each request's best
    chosen_clicks: float  # and of those that were chosen


def propensities_of(offers: Offers, exploration: float) -> np.ndarray:
    """An exploration of 0 gives all to the highest worth, in equal shares where there are several."""
    return _propensities(*offers, BOLDNESS * exploration, _LOG_CDF)


def choose(offers: Offers, seeds: Sequence[str | None], exploration: float) -> Choices:
    """A request with no seed gets a fresh draw."""
    draws = np.array([random.random() if seed is None else _draw_of(seed) for seed in seeds], np.float64)
    return Choices(*_choose(*offers, BOLDNESS * exploration, _LOG_CDF, draws))


def _draw_of(seed: str) -> float:
    return (xxhash.xxh64_intdigest(seed.encode(), _SEED_SALT) >> 11) / 2**53


@inlined_part
def _log_cdf(table: np.ndarray, deviations: float) -> float:
    place = (min(max(deviations, -_REACH), _REACH) + _REACH) * _STEPS
    below = np.uint32(place)
    return table[below] + (place - below) * (table[below + 1] - table[below])


@part
def _own_variances(variances: np.ndarray, keys: np.ndarray, own: np.ndarray) -> None:
    """Sums over the fields in which the candidates differ. A list has no key here, so its variance has to tell."""
    for candidate in range(len(own)):
        own[candidate] = 0
    for field in range(keys.shape[1]):
        for other in range(1, len(own)):
            if keys[other, field] != keys[0, field] or variances[other, field] != variances[0, field]:
                for candidate in range(len(own)):
                    own[candidate] += variances[candidate, field]
                break


@part
def _share_among_the_best(means: np.ndarray, chances: np.ndarray) -> None:
    best = means.max()
    for candidate in range(len(means)):
        chances[candidate] = means[candidate] == best


@part
def _chances_of_winning(
    means: np.ndarray, deviations: np.ndarray, table: np.ndarray, rises: np.ndarray, chances: np.ndarray
) -> None:
    """The chance that the best draw falls in a bin is shared by how much each one's log CDF rises there.

    `rises` has room for each candidate's, and then for the bins' edges and for the sum of their rises.
    """
    low = high = -np.inf
    for candidate in range(len(means)):
        low = max(low, means[candidate] - _REACH * deviations[candidate])
        high = max(high, means[candidate] + _REACH * deviations[candidate])
    edges, totals = rises[-1], rises[-2]
    for at in range(_BINS):  # finest near `low`, where the sure ones compete
        edges[at], totals[at] = low + (high - low) * ((at + 1) / _BINS) ** 2, 0
    for candidate in range(len(means)):
        mean, precision, own = means[candidate], 1 / deviations[candidate], rises[candidate]
        before = _log_cdf(table, (low - mean) * precision)
        for at in range(_BINS):
            after = _log_cdf(table, (edges[at] - mean) * precision) if before < 0 else 0.0
            own[at], before = after - before, after
            totals[at] += own[at]
    below = 1.0  # the chance that all draws lie below a bin's end
    for at in range(_BINS - 1, -1, -1):
        within = -below * math.expm1(-totals[at])
        totals[at], below = within / max(totals[at], 1e-300), below - within
    for candidate in range(len(means)):
        chances[candidate] = 0
        for at in range(_BINS):
            chances[candidate] += rises[candidate, at] * totals[at]


@kernel
def _propensities(
    scores: np.ndarray,
    variances: np.ndarray,
    keys: np.ndarray,
    sizes: np.ndarray,
    values: np.ndarray,
    boldness: float,
    table: np.ndarray,
) -> np.ndarray:
    propensities, means, deviations = np.empty(len(scores)), np.empty(len(scores)), np.empty(len(scores))
    rises, end = np.empty((len(scores) + 2, _BINS)), 0
    for size in sizes:
        start, end = end, end + size
        if not size:
            continue
        _own_variances(variances[start:end], keys[start:end], deviations[start:end])
        is_any_worth = values[start:end].max() > 0
        for at in range(start, end):
            means[at] = math.log(np.float64(scores[at])) + (math.log(values[at]) if is_any_worth else 0.0)
            deviations[at] = max(boldness * math.sqrt(deviations[at]) * (1 - scores[at]), _LEAST_DEVIATION)
        chances = propensities[start:end]
        if boldness:
            _chances_of_winning(means[start:end], deviations[start:end], table, rises, chances)
        else:
            _share_among_the_best(means[start:end], chances)
        total = chances.sum()
        for at in range(size):
            chances[at] /= total
    return propensities


@kernel
def _choose(
    scores: np.ndarray,
    variances: np.ndarray,
    keys: np.ndarray,
    sizes: np.ndarray,
    values: np.ndarray,
    boldness: float,
    table: np.ndarray,
    draws: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int, float, float]:
    propensities = _propensities(scores, variances, keys, sizes, values, boldness, table)
    choices, explored, greedy_clicks, chosen_clicks, end = np.full(len(sizes), -1), 0, 0.0, 0.0, 0
    for request, size in enumerate(sizes):
        start, end = end, end + size
        if not size:
            continue
        best, chosen, passed = start, start, 0.0
        for at in range(start, end):
            if scores[at] * values[at] > scores[best] * values[best]:
                best = at
            if propensities[at] > 0 and passed <= draws[request]:
                chosen = at
            passed += propensities[at]
        is_exploring = scores[chosen] * values[chosen] < scores[best] * values[best]
        choices[request], explored = chosen - start, explored + is_exploring
        greedy_clicks += scores[best if is_exploring else chosen]
        chosen_clicks += scores[chosen]
    return choices, propensities, explored, greedy_clicks, chosen_clicks
