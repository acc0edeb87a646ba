"""Puts a value that a walk has found into the cells that want it, spelled as `spelling` does."""

import numpy as np
from numba import int64, uint64

from onnstream.model.encoding import spans
from onnstream.model.kernels.compiling import inlined_part, part
from onnstream.stream.formats.binary.plan import COLUMN, END_LEAF, FIRST_LEAF, IS_MEMBER, NUMBERS, TAKEN_AS, TIMES

# What a value's two numbers are.
(
    SPAN,  # start and end
    BOOLEAN,
    SIGNED,
    UNSIGNED,
    DOUBLE,  # the bits
    SINGLE,  # the bits
    UTC_TIME,  # seconds and nanoseconds
    LOCAL_TIME,
    DATE,  # days
    DECIMAL,  # unscaled and scale
    BINARY,  # start and end
    UNSPELLED,  # only the library's side can spell it
) = range(12)

TEXT_USED, MEMBERS_USED = range(2)
Sheet = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # data, forms, bounds, members, used

EXACT = 1 << 53  # a float64 holds every integer up to here

_LONGEST_PRINT = 48
_FIRST_DAY, _LAST_DAY = -719162, 2932896  # of the years 1 and 9999
_ZERO, _A, _MINUS, _POINT, _COLON, _T, _Z = b"0a-.:TZ"


@inlined_part
def write_value(
    sheet: Sheet, nodes: np.ndarray, leaves: np.ndarray, node: int, first_cell: int, shape: int, one: int, two: int
) -> bool:
    """False where the message has to go the plain way."""
    data, forms, bounds, members, used = sheet
    form = spans.TEXT
    if shape != SPAN:
        form, one, two = _spell(data, used[TEXT_USED], nodes[uint64(node), TAKEN_AS], shape, one, two)
        if form == spans.OTHER:
            return False
        if form == spans.TEXT:
            used[TEXT_USED] = max(used[TEXT_USED], two)
    for leaf in range(nodes[uint64(node), FIRST_LEAF], nodes[uint64(node), END_LEAF]):
        cell = first_cell + leaves[uint64(leaf), COLUMN]
        if leaves[uint64(leaf), IS_MEMBER]:
            if form != spans.TEXT or used[MEMBERS_USED] == len(members):
                return False
            used[MEMBERS_USED] = spans.add_member(forms, bounds, members, used[MEMBERS_USED], cell, one, two)
        elif forms[uint64(cell)] == spans.NOWHERE:
            forms[uint64(cell)], bounds[uint64(cell), 0], bounds[uint64(cell), 1] = form, one, two
        else:
            return False
    return True


@inlined_part
def bits_of(number: float) -> int:
    return int64(np.float64(number).view(np.int64))


@part
def _spell(data: np.ndarray, at: int, taken_as: int, shape: int, one: int, two: int) -> tuple[int, int, int]:
    """A form and its bounds. Text is printed at `at`."""
    if shape == SIGNED and taken_as >= NUMBERS and -EXACT < one < EXACT:
        return spans.FLOAT, bits_of(float(one)), 0
    if UTC_TIME <= shape <= LOCAL_TIME and taken_as == TIMES and 0 <= one < EXACT // 10**6 and 0 <= two < 10**9:
        return spans.FLOAT, bits_of((one * 10**6 + two // 1000) / 1e6), 0  # a parsed time has microseconds too
    if shape == BOOLEAN:
        return (spans.TEXT, 5, 9) if one else (spans.TEXT, 0, 5)  # in FALSE_AND_TRUE
    if shape == DOUBLE:
        return spans.FLOAT, one, 0
    if shape == SINGLE:
        number = _shortest_float32(np.float64(np.uint32(one).view(np.float32)))
        return spans.OTHER if np.isnan(number) else spans.FLOAT, bits_of(number), 0
    end = -1
    if at + _LONGEST_PRINT + (2 * (two - one) if shape == BINARY else 0) > len(data):
        return spans.OTHER, 0, 0
    if shape == UNSIGNED:
        end = _print_whole(data, at, uint64(one))
    elif shape == SIGNED or shape == DECIMAL:  # noqa: SIM109 (a tuple would be built)
        end = _print_decimal(data, at, one, two if shape == DECIMAL else 0)
    elif shape == DATE:
        end = _print_date(data, at, one)
    elif shape == BINARY:
        end = _print_hex(data, at, one, two)
    elif shape != UNSPELLED:
        end = _print_time(data, at, one, two, shape == UTC_TIME)
    return spans.OTHER if end < 0 else spans.TEXT, at, end


@part
def _shortest_float32(value: float) -> float:
    """NaN outside the range in which each product here is exact."""
    if value == np.floor(value):
        return value
    if not 1e-4 <= abs(value) < 1e5:
        return np.nan
    power = 1.0
    while abs(value) * power < 1e5:
        power *= 10.0
    for _ in range(3):
        rounded = np.rint(value * power) / power
        if np.float32(rounded) == value:
            return rounded
        power *= 10.0
    return np.rint(value * power) / power


@part
def _print_digits(data: np.ndarray, at: int, number: int, count: int) -> int:
    rest = uint64(number)
    for place in range(at + count - 1, at - 1, -1):
        data[uint64(place)] = uint64(_ZERO) + rest % uint64(10)
        rest //= uint64(10)
    return at + count


@part
def _print_whole(data: np.ndarray, at: int, number: int) -> int:
    count, rest = int64(1), uint64(number)
    while rest >= uint64(10):
        count, rest = count + 1, rest // uint64(10)
    return _print_digits(data, at, number, count)


@part
def _print_decimal(data: np.ndarray, at: int, unscaled: int, scale: int) -> int:
    if scale > 18:
        return -1
    data[at] = _MINUS
    at += unscaled < 0
    digits = uint64(-unscaled if unscaled < 0 else unscaled)
    while scale and digits % uint64(10) == 0:
        digits, scale = digits // uint64(10), scale - 1
    if not scale:
        return _print_whole(data, at, digits)
    power = uint64(10**scale)
    at = _print_whole(data, at, digits // power)
    data[at] = _POINT
    return _print_digits(data, at + 1, digits % power, scale)


@part
def _print_date(data: np.ndarray, at: int, days: int) -> int:
    if not _FIRST_DAY <= days <= _LAST_DAY:
        return -1
    # Years are counted from March, so that a leap day is the last of its year. The calendar repeats in 400 years.
    era, day = divmod(days + 719468, 146097)
    year = (day - day // 1460 + day // 36524 - day // 146096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    year, month, day = 400 * era + year + (month >= 10), (month + 2) % 12 + 1, day - (153 * month + 2) // 5 + 1
    data[at + 4] = data[at + 7] = _MINUS
    for place, number, count in ((0, year, 4), (5, month, 2), (8, day, 2)):
        _print_digits(data, at + place, uint64(number), int64(count))
    return at + 10


@part
def _print_time(data: np.ndarray, at: int, seconds: int, nanoseconds: int, is_utc: bool) -> int:
    days, second = divmod(seconds, 86400)
    at = _print_date(data, at, days)
    if at < 0 or not 0 <= nanoseconds < 1_000_000_000:
        return -1
    for mark, number in ((_T, second // 3600), (_COLON, second // 60 % 60), (_COLON, second % 60)):
        data[at] = mark
        at = _print_digits(data, at + 1, uint64(number), int64(2))
    if nanoseconds:
        data[at] = _POINT
        at = _print_digits(data, at + 1, uint64(nanoseconds), int64(9))
        at -= 3 * (int64(nanoseconds % 1000 == 0) + int64(nanoseconds % 1_000_000 == 0))
    data[at] = _Z
    return at + is_utc


@part
def _print_hex(data: np.ndarray, at: int, start: int, end: int) -> int:
    for place in range(2 * (end - start)):
        digit = (data[start + place // 2] >> (0 if place & 1 else 4)) & 15
        data[at + place] = _ZERO + digit if digit < 10 else _A + digit - 10
    return at + 2 * (end - start)
