"""The conversion model's sums, and its update from one span of one click.

A click converts within the window with a chance p, which a factorization machine gives. If it does, its delay has a
hazard that is constant within each span: a learned one for that span, times a speed that the click's IDs give. So what
happens in the first spans says both how many will convert, and how many of them are still to come.
"""

import math

import numpy as np

from model.conversions.slots import BAG_SLOTS
from model.kernels import simd
from model.kernels.compiling import kernel, part
from model.kernels.simd import FLOAT_BYTES, address_of
from model.serving.rows import REMOVED

FACTORS = 4
# A row has its factors and its weight in the logit, which servers read; its weight in the speed; and Adagrad's sums.
LINEAR, SPEED, FACTOR_SUM, LINEAR_SUM, SPEED_SUM = range(FACTORS, FACTORS + 5)
SERVED_WIDTH, WIDTH = SPEED, SPEED_SUM + 1
# Places in `rates`.
LINEAR_RATE, SPEED_RATE, FACTOR_RATE, COMMON_RATE, DAMPING, FACTOR_DAMPING, MEMORY = range(7)
# The common weights are the bias and then the logarithm of each span's hazard. Row 1 has their sums.
BIAS = 0
_MAX_LOGIT, _MAX_LOG_SPEED, _MAX_SLOPE = 15.0, 8.0, 5.0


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
    return 1 / (1 + math.exp(-min(max(logit, -_MAX_LOGIT), _MAX_LOGIT)))


@kernel
def score(keys: np.ndarray, plain: int, addresses: np.ndarray, bias: float) -> np.ndarray:
    """A key with no row adds nothing."""
    cvr, weights, sums = np.empty(len(keys), np.float32), np.ones(keys.shape[1], np.float32), np.empty(FACTORS)
    for event in range(len(keys)):
        _weigh(keys[event], plain, weights)
        cvr[event] = _chance(addresses[event], weights, bias, sums)
    return cvr


@part
def _slopes(p: float, before: float, after: float, whole: float, converted: bool) -> tuple[float, ...]:
    """For a click that had not converted at a span's start, given the summed hazard to there, to its end and in all.

    Returns its chance of converting in the span, and the loss's slopes in the logit of p and in those three.
    """
    inside = -math.expm1(-whole)
    earlier, by_end = -math.expm1(-before) / inside, -math.expm1(-after) / inside  # shares of those who convert
    in_earlier, in_by_end = -p / (1 - p * earlier), 0.0 if converted else p / (1 - p * by_end)
    in_logit = (1 - p) * (in_earlier * earlier + in_by_end * by_end - converted)
    in_before, in_after = in_earlier * math.exp(-before) / inside, in_by_end * math.exp(-after) / inside
    in_whole = (converted - in_earlier * earlier - in_by_end * by_end) / math.expm1(min(whole, 700.0))
    if converted:
        within = 1 / math.expm1(min(max(after - before, 1e-12), 700.0))
        in_before, in_after = in_before + 1 + within, -within
    return p * (by_end - earlier) / (1 - p * earlier), in_logit, in_before, in_after, in_whole


@part
def _step(numbers: np.ndarray, at: int, sum_at: int, slope: float, rate: float, rates: np.ndarray) -> None:
    numbers[sum_at] = rates[MEMORY] * numbers[sum_at] + slope * slope
    numbers[at] -= rate * slope / (math.sqrt(numbers[sum_at]) + rates[DAMPING])


@part
def _step_factors(row: np.ndarray, weight: float, sums: np.ndarray, slope: float, rates: np.ndarray) -> None:
    squares = 0.0
    for at in range(FACTORS):
        squares += (sums[at] - weight * row[at]) ** 2
    row[FACTOR_SUM] = rates[MEMORY] * row[FACTOR_SUM] + slope * slope * squares / FACTORS
    step = rates[FACTOR_RATE] * slope / (math.sqrt(row[FACTOR_SUM]) + rates[FACTOR_DAMPING])
    for at in range(FACTORS):
        row[at] -= step * (sums[at] - weight * row[at])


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
    rates: np.ndarray,
) -> np.ndarray:
    """One step for each lesson, in order. Returns the chances of converting in the spans, from before each step."""
    chances, weights, sums = np.empty(len(keys)), np.ones(keys.shape[1], np.float32), np.empty(FACTORS)
    count = common.shape[1] - 1
    addresses, hazards, flat = np.empty(keys.shape[1], np.uint64), np.empty(count), common.reshape(-1)
    for lesson in range(len(keys)):
        _weigh(keys[lesson], plain, weights)
        log_speed, span = 0.0, spans[lesson]
        for slot, row in enumerate(rows[lesson]):
            simd.prefetch(address_of(table) + rows[min(lesson + 1, len(keys) - 1), slot] * WIDTH * FLOAT_BYTES)
            addresses[slot] = address_of(table) + row * WIDTH * FLOAT_BYTES
            log_speed += weights[slot] * table[row, SPEED]
        log_speed = min(max(log_speed, -_MAX_LOG_SPEED), _MAX_LOG_SPEED)
        before = after = whole = 0.0
        for at in range(count):
            hazards[at] = math.exp(common[0, 1 + at] + log_speed)
            before, after, whole = (
                before + hazards[at] * (at < span),
                after + hazards[at] * (at <= span),
                whole + hazards[at],
            )
        p = _chance(addresses, weights, common[0, BIAS], sums)
        chances[lesson], in_logit, in_before, in_after, in_whole = _slopes(p, before, after, whole, converted[lesson])

        in_speed = min(max(in_before * before + in_after * after + in_whole * whole, -_MAX_SLOPE), _MAX_SLOPE)
        in_logit, in_speed = importance[lesson] * in_logit, importance[lesson] * in_speed
        _step(flat, BIAS, count + 1 + BIAS, in_logit, rates[COMMON_RATE], rates)
        for at in range(count):
            slope = hazards[at] * (in_before * (at < span) + in_after * (at <= span) + in_whole)
            slope = importance[lesson] * min(max(slope, -_MAX_SLOPE), _MAX_SLOPE)
            _step(flat, 1 + at, count + 2 + at, slope, rates[COMMON_RATE], rates)
        for slot, row in enumerate(rows[lesson]):
            if row and weights[slot]:  # row 0 stands for the keys that found no room, and stays zero
                _step_factors(table[row], weights[slot], sums, weights[slot] * in_logit, rates)
                _step(table[row], LINEAR, LINEAR_SUM, weights[slot] * in_logit, rates[LINEAR_RATE], rates)
                _step(table[row], SPEED, SPEED_SUM, weights[slot] * in_speed, rates[SPEED_RATE], rates)
    return chances
