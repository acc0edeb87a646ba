"""The conversion model's sums, and its update from one span of one click.

A click converts within the window with a chance p, which a factorization machine gives. If it does, its delay has a
hazard that is constant within each span: a learned one for that span, times a speed that the click's IDs give. So what
happens in the first spans says both how many will convert, and how many of them are still to come.

The update is an extended Kalman filter's. An ID's two weights, in the logit and in the speed, share one matrix, and so
do the common weights. The factors take Adagrad's steps.
"""

import math

import numpy as np

from onnstream.model.conversions.slots import BAG_SLOTS
from onnstream.model.conversions.weights import (
    BIAS,
    EVIDENCE,
    EXPECTED_BOTH,
    EXPECTED_LINEAR,
    EXPECTED_SPEED,
    FACTOR_SUM,
    FACTORS,
    LESSONS,
    LEVEL_LINEAR,
    LEVEL_SPEED,
    LINEAR,
    MEMORY,
    ON_BOTH,
    ON_LINEAR,
    ON_SPEED,
    SPEED,
    STRETCH,
    SURPRISE,
    WIDTH,
)
from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import inlined_part, kernel, part
from onnstream.model.kernels.simd import FLOAT_BYTES, address_of
from onnstream.model.serving.rows import REMOVED

# An ID's prior variance in the logit: what all fields share, and the most that its own and its field's effects add.
_SHARED_PRIOR, _MOST_SHOWN = 1.5, 1.0
_SPEED_SCALE = 0.5  # a variance or a square in the speed counts for so much
_YOUNG_LESSONS, _FIELD_LESSONS = 150, 5000
# A conversion counts for less than it says, since its slopes were taken at weights that were still wrong.
_TRUST, _COMMON_TRUST = 0.8, 0.45
_GIVEN_BACK = 0.9
_BIAS_DRIFT, _HAZARD_DRIFT, _MOST_DRIFT = 1e-7, 1e-6, 0.1  # variances, for each conversion
# A surprise fades over so many conversions. Past so many deviations, all but so much information is dropped.
_RECENT, _ID_ALARM, _BIAS_ALARM, _KEPT = 150, 3.75, 5.3, 40
_CONSTANT = 0.95  # an ID with this share of all conversions is as good as the bias
_FACTOR_RATE, _FACTOR_DAMPING, _FACTOR_MEMORY = 0.03, 0.1, 1 - 1e-6
MAX_LOGIT, _MAX_LOG_SPEED, _MAX_SLOPE, _MAX_ODDS = 15.0, 15.0, 5.0, 10.0

Pair = tuple[float, float]  # for the logit, and for the speed


@part
def _weigh(keys: np.ndarray, plain: int, weights: np.ndarray) -> None:
    """A list's members share a weight of one."""
    for first in range(plain, len(keys), BAG_SLOTS):
        members = 0
        for slot in range(first, first + BAG_SLOTS):
            members += keys[slot] != 0
        for slot in range(first, first + BAG_SLOTS):
            weights[slot] = (keys[slot] != 0) / max(members, 1)


@part
def _chance(addresses: np.ndarray, weights: np.ndarray, bias: float, sums: np.ndarray) -> float:
    """Leaves the sum of the factors in `sums`."""
    linear = squares = a = b = c = d = np.float32(0)
    for slot in range(len(addresses)):
        if addresses[slot] > REMOVED:
            row, weight = np.int64(addresses[slot]), weights[slot]
            w, x = weight * simd.load(row), weight * simd.load(row + FLOAT_BYTES)
            y, z = weight * simd.load(row + 2 * FLOAT_BYTES), weight * simd.load(row + 3 * FLOAT_BYTES)
            a, b, c, d, squares = a + w, b + x, c + y, d + z, squares + (w * w + x * x + (y * y + z * z))
            linear += weight * simd.load(row + LINEAR * FLOAT_BYTES)
    sums[0], sums[1], sums[2], sums[3] = a, b, c, d
    logit = bias + float(linear + 0.5 * (a * a + b * b + c * c + d * d - squares))
    return 1 / (1 + math.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT)))


@kernel
def score(keys: np.ndarray, plain: int, addresses: np.ndarray, bias: float) -> np.ndarray:
    """A key with no row adds nothing."""
    cvr, weights, sums = np.empty(len(keys), np.float32), np.ones(keys.shape[1], np.float32), np.empty(FACTORS)
    for event in range(len(keys)):
        _weigh(keys[event], plain, weights)
        cvr[event] = _chance(addresses[event], weights, bias, sums)
    return cvr


@part
def _speed(log_speed: float) -> float:
    return math.exp(min(max(log_speed, -_MAX_LOG_SPEED), _MAX_LOG_SPEED))


@kernel
def shares_by_span(keys: np.ndarray, plain: int, log_speeds: np.ndarray, hazards: np.ndarray) -> np.ndarray:
    """Of each click's chance of converting, from each of its keys' weights in the speed."""
    shares, weights = np.empty((len(keys), len(hazards))), np.ones(keys.shape[1], np.float32)
    for click in range(len(keys)):
        _weigh(keys[click], plain, weights)
        log_speed, lasts, inside = 0.0, 1.0, 0.0
        for slot in range(len(weights)):
            log_speed += weights[slot] * log_speeds[click, slot]
        speed = _speed(log_speed)
        for span in range(len(hazards)):
            shares[click, span] = share = -lasts * math.expm1(-speed * hazards[span])
            lasts, inside = max(lasts - share, 0.0), inside + share
        for span in range(len(hazards)):
            shares[click, span] /= inside
    return shares


@part
def _slopes(p: float, log_speed: float, log_hazards: np.ndarray, span: int, slopes: np.ndarray) -> tuple[float, ...]:
    """A click's chance of converting in a span if it has not before, its logarithm's slope in the speed, and the share
    to which that was cut. Leaves the slopes in the common weights in `slopes`. That in the bias is that in the logit.
    """
    before, later, speed = 0.0, 0.0, _speed(log_speed)
    for at in range(len(log_hazards)):
        slopes[1 + at] = hazard = speed * math.exp(log_hazards[at])
        before, later = before + hazard * (at < span), later + hazard * (at > span)
    within = max(slopes[1 + span], 1e-30)
    inside, lasts, ends = -math.expm1(-before - within - later), math.exp(-before), -math.expm1(-within)
    waits = 1 - p * min(-math.expm1(-before) / inside, 1.0)
    in_later = (inside - 1) / inside / waits
    in_before, in_within = in_later + p * lasts / inside / waits - 1, in_later + (1 - ends) / ends
    in_speed = in_before * before + in_within * within + in_later * later
    shrink = _MAX_SLOPE / max(abs(in_speed), _MAX_SLOPE)  # or one very late conversion would outweigh many
    slopes[BIAS] = (1 - p) / waits
    for at in range(len(log_hazards)):
        slopes[1 + at] *= shrink * (in_before if at < span else in_within if at == span else in_later)
    return p * lasts * ends / inside / waits, shrink * in_speed, shrink


@inlined_part
def _covariance_times(row: np.ndarray, prior: Pair, vector: Pair) -> Pair:
    """The covariance is the inverse of the row's information plus that of the prior's variances."""
    linear, speed = prior[0] * vector[0], prior[1] * vector[1]
    a, b = 1 + prior[0] * row[ON_LINEAR], prior[0] * row[ON_BOTH]
    c, d = prior[1] * row[ON_BOTH], 1 + prior[1] * row[ON_SPEED]
    inverse = 1 / max(a * d - b * c, 1.0)
    return inverse * (d * linear - b * speed), inverse * (a * speed - c * linear)


@inlined_part
def filter_prior(lessons: float, shown: float, fields: int) -> float:
    """Wider where the ID or others of its field have shown an effect, and narrow for one that may never come again."""
    return (_SHARED_PRIOR / fields + min(shown, _MOST_SHOWN)) * (lessons / (lessons + _YOUNG_LESSONS))


@inlined_part
def _prior(row: np.ndarray, field_squares: np.ndarray, field: int) -> Pair:
    square = row[LINEAR] ** 2 + _SPEED_SCALE * row[SPEED] ** 2
    field_squares[field] += (square - field_squares[field]) * (1 / _FIELD_LESSONS)
    variance = filter_prior(row[LESSONS], square + field_squares[field], len(field_squares))
    return variance, _SPEED_SCALE * variance


@inlined_part
def _give_back(row: np.ndarray, prior: Pair, level: np.ndarray) -> None:
    """Every field learns what all clicks have in common, which would move a score once for each of them.

    `level` is a row that learns just that. So an ID moves against it, as far as its weights rest on lessons.
    """
    now = np.float32(level[LINEAR]), np.float32(level[SPEED])
    linear, speed = now[0] - row[LEVEL_LINEAR], now[1] - row[LEVEL_SPEED]
    row[LEVEL_LINEAR], row[LEVEL_SPEED] = now
    pull = row[ON_LINEAR] * linear + row[ON_BOTH] * speed, row[ON_BOTH] * linear + row[ON_SPEED] * speed
    _move(row, _covariance_times(row, prior, pull), -_GIVEN_BACK)


@inlined_part
def _move(row: np.ndarray, gain: Pair, step: float) -> None:
    row[LINEAR] += step * gain[0]
    row[SPEED] += step * gain[1]


@inlined_part
def _forget(row: np.ndarray, kept: float) -> None:
    for at in (ON_LINEAR, ON_BOTH, ON_SPEED, EXPECTED_LINEAR, EXPECTED_BOTH, EXPECTED_SPEED, STRETCH):
        row[at] *= kept


@inlined_part
def _note_conversion(row: np.ndarray, slopes: Pair, information: float) -> None:
    """Only conversions add information, so a rate that was guessed far too high leaves no false certainty."""
    row[ON_LINEAR] += information * slopes[0] * slopes[0]
    row[ON_BOTH] += information * slopes[0] * slopes[1]
    row[ON_SPEED] += information * slopes[1] * slopes[1]
    row[EVIDENCE] += 1


@inlined_part
def _note_expected(row: np.ndarray, slopes: Pair, information: float) -> None:
    """Whatever the outcome. Only the spread reads it."""
    row[EXPECTED_LINEAR] += information * (slopes[0] * slopes[0])
    row[EXPECTED_BOTH] += information * (slopes[0] * slopes[1])
    row[EXPECTED_SPEED] += information * (slopes[1] * slopes[1])


@part
def _narrow(covariance: np.ndarray, gains: np.ndarray, variance: float, information: float) -> None:
    share = information / (1 + information * variance)
    for at in range(len(gains)):
        for other in range(len(gains)):
            covariance[at, other] -= share * (gains[at] * gains[other])
        if covariance[at, at] < _MOST_DRIFT:
            covariance[at, at] += _BIAS_DRIFT if at == BIAS else _HAZARD_DRIFT


@inlined_part
def _alarming(row: np.ndarray, surprise: float, fade: float, alarm: float) -> float:
    """Takes the row's surprise away and returns it, once that is too great for chance."""
    row[SURPRISE] = total = fade * row[SURPRISE] + surprise
    if total**2 < alarm**2 * _RECENT / 2:
        return 0.0
    row[SURPRISE] = 0
    return total


@inlined_part
def _step_factors(row: np.ndarray, weight: float, sums: np.ndarray, slope: float, rate: float) -> None:
    squares = 0.0
    for at in range(FACTORS):
        squares += (sums[at] - weight * row[at]) ** 2
    row[FACTOR_SUM] = _FACTOR_MEMORY * row[FACTOR_SUM] + slope * slope * squares / FACTORS
    step = rate * slope / (math.sqrt(row[FACTOR_SUM]) + _FACTOR_DAMPING)
    for at in range(FACTORS):
        row[at] -= step * (sums[at] - weight * row[at])


@part
def _relative(importance: float, converted: bool, usual: np.ndarray) -> float:
    """To the mean of the last thousand conversions, so that the unit of the events' weights changes nothing."""
    counts = 1e-3 + converted
    usual[0] += counts * (1 - usual[0] / 1000)
    usual[1] += counts * (importance - usual[1]) / usual[0]
    return importance / max(usual[1], 1e-30)


@kernel
def learn(
    keys: np.ndarray,
    plain: int,
    rows: np.ndarray,
    spans: np.ndarray,
    converted: np.ndarray,
    importance: np.ndarray,
    table: np.ndarray,
    common: np.ndarray,
    level: np.ndarray,
    field_squares: np.ndarray,
    usual_importance: np.ndarray,
) -> np.ndarray:
    """One step for each lesson, in order. Returns the chances of converting in the spans, from before each step."""
    slots, size, fields = keys.shape[1], common.shape[1], len(field_squares)
    chances, weights, sums = np.empty(len(keys)), np.ones(slots, np.float32), np.empty(FACTORS)
    addresses, gains = np.empty(slots, np.uint64), np.empty((slots, 2))
    log_hazards, covariance, common_slopes, common_gains = common[0, 1:], common[1:], np.empty(size), np.empty(size)
    for lesson in range(len(keys)):
        _weigh(keys[lesson], plain, weights)
        log_speed, did = 0.0, converted[lesson]
        for slot in range(slots):
            coming = address_of(table) + rows[min(lesson + 1, len(keys) - 1), slot] * WIDTH * FLOAT_BYTES
            simd.prefetch(coming)
            simd.prefetch(coming + (WIDTH - 1) * FLOAT_BYTES)
            addresses[slot] = address_of(table) + rows[lesson, slot] * WIDTH * FLOAT_BYTES
            log_speed += weights[slot] * table[rows[lesson, slot], SPEED]
        p = _chance(addresses, weights, common[0, BIAS], sums)
        chance, in_speed, shrink = _slopes(p, log_speed, log_hazards, spans[lesson], common_slopes)
        chances[lesson], slopes = chance, (common_slopes[BIAS], in_speed)

        variance = 1e-12  # of the chance's logarithm
        for at in range(size):
            gain = 0.0
            for other in range(size):
                gain += covariance[at, other] * common_slopes[other]
            common_gains[at], variance = gain, variance + gain * common_slopes[at]
        common_variance, one_conversion = variance, 1 / (level[EVIDENCE] + 1)
        for slot in range(slots):
            if rows[lesson, slot] and weights[slot]:  # row 0 stands for the keys that found no room, and stays zero
                row, weight = table[rows[lesson, slot]], weights[slot]
                row[LESSONS] += 1
                field = slot if slot < plain else plain + (slot - plain) // BAG_SLOTS
                prior = _prior(row, field_squares, min(field, fields - 1))  # a click may outlast a field
                _give_back(row, prior, level)
                gains[slot, 0], gains[slot, 1] = _covariance_times(row, prior, (weight * slopes[0], weight * slopes[1]))
                own = weight * (gains[slot, 0] * slopes[0] + gains[slot, 1] * slopes[1])
                variance += own * max(1 - _GIVEN_BACK * row[EVIDENCE] * one_conversion, 0.0)

        counts, odds = _relative(importance[lesson], did, usual_importance), chance / max(1 - chance, 1 / _MAX_ODDS)
        # Damped alike whatever the outcome, or the doubt about rare IDs would lower all scores.
        step = counts * (1.0 if did else -odds) / (1 + counts * variance * (0.5 + odds))
        # A conversion far later than was thought possible is a reason for doubt, and adds no certainty.
        information, surprise = counts * (1 + odds) * shrink**2, counts * (did - chance)
        fade = max(1 - counts * counts * chance / _RECENT, 0.0)
        for at in range(size):
            common[0, at] += step * common_gains[at]
        _move(level, _covariance_times(level, (1.0, 1.0), slopes), step)
        if did:
            _note_conversion(level, slopes, _TRUST * information)
            _narrow(covariance, common_gains, common_variance, _COMMON_TRUST * information)
        if _alarming(level, surprise, fade, _BIAS_ALARM) and covariance[BIAS, BIAS] < _MOST_DRIFT:
            covariance[BIAS, BIAS] += 1 / _KEPT
        in_logit = counts * slopes[0] * (-1.0 if did else odds)
        for slot in range(slots):
            if rows[lesson, slot] and weights[slot]:
                row, weight = table[rows[lesson, slot]], weights[slot]
                share = min(row[EVIDENCE] * one_conversion, 1.0)
                _move(row, (gains[slot, 0], gains[slot, 1]), step)
                _step_factors(row, weight, sums, weight * in_logit, _FACTOR_RATE / math.sqrt(fields))
                _note_expected(row, slopes, weight * weight * counts * odds)
                stepped = _alarming(row, surprise, fade, _ID_ALARM)
                if stepped and share < _CONSTANT:
                    _forget(row, _KEPT / (_KEPT + row[ON_LINEAR]))
                    level[SURPRISE] -= share * stepped  # this ID explains so much, and others' scores should stay
                if did:
                    _forget(row, 1 - (1 - share) / MEMORY)
                    _note_conversion(row, slopes, _TRUST * weight * information)
    return chances
