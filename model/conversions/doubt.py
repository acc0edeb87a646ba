"""How far a click's log odds may lie from the truth. No score depends on anything here.

The filter's own variances won't do: only conversions narrow them, and a young ID's is narrow on purpose. So an ID also
sums the information that its lessons were expected to bring, and a field's prior is what its IDs' weights have shown.
"""

import numpy as np

from onnstream.model.conversions.kernels import filter_prior
from onnstream.model.conversions.slots import BAG_SLOTS
from onnstream.model.conversions.weights import (
    EXPECTED_BOTH,
    EXPECTED_LINEAR,
    EXPECTED_SPEED,
    FIRST_PRIOR,
    LESSONS,
    LINEAR,
    NO_FIELD,
    SCORING_WIDTH,
    SERVED_EVIDENCE,
    SERVED_SEEN,
    SERVED_STRETCH,
    SERVED_WIDTH,
    STRETCH,
)
from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import inlined_part, kernel
from onnstream.model.kernels.simd import FLOAT_BYTES
from onnstream.model.serving.rows import REMOVED

_LEAST_STRETCH = 100_000.0  # lessons, of which a click gives up to ten
_SPEED_PRECISION = 0.1  # a new ID's speed may be almost anything
_LEAST_PRIOR = 0.01
_LEAST_EVIDENCE, _HALF_SAY = 0.05, 5.0  # for any say in a field's prior, and for half a say
# FIRST_PRIOR has so much say, and counts for half once a field has so many IDs: few of those can matter much.
_FIRST_SAY, _MANY_IDS = 0.5, 150
# Fields that go together share an effect among their weights, and hold each other's noise down.
_SHARED_EFFECT, _NOISE_SHARE = 1.33, 0.72
_MEAN_AGE = 0.65  # of an ID's lessons so far: the filter's prior was narrower for most of them than it is now
# An ID's first evidence counts for so much, since it was reckoned at weights that were still wrong.
_FIRST_TRUST, _FIRST_EVIDENCE = 0.72, 20.0
# What is no one field's: for each field's pairs, and for late conversions until so many windows have closed.
_PAIRS_VARIANCE, _TAIL_VARIANCE, _FEW_WINDOWS = 1e-4, 0.02, 1000
_MOST_SQUARE = 9.0  # or one campaign that reports no conversions would widen all new ones
_UNIT = 2.0**28


@inlined_part
def _evidence(row: np.ndarray) -> float:
    """About the logit alone. The first spans of a window can't tell a low rate from a low speed."""
    both = float(row[EXPECTED_BOTH])
    evidence = max(row[EXPECTED_LINEAR] - both * both / (row[EXPECTED_SPEED] + _SPEED_PRECISION), 0.0)
    return evidence * (evidence + _FIRST_TRUST * _FIRST_EVIDENCE) / (evidence + _FIRST_EVIDENCE)


@inlined_part
def regained_after(gap: float, stretch: float) -> float:
    """The share of its prior's variance. An ID that has always come seldom is not doubted for doing so again."""
    return (gap / (gap + stretch + _LEAST_STRETCH)) ** 2


@kernel
def visit(
    rows: np.ndarray,
    field_of_slot: np.ndarray,
    lessons_before: int,
    table: np.ndarray,
    last_seen: np.ndarray,
    row_fields: np.ndarray,
) -> np.ndarray:
    """Marks the lessons' rows as seen, and returns the new ones. The others lose what a gap had made doubtful."""
    now, new, count = lessons_before + len(rows), np.empty(rows.size, rows.dtype), 0
    for lesson in range(len(rows)):
        for slot in range(rows.shape[1]):
            at = rows[lesson, slot]
            before = last_seen[at]
            if before == now:
                continue
            last_seen[at], row = now, table[at]
            if field_of_slot[slot] != NO_FIELD or not before:
                row_fields[at] = field_of_slot[slot]
            if at and not before:
                new[count], count = at, count + 1
            elif at:
                regained = regained_after(float(lessons_before - before), row[STRETCH])
                kept = (1 - regained) / (1 + regained * FIRST_PRIOR * _evidence(row))
                for column in (EXPECTED_LINEAR, EXPECTED_BOTH, EXPECTED_SPEED):
                    row[column] *= kept
                row[STRETCH] = (1 - regained) * row[STRETCH] + (now - before)
    return new[:count]


@kernel
def served_rows(rows: np.ndarray, table: np.ndarray, last_seen: np.ndarray) -> np.ndarray:
    served = np.empty((len(rows), SERVED_WIDTH), np.float32)
    for number, at in enumerate(rows):
        own, row = served[number], table[at]
        for column in range(SCORING_WIDTH):
            own[column] = row[column]
        own[SERVED_EVIDENCE], own[SERVED_STRETCH], own[SERVED_SEEN] = _evidence(row), row[STRETCH], last_seen[at]
    return served


@kernel
def field_priors(
    table: np.ndarray, last_seen: np.ndarray, row_fields: np.ndarray, field_squares: np.ndarray, lessons: int
) -> np.ndarray:
    """The variance of a new ID's effect, by moments. It goes by IDs and not by traffic, which a few ads may have won.

    A weight is a share of its ID's effect, plus noise. The sums are integers, so that the rows' order changes no bit.
    """
    fields = len(field_squares)
    shown, says, ids = np.zeros(fields, np.int64), np.zeros(fields, np.int64), np.zeros(fields, np.int64)
    for at in range(1, len(last_seen)):
        field, row = row_fields[at], table[at]
        if not (last_seen[at] and 0 <= field < fields):
            continue
        ids[field] += 1
        if row[EXPECTED_LINEAR] > _LEAST_EVIDENCE:
            evidence, prior = _evidence(row), filter_prior(_MEAN_AGE * row[LESSONS], field_squares[field], fields)
            share, square = prior * evidence / (1 + prior * evidence), min(row[LINEAR] ** 2, _MOST_SQUARE)
            say = _UNIT * evidence / (evidence + _HALF_SAY)
            say *= 1 - regained_after(float(lessons - last_seen[at]), row[STRETCH])
            shown[field] += np.int64(say * (square - _NOISE_SHARE * prior * share * (1 - share)))
            says[field] += np.int64(say * share * share)
    priors = np.empty(fields, np.float32)
    for field in range(fields):
        first = _FIRST_SAY * FIRST_PRIOR / (1 + ids[field] / _MANY_IDS)
        prior = (_SHARED_EFFECT * shown[field] / _UNIT + first) / (says[field] / _UNIT + _FIRST_SAY)
        priors[field] = max(prior, _LEAST_PRIOR)
    return priors


def common_variance(fields: int, closed_windows: int) -> float:
    """The level's own doubt is in the fields' shares already, since each ID's evidence is about the whole logit."""
    return _PAIRS_VARIANCE * fields + _TAIL_VARIANCE / (1 + closed_windows / _FEW_WINDOWS)


@kernel
def variances(
    keys: np.ndarray,
    plain: int,
    addresses: np.ndarray,
    priors: np.ndarray,
    common: float,
    lessons: float,
    assumed_evidence: float,
) -> np.ndarray:
    """float32 [events, fields + 1]. With an assumed evidence, the rows have none of their own and end with LINEAR."""
    shares = np.empty((len(keys), len(priors) + 1), np.float32)
    for event in range(len(keys)):
        for field in range(plain):
            shares[event, field] = _variance(addresses[event, field], priors[field], lessons, assumed_evidence)
        for field in range(plain, len(priors)):  # a list's members share a weight of one
            first, total, members = plain + (field - plain) * BAG_SLOTS, 0.0, 0
            for slot in range(first, first + BAG_SLOTS):
                if keys[event, slot]:
                    total += _variance(addresses[event, slot], priors[field], lessons, assumed_evidence)
                    members += 1
            shares[event, field] = total / max(members, 1) ** 2
        shares[event, len(priors)] = common
    return shares


@inlined_part
def _variance(address: np.uint64, prior: float, lessons: float, assumed_evidence: float) -> float:
    row = np.int64(address)
    if row <= REMOVED:
        return prior
    if assumed_evidence:
        return prior / (1 + prior * assumed_evidence)
    known = prior / (1.0 + prior * simd.load(row + SERVED_EVIDENCE * FLOAT_BYTES))
    gap = max(lessons - simd.load(row + SERVED_SEEN * FLOAT_BYTES), 0.0)
    return known + (prior - known) * regained_after(gap, simd.load(row + SERVED_STRETCH * FLOAT_BYTES))
