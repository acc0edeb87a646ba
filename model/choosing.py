"""Which candidate to show: Thompson sampling, with each one's chance of winning worked out and not drawn.

A candidate's worth is its score times its value. That is taken to be log-normal, with the doubt about the IDs that set
the candidate apart from the others. Doubt about their context moves them all alike, so it is no reason to explore.

Plain Thompson sampling tries a new ad too late, and goes on trying a poor one too long. So the draws here are narrow,
and a share of the choices is set aside for the candidates whose IDs have not had their first expected click or two.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from onnstream.model.kernels.compiling import inlined_part, kernel, part

# At an exploration of 1: the share of a deviation that is drawn, the share of the variance that raises the mean, and
# the odds of a trial.
BOLDNESS = 0.38, 0.5, 0.05
_TRIAL_PRECISION = 0.7  # gained over a new ID's. That takes one or two expected clicks
_TRIAL_REACH = 3.0  # deviations: a candidate that lies further behind the best than this soon gets no trial
_WIDE_VARIANCE = 0.15  # a field whose new IDs have less gets less of a trial
_MOST_VARIANCE = 1.0  # that raises a mean, however many of a candidate's IDs are new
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
    new_variances: np.ndarray  # float32 [fields]: of an ID with no evidence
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
    count, boldness = len(offers.scores), tuple([share * exploration for share in BOLDNESS])
    propensities = np.empty(count)
    _propensities(*offers, boldness, _LOG_CDF, np.empty((4, count)), np.empty((count + 2, _BINS)), propensities)
    return propensities


def choose(offers: Offers, seeds: Sequence[str | None], exploration: float) -> Choices:
    """A request with no seed gets a fresh draw."""
    draws = np.array([random.random() if seed is None else _draw_of(seed) for seed in seeds], np.float64)
    propensities, choices = propensities_of(offers, exploration), np.empty(len(offers.sizes), np.int64)
    totals = _choose(offers.scores, offers.sizes, offers.values, propensities, draws, choices)
    return Choices(choices, propensities, *totals)


def _draw_of(seed: str) -> float:
    return (xxhash.xxh64_intdigest(seed.encode(), _SEED_SALT) >> 11) / 2**53


@inlined_part
def _log_cdf(table: np.ndarray, deviations: float) -> float:
    place = (min(max(deviations, -_REACH), _REACH) + _REACH) * _STEPS
    below = np.uint32(place)
    return table[below] + (place - below) * (table[below + 1] - table[below])


@part
def _largest(numbers: np.ndarray) -> float:
    """Numba takes a second to compile an array's `max`."""
    largest = numbers[0]
    for number in numbers:
        largest = max(largest, number)
    return largest


@part
def _differs(variances: np.ndarray, keys: np.ndarray, field: int) -> bool:
    """A list has no key here, so its variance has to tell."""
    for other in range(1, len(keys)):
        if keys[other, field] != keys[0, field] or variances[other, field] != variances[0, field]:
            return True
    return False


@part
def _sum_doubts(
    variances: np.ndarray, new_variances: np.ndarray, keys: np.ndarray, own: np.ndarray, newness: np.ndarray
) -> None:
    """Each candidate's variance and newness, over the fields in which they differ."""
    for candidate in range(len(own)):
        own[candidate] = newness[candidate] = 0
    for field in range(len(new_variances)):
        if _differs(variances, keys, field):
            weight, precision = min(new_variances[field] / _WIDE_VARIANCE, 1.0), 1 / new_variances[field]
            for candidate in range(len(own)):
                variance = variances[candidate, field]
                untried = min(1 - (1 / variance - precision) / _TRIAL_PRECISION, 1.0)
                own[candidate] += variance
                newness[candidate] = max(newness[candidate], weight * untried)


@part
def _add_trials(
    means: np.ndarray, variances: np.ndarray, newness: np.ndarray, odds: float, chances: np.ndarray
) -> None:
    """New candidates share the trials. A few that are nearly tried, or have little hope, take only part of them."""
    best, total = _largest(means), 0.0
    for candidate in range(len(means)):
        if newness[candidate] > 0:
            behind = (best - means[candidate]) / math.sqrt(variances[candidate])
            newness[candidate] *= min(max(1 + _TRIAL_REACH - behind, 0.0), 1.0)
            total += newness[candidate]
    for candidate in range(len(means)):
        chances[candidate] += odds * newness[candidate] / max(total, 1.0)


@part
def _share_among_the_best(means: np.ndarray, chances: np.ndarray) -> None:
    best = _largest(means)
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
    new_variances: np.ndarray,
    keys: np.ndarray,
    sizes: np.ndarray,
    values: np.ndarray,
    boldness: tuple[float, float, float],
    table: np.ndarray,
    work: np.ndarray,
    rises: np.ndarray,
    propensities: np.ndarray,
) -> None:
    (drawn, raised, odds_of_trials), end = boldness, 0
    for size in sizes:
        start, end = end, end + size
        if not size:
            continue
        means, deviations, own, newness = work[0, :size], work[1, :size], work[2, :size], work[3, :size]
        _sum_doubts(variances[start:end], new_variances, keys[start:end], own, newness)
        is_any_worth, chances = _largest(values[start:end]) > 0, propensities[start:end]
        for at in range(size):
            score, value = np.float64(scores[start + at]), values[start + at] if is_any_worth else 1.0
            means[at] = math.log(score) + math.log(value) + (1 - score) * raised * min(own[at], _MOST_VARIANCE)
            deviations[at] = max((1 - score) * drawn * math.sqrt(own[at]), _LEAST_DEVIATION)
        if drawn:
            _chances_of_winning(means, deviations, table, rises, chances)
            _add_trials(means, own, newness, odds_of_trials, chances)
        else:
            _share_among_the_best(means, chances)
        total = 0.0
        for chance in chances:
            total += chance
        for at in range(size):
            chances[at] /= total


@kernel
def _choose(
    scores: np.ndarray,
    sizes: np.ndarray,
    values: np.ndarray,
    propensities: np.ndarray,
    draws: np.ndarray,
    choices: np.ndarray,
) -> tuple[int, float, float]:
    explored, greedy_clicks, chosen_clicks, end = 0, 0.0, 0.0, 0
    for request, size in enumerate(sizes):
        start, end, choices[request] = end, end + size, -1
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
    return explored, greedy_clicks, chosen_clicks
