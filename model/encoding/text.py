"""Turns cells of text into keys and numbers. A cell that is out of the ordinary is marked odd and left to Python."""

import math

import numpy as np

from model.encoding.keys import NEGATIVE_BUCKETS, SCALED_BUCKET, ZERO_BUCKET
from model.encoding.values import MILLISECONDS_FROM
from model.encoding.xxh64 import hash_bytes, hash_integer
from model.kernels.compiling import kernel, part

CATEGORY, BUCKETED, SCALED, NUMBER, LABEL, TIME, BAG, CARRIED = range(8)

# How to read one column. Its bucket edges are edges[first_edge:last_edge].
RULE = np.dtype(
    [("kind", "i8"), ("seed", "u8"), ("low", "f8"), ("high", "f8"), ("first_edge", "i8"), ("last_edge", "i8")]
)

QUOTE, BACKSLASH, COMMA, MINUS, POINT, ZERO, NINE, N = b'"\\,-.09n'
OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT = b"[]{}"


@kernel
def nesting_depth(json: bytes) -> int:
    depth = deepest = 0
    quoted = escaped = False
    for byte in json:
        if quoted:
            quoted = escaped or byte != QUOTE
            escaped = byte == BACKSLASH and not escaped
        else:
            quoted = byte == QUOTE
            depth += (byte == OPEN_LIST) + (byte == OPEN_OBJECT) - (byte == CLOSE_LIST) - (byte == CLOSE_OBJECT)
            deepest = max(deepest, depth)
    return deepest


@kernel
def split_list(json: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The starts, ends and oddness of the members of a JSON list that msgspec wrote, and how many are null."""
    starts, ends, odd = np.empty(count, np.int64), np.empty(count, np.int64), np.zeros(count, np.bool_)
    nulls = 0
    at = 1
    for cell in range(count):
        start, first, depth = at, json[at], 0
        while depth or not (json[at] == COMMA or json[at] == CLOSE_LIST):
            byte = json[at]
            at += 1
            if byte == QUOTE:
                while json[at] != QUOTE:
                    if json[at] == BACKSLASH:
                        odd[cell] = True
                        at += 1
                    at += 1
                at += 1
            elif byte > NINE:  # a bracket, an exponent, or a letter of true, false or null
                depth += (byte == OPEN_LIST) + (byte == OPEN_OBJECT) - (byte == CLOSE_LIST) - (byte == CLOSE_OBJECT)
                odd[cell] = first != N
        end = at
        at += 1
        if first == QUOTE:
            start, end = start + 1, end - 1
        elif first == N:
            end = start
            nulls += 1
        elif end - start > 6 and json[start + (first == MINUS)] == ZERO and json[start + 4] == ZERO:
            odd[cell] = True  # Python spells a tiny float with an exponent, and msgspec may not
        starts[cell], ends[cell] = start, end
    return starts, ends, odd, nulls


@part
def _without_point_zero(data: np.ndarray, start: int, end: int) -> int:
    if end - start < 3 or data[end - 2] != POINT or data[end - 1] != ZERO:
        return end
    digits = start + (data[start] == MINUS)
    for at in range(digits, end - 2):
        if not ZERO <= data[at] <= NINE:
            return end
    return end - 2 if digits < end - 2 else end


@part
def _plain_decimal(data: np.ndarray, start: int, end: int) -> float:
    """NaN unless it has at most 15 digits: then one division of two exact floats rounds as float() does."""
    negative = data[start] == MINUS
    whole, digits, divisor, fraction = 0, 0, 1.0, False
    for at in range(start + negative, end):
        if ZERO <= data[at] <= NINE and digits < 15:
            whole, digits = whole * 10 + (data[at] - ZERO), digits + 1
            divisor *= 10.0 if fraction else 1.0
        elif data[at] == POINT and not fraction:
            fraction = True
        else:
            return math.nan
    return (-whole if negative else whole) / divisor if digits else math.nan


@kernel
def read_cells(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    odd: np.ndarray,
    rules: np.ndarray,
    edges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The key and the number of each cell. Cells run row by row, with one rule for each column."""
    keys, numbers = np.zeros(len(starts), np.uint64), np.full(len(starts), np.nan)
    column = -1
    for cell in range(len(starts)):
        column = column + 1 if column + 1 < len(rules) else 0
        rule, start, end = rules[column], starts[cell], ends[cell]
        kind, seed = rule["kind"], rule["seed"]
        if odd[cell] or kind >= BAG or (kind == LABEL and start == end):
            odd[cell] = True
        elif kind == CATEGORY or start == end:
            keys[cell] = hash_bytes(data, start, _without_point_zero(data, start, end), seed)
        else:
            number = _plain_decimal(data, start, end)
            if not rule["low"] <= number <= rule["high"]:
                odd[cell] = True
            elif kind == BUCKETED:
                if rule["first_edge"] < rule["last_edge"]:
                    bucket = 0
                    for edge in range(rule["first_edge"], rule["last_edge"]):
                        bucket += edges[edge] <= number
                elif number == 0:
                    bucket = ZERO_BUCKET
                else:
                    bucket = math.floor(2 * math.log(abs(number))) + (NEGATIVE_BUCKETS if number < 0 else 0)
                keys[cell] = hash_integer(bucket, seed)
            elif kind == SCALED:
                keys[cell] = hash_integer(SCALED_BUCKET, seed)
            elif kind == LABEL:
                odd[cell] = number != math.floor(number)
                number = max(number, 0.0)
            elif kind == TIME and number >= MILLISECONDS_FROM:
                number /= 1000
            numbers[cell] = number
    return keys, numbers
