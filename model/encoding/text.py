"""What a stretch of text, between two addresses, means as a category, a number or a time.

These are the compiled twins of the functions in values.py, for the usual cases only.
"""

import math

import numpy as np
from numba import int64, uint64

from onnstream.model.encoding.memory import byte_at, half_word_at, word_at
from onnstream.model.kernels.compiling import part

MINUS, PLUS, POINT, COLON, ZERO, NINE, SPACE = b"-+.:09 "
LOWER = 0x20  # turns a capital into a small letter, and a square bracket into a curly one
NO_TRUTH = -1
NOT_GIVEN = math.inf  # the number of NA and its like

_CURLY, _ROUND, _CAPITAL_T, _CAPITAL_Z, _E = b"{)TZe"
_TRUE, _FALS = (np.uint64(int.from_bytes(word, "little")) for word in (b"true", b"fals"))
_NA, _NAN, _NULL = (int.from_bytes(word, "big") for word in (b"na", b"nan", b"null"))
_ONES = 0x0101010101010101
_ZEROS, _PAST_NINE, _TOP_BITS = np.uint64(ZERO * _ONES), np.uint64(0x76 * _ONES), np.uint64(0x80 * _ONES)
_EXACT = np.uint64(1 << 53)  # a float64 holds every integer up to here


@part
def _is_space(at: int, end: int) -> bool:
    """Whether these bytes are the UTF-8 of one of values.SPACES."""
    code, size = 0, end - at
    while at < end:
        code, at = code << 8 | byte_at(at), at + 1
    if size < 3:
        return code == 0xC2A0 if size == 2 else code == SPACE or 9 <= code <= 13
    return 0xE28080 <= code <= 0xE2808B or code == 0xE280AF or code == 0xE2819F or code == 0xE38080 or code == 0xEFBBBF


@part
def _trimmed(start: int, end: int) -> tuple[int, int]:
    size = 1
    while size <= 3 and size <= end - start:
        if _is_space(start, start + size):
            start, size = start + size, 1
        elif _is_space(end - size, end):
            end, size = end - size, 1
        else:
            size += 1
    return start, end


@part
def _without_zeros(start: int, end: int, spelling: int) -> int:
    """The end of a whole number that has a point and zeros after it."""
    digits = point = start + (byte_at(start) == MINUS)
    while point < end and ZERO <= byte_at(point) <= NINE:
        point += 1
    if point == digits or end - point < 2 or byte_at(point) != POINT or (spelling == 1 and end - point > 2):
        return end
    at = point + 1
    while at < end and byte_at(at) == ZERO:
        at += 1
    return point if at == end else end


@part
def truth_of(start: int, end: int) -> int:
    """1 for true and 0 for false, in any letter case."""
    if not 4 <= end - start <= 5:
        return NO_TRUTH
    word = half_word_at(start) | uint64(0x20202020)
    if end - start == 4:
        return 1 if word == _TRUE else NO_TRUTH
    return 0 if word == _FALS and byte_at(start + 4) | LOWER == _E else NO_TRUTH


@part
def is_plain(start: int, end: int) -> bool:
    """A quick test that most texts pass, and that only those pass which are spelled as they stand. None is empty."""
    first, last, before_last = byte_at(start), byte_at(end - 1), byte_at(end - 1 - (end - start > 1))
    has_plain_ends = (uint64(first - SPACE - 1) < uint64(95)) & (uint64(last - SPACE - 1) < uint64(95))
    return has_plain_ends & ((last != ZERO) | (before_last > ZERO))


@part
def spelled(start: int, end: int, spelling: int) -> tuple[int, int]:
    """The part of a text that names its category: with no spaces around it, and no zeros after a whole number."""
    if spelling > 1:
        start, end = _trimmed(start, end)
    if end - start > 2:
        end = _without_zeros(start, end, spelling)
    return start, end


@part
def may_be_written_list(start: int, end: int) -> bool:
    start, end = _trimmed(start, end)
    return end - start > 1 and (byte_at(start) | LOWER == _CURLY or byte_at(end - 1) == _ROUND)


@part
def short_integer(start: int, end: int) -> int:
    """Up to eight digits at once, with no branch that depends on how many. It reads eight bytes. -1 for other text."""
    digits = (word_at(start) ^ _ZEROS) << uint64(64 - 8 * (end - start))
    if (digits + _PAST_NINE | digits) & _TOP_BITS:
        return -1
    digits = digits * uint64(10) + (digits >> uint64(8)) & uint64(0x00FF00FF00FF00FF)
    digits = digits * uint64(100) + (digits >> uint64(16)) & uint64(0x0000FFFF0000FFFF)
    return int64(digits * uint64(10_000) + (digits >> uint64(32)) & uint64(0xFFFFFFFF))


@part
def number_of(start: int, end: int) -> float:
    """NaN unless one conversion of an integer, or one division of two exact floats, rounds as float() does."""
    negative = byte_at(start) == MINUS
    at, whole, digits, divisor, has_point = start + negative, uint64(0), 0, 1.0, False
    while at < end:
        byte = byte_at(at)
        if ZERO <= byte <= NINE and digits < 19:
            whole, digits = whole * uint64(10) + uint64(byte - ZERO), digits + 1
            divisor *= 10.0 if has_point else 1.0
        elif byte == POINT and not has_point:
            has_point = True
        else:
            return math.nan
        at += 1
    if not digits or (has_point and whole > _EXACT):
        return math.nan
    return (-float(whole) if negative else float(whole)) / divisor


@part
def number_of_word(start: int, end: int) -> float:
    truth, word = truth_of(start, end), 0
    while start < end <= start + 4:
        word, start = word << 8 | byte_at(start) | LOWER, start + 1
    if (word == _NA) | (word == _NAN) | (word == _NULL):
        return NOT_GIVEN
    return math.nan if truth == NO_TRUTH else float(truth)


@part
def _pair(at: int) -> int:
    """Two digits, or else a number that is below any range."""
    tens, units = byte_at(at) - ZERO, byte_at(at + 1) - ZERO
    return 10 * tens + units if 0 <= tens <= 9 and 0 <= units <= 9 else -(1 << 40)


@part
def _days_since_1970(year: int, month: int, day: int) -> int:
    year, month = year - (month < 3), (month + 9) % 12  # from March, so that a leap day comes last
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469


@part
def iso_time(start: int, end: int) -> float:
    """Seconds since 1970 of 2025-03-01T10:00:00, with any fraction, and Z or an offset such as +01:00. Else NaN."""
    if end - start < 19:
        return math.nan
    year, month, day = 100 * _pair(start) + _pair(start + 2), _pair(start + 5), _pair(start + 8)
    hour, minute, second = _pair(start + 11), _pair(start + 14), _pair(start + 17)
    days = _days_since_1970(year, month, day)
    is_sound = (year >= 1970) & (year < 2200) & (month >= 1) & (month <= 12) & (day >= 1)
    is_sound &= days < _days_since_1970(year + month // 12, month % 12 + 1, np.int64(1))
    is_sound &= (hour | minute | second >= 0) & (hour < 24) & (minute < 60) & (second < 60)
    is_sound &= (byte_at(start + 4) == MINUS) & (byte_at(start + 7) == MINUS)
    is_sound &= (byte_at(start + 10) == _CAPITAL_T) | (byte_at(start + 10) == SPACE)
    is_sound &= (byte_at(start + 13) == COLON) & (byte_at(start + 16) == COLON)
    at, microseconds = start + 19, 1_000_000 * (86_400 * days + 3600 * hour + 60 * minute + second)
    if at < end and byte_at(at) == POINT:
        at, worth = at + 1, 100_000
        while at < end and ZERO <= byte_at(at) <= NINE:
            at, microseconds, worth = at + 1, microseconds + worth * (byte_at(at) - ZERO), worth // 10
        is_sound &= worth < 100_000
    if end - at == 6:
        hour, minute, sign = _pair(at + 1), _pair(at + 4), (byte_at(at) == PLUS) - (byte_at(at) == MINUS)
        is_sound &= (sign != 0) & (byte_at(at + 3) == COLON) & (hour | minute >= 0) & (hour < 24) & (minute < 60)
        microseconds -= sign * 60_000_000 * (60 * hour + minute)
    elif at < end:
        is_sound &= (end - at == 1) & (byte_at(at) == _CAPITAL_Z)
    return microseconds / 1e6 if is_sound else math.nan
