"""Turns cells of text into keys and numbers. A cell that is out of the ordinary is marked odd and left to Python."""

import math

import numpy as np
from numba import uint64

from model.encoding import spans, values
from model.encoding.keys import NEGATIVE_BUCKETS, SCALED_BUCKET, ZERO_BUCKET
from model.encoding.xxh64 import hash_bytes, hash_integer, little_endian
from model.kernels.compiling import kernel, part

# A column's rule is a row in each of two tables. It points to its bucket edges, and to the keys of a missing bag.
KIND, FIRST_EDGE, LAST_EDGE, FIRST_MISSING, LAST_MISSING, IS_ALWAYS_ODD, IS_ODD_IF_MISSING = range(7)
SEED, MISSING_KEY, FALSE_KEY, TRUE_KEY = range(7, 11)
LOW, HIGH, MISSING_NUMBER = range(3)

MINUS, POINT, ZERO, NINE, SPACE, BAR = b"-.09 |"
SQUARE, CURLY, ROUND = b"[{("
_TRUE, _FALSE, _NA, _NAN, _NULL = (
    int.from_bytes(word, "little") for word in (b"true", b"false", b"na", b"nan", b"null")
)
_EXACT = np.uint64(1 << 53)  # a float64 holds every integer up to here

_in_seconds = part(values.in_seconds)


@part
def byte_at(data: np.ndarray, at: int) -> int:
    return int(np.int64(data[uint64(at)]))  # an unsigned index is not tested for counting from the end


@part
def _lower_word(data: np.ndarray, start: int, end: int) -> int:
    """Two to five letters as one number, in lower case. No other byte becomes a letter."""
    if not 2 <= end - start <= 5 or byte_at(data, start) <= NINE:
        return 0
    return int(np.int64(little_endian(data, start, end - start))) | 0x2020202020 >> 8 * (5 - end + start)


@part
def _is_space(data: np.ndarray, at: int, size: int) -> bool:
    """Whether these bytes are the UTF-8 of one of values.SPACES."""
    code = 0
    for place in range(at, at + size):
        code = code << 8 | byte_at(data, place)
    if size < 3:
        return code == 0xC2A0 if size == 2 else code == SPACE or 9 <= code <= 13
    return 0xE28080 <= code <= 0xE2808B or code == 0xE280AF or code == 0xE2819F or code == 0xE38080 or code == 0xEFBBBF


@part
def _trimmed(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    size = 1
    while size <= min(3, end - start):
        if _is_space(data, start, size):
            start, size = start + size, 1
        elif _is_space(data, end - size, size):
            end, size = end - size, 1
        else:
            size += 1
    return start, end


@part
def _spelled(data: np.ndarray, start: int, end: int, spelling: int) -> tuple[int, int]:
    """The part of a text that names its category: with no spaces around it, and no zeros after a whole number."""
    if (
        start < end
        and spelling > 1
        and not (SPACE < byte_at(data, start) < 128 and SPACE < byte_at(data, end - 1) < 128)
    ):
        start, end = _trimmed(data, start, end)
    point = end - 1
    while point > start and byte_at(data, point) == ZERO and (spelling > 1 or point == end - 1):
        point -= 1
    if point == end - 1 or byte_at(data, point) != POINT:
        return start, end
    digits = start + (byte_at(data, start) == MINUS)
    for at in range(digits, point):
        if not ZERO <= byte_at(data, at) <= NINE:
            return start, end
    return start, point if digits < point else end


@part
def _category_key(data: np.ndarray, start: int, end: int, rules: np.ndarray, column: int, spelling: int) -> np.uint64:
    if spelling > 1 and 4 <= end - start <= 5:
        word = _lower_word(data, start, end)
        if word in (_TRUE, _FALSE):
            return uint64(rules[column, TRUE_KEY if word == _TRUE else FALSE_KEY])
    return hash_bytes(data, start, end, uint64(rules[column, SEED]))


@part
def _plain_decimal(data: np.ndarray, start: int, end: int) -> float:
    """NaN unless one conversion of an integer, or one division of two exact floats, rounds as float() does."""
    negative = byte_at(data, start) == MINUS
    whole, digits, divisor, fraction = uint64(0), 0, 1.0, False
    for at in range(start + negative, end):
        byte = byte_at(data, at)
        if ZERO <= byte <= NINE and digits < 19:
            whole, digits = whole * uint64(10) + uint64(byte - ZERO), digits + 1
            divisor *= 10.0 if fraction else 1.0
        elif byte == POINT and not fraction:
            fraction = True
        else:
            return math.nan
    if not digits or (fraction and whole > _EXACT):
        return math.nan
    return (-float(whole) if negative else float(whole)) / divisor


@part
def _bucket(number: float, edges: np.ndarray, first: int, last: int) -> int:
    if first < last:
        bucket = 0
        for edge in range(first, last):
            bucket += edges[edge] <= number
        return bucket
    if number == 0:
        return ZERO_BUCKET
    return math.floor(2 * math.log(abs(number))) + (NEGATIVE_BUCKETS if number < 0 else 0)


@kernel
def read_cells(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    rules: np.ndarray,
    ranges: np.ndarray,
    edges: np.ndarray,
    spelling: int,
    keys: np.ndarray,
    numbers: np.ndarray,
    odd: np.ndarray,
) -> None:
    """Writes each cell's key and number, [rows, columns], and narrows a carried text's bounds to its spelling."""
    rows, width = keys.shape
    for first_row in range(0, rows, 64):  # a column at a time keeps the branches predictable, and 64 rows in the cache
        for column in range(width):
            kind, seed = rules[column, KIND], uint64(rules[column, SEED])
            for row in range(first_row, min(first_row + 64, rows) if kind != spans.BAG else 0):
                cell = uint64(row * width + column)
                form, start, end = forms[cell], bounds[cell, 0], bounds[cell, 1]
                key, number, is_odd = uint64(0), math.nan, False
                is_missing = form == spans.NOWHERE or (form <= spans.TOKEN and start == end)
                if is_missing:
                    pass
                elif kind == spans.CATEGORY or kind == spans.CARRIED:
                    is_odd = form > spans.TOKEN
                    if not is_odd:
                        start, end = _spelled(data, start, end, spelling)
                        is_missing = start == end
                        key = _category_key(data, start, end, rules, column, spelling)
                        if kind == spans.CARRIED:
                            bounds[cell, 0], bounds[cell, 1] = start, end
                            is_odd = key == uint64(rules[column, TRUE_KEY]) or key == uint64(rules[column, FALSE_KEY])
                else:
                    if form == spans.FLOAT:
                        number = np.int64(start).view(np.float64)
                    elif form <= spans.ODD_TOKEN:
                        number = _plain_decimal(data, start, end)
                        word = _lower_word(data, start, end) if form <= spans.TOKEN else 0
                        number = 1.0 if word == _TRUE else 0.0 if word == _FALSE else number
                        is_missing = word in (_NA, _NAN, _NULL)
                    if rules[column, IS_ALWAYS_ODD] or not ranges[column, LOW] <= number <= ranges[column, HIGH]:
                        is_odd = True
                    elif kind == spans.BUCKETED:
                        bucket = _bucket(number, edges, rules[column, FIRST_EDGE], rules[column, LAST_EDGE])
                        key = hash_integer(bucket, seed)
                    elif kind == spans.SCALED:
                        key = hash_integer(np.int64(SCALED_BUCKET), seed)
                    elif kind == spans.LABEL:
                        is_odd, number = number != np.floor(number), 1.0 if number > 0 else 0.0
                    elif kind == spans.TIME:
                        number = _in_seconds(number)
                if is_missing:
                    key, number = uint64(rules[column, MISSING_KEY]), ranges[column, MISSING_NUMBER]
                    is_odd = rules[column, IS_ODD_IF_MISSING] != 0
                keys[uint64(row), uint64(column)], numbers[uint64(row), uint64(column)] = key, number
                odd[cell] = is_odd


@kernel
def count_members(
    data: np.ndarray, forms: np.ndarray, bounds: np.ndarray, members: np.ndarray, cells: np.ndarray, least: int
) -> tuple[int, int]:
    """The most keys that these multi-valued cells can give: in all, and in the largest."""
    total = largest = 0
    for cell in cells:
        count = least
        if forms[cell] == spans.LIST:
            member = bounds[cell, 0]
            while member != spans.END:
                member, count = members[member, 2], count + 1
        elif forms[cell] == spans.TEXT:
            for at in range(bounds[cell, 0], bounds[cell, 1]):
                count += byte_at(data, at) == BAR
        total, largest = total + count, max(largest, count)
    return total, largest


@part
def _may_be_written_list(data: np.ndarray, start: int, end: int) -> bool:
    start, end = _trimmed(data, start, end)
    if end - start < 2:
        return False
    first = byte_at(data, start)
    return first in (SQUARE, CURLY, ROUND) or byte_at(data, start + 1) == ROUND


@kernel
def read_bags(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    cells: np.ndarray,
    rules: np.ndarray,
    missing_bags: np.ndarray,
    spelling: int,
    seen: np.ndarray,
    salt: np.uint64,
    sizes: np.ndarray,
    keys: np.ndarray,
) -> int:
    """Writes the distinct keys of each multi-valued cell, and returns their count. An odd cell has a size of 0.

    `seen` is a hash table of places in `keys`, all negative at first. Those before a cell's first key count as free.
    """
    used = 0
    for bag in range(len(cells)):
        cell, first = cells[bag], used
        column, form, at, last = cell % len(rules), forms[cell], bounds[cell, 0], bounds[cell, 1]
        is_text = spans.NOWHERE < form <= spans.TOKEN
        is_odd = _may_be_written_list(data, at, last) and spelling > 1 if is_text else form not in (0, spans.LIST)
        while not is_odd and (at < last if is_text else form == spans.LIST and at != spans.END):
            if is_text:
                start = end = at
                while end < last and byte_at(data, end) != BAR:
                    end += 1
                at = end + 1
            else:
                start, end, at = members[at, 0], members[at, 1], members[at, 2]
            start, end = _spelled(data, start, end, spelling)
            if start < end:
                key = _category_key(data, start, end, rules, column, spelling)
                slot = np.int64(key * salt >> uint64(32)) & len(seen) - 1
                while seen[slot] >= first and keys[seen[slot]] != key:
                    slot = slot + 1 & len(seen) - 1
                if seen[slot] < first:
                    keys[used], seen[slot], used = key, used, used + 1
        if used == first and not is_odd:
            for missing in range(rules[column, FIRST_MISSING], rules[column, LAST_MISSING]):
                keys[used], used = missing_bags[missing], used + 1
        sizes[bag] = used - first
    return used
