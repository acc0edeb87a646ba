"""Steps over the tokens of JSON that is known to be valid. The buffer has PADDING after it, for reading by words."""

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from model.encoding import spans
from model.encoding.text import MINUS, NINE, POINT, SPACE, ZERO, byte_at
from model.encoding.xxh64 import little_endian
from model.kernels.compiling import kernel, part

PADDING = b" " * 8
QUOTE, BACKSLASH, COMMA, COLON, OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT = b'"\\,:[]{}'
_B, _F, _N, _R, _T, _U, _CAPITAL_I, _CAPITAL_N = b"bfnrtuIN"
_LOWER = 0x20  # this bit also turns a square bracket into a curly one
_ONES, _TOP_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_QUOTES, _BACKSLASHES = _ONES * np.uint64(QUOTE), _ONES * np.uint64(BACKSLASH)


def buffer_of(padded: bytes) -> np.ndarray:
    """A copy, since the scan rewrites escaped text where it lies."""
    return np.frombuffer(padded, np.uint8).copy()


@part
def opens(byte: int) -> bool:
    return byte | _LOWER == OPEN_OBJECT


@part
def closes(byte: int) -> bool:
    return byte | _LOWER == CLOSE_OBJECT


@part
def next_token(data: np.ndarray, at: int) -> int:
    while True:
        byte = byte_at(data, at)
        if byte > SPACE and byte != COMMA and byte != COLON:
            return at
        at += 1


@part
def closing_quote(data: np.ndarray, at: int) -> tuple[int, bool]:
    """Where the text that starts at `at` ends, and whether it holds an escape."""
    is_escaped = False
    while True:
        word = little_endian(data, at, 8)
        quotes, backslashes = word ^ _QUOTES, word ^ _BACKSLASHES
        zeros = ((quotes - _ONES) & ~quotes | (backslashes - _ONES) & ~backslashes) & _TOP_BITS
        if not zeros:
            at += 8
            continue
        at += np.int64(trailing_zeros(zeros)) >> 3
        if byte_at(data, at) == QUOTE:
            return at, is_escaped
        at, is_escaped = at + 2, True


@part
def _hexadecimal(data: np.ndarray, start: int) -> int:
    code = 0
    for at in range(start, start + 4):
        byte = byte_at(data, at)
        code = code << 4 | (byte & 15) + (9 if byte > NINE else 0)
    return code


@part
def unescape(data: np.ndarray, at: int, end: int) -> int:
    """Rewrites a text as plain UTF-8, which is never longer, and returns its new end."""
    written = at
    while at < end:
        code, more = byte_at(data, at), 0
        at += 1
        if code == BACKSLASH:
            code = byte_at(data, at)
            at += 1
            if code == _U:
                code, at = _hexadecimal(data, at), at + 4
                if 0xD800 <= code < 0xDC00:
                    code, at = 0x10000 + (code - 0xD800 << 10) + _hexadecimal(data, at + 2) - 0xDC00, at + 6
                more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            else:
                code = 8 if code == _B else 9 if code == _T else 10 if code == _N else 12 if code == _F else code
                code = 13 if code == _R else code
        data[uint64(written)] = (0xFF80 >> more | code >> 6 * more) & 0xFF if more else code
        for follower in range(1, more + 1):
            data[uint64(written + follower)] = 0x80 | code >> 6 * (more - follower) & 0x3F
        written += more + 1
    return written


@part
def bare_token(data: np.ndarray, start: int) -> tuple[int, int, int]:
    """The form of a number or a word, the end of its spelling as a category, and its own end."""
    at, points, letters = start, 0, 0
    while True:
        byte = byte_at(data, at)
        if byte <= SPACE or byte == COMMA or closes(byte):
            break
        at, points, letters = at + 1, points + (byte == POINT), letters + (byte > NINE)
    first = byte_at(data, start)
    if letters:
        if first == _N:
            return spans.TEXT, start, at
        return spans.TOKEN if first in (_T, _F) else spans.ODD_TOKEN, at, at
    digits = start + (first == MINUS)
    if not points:
        is_odd = at - start > 1000 or (first == MINUS and byte_at(data, digits) == ZERO)
        return spans.ODD_TOKEN if is_odd else spans.TOKEN, at, at
    # Up to 15 digits come back from a float as they were written, and Python has an exponent only below 0.0001.
    if at - digits > 16 or little_endian(data, digits, 6) == uint64(0x303030302E30):
        return spans.ODD_TOKEN, at, at
    end = at
    while byte_at(data, end - 1) == ZERO:
        end -= 1
    return spans.TOKEN, end - (byte_at(data, end - 1) == POINT), at


@part
def skip_container(data: np.ndarray, at: int) -> tuple[int, int]:
    """The end of the list or object that starts at `at`, and how many levels it has."""
    depth = deepest = 0
    while True:
        byte = byte_at(data, at)
        at += 1
        if byte == QUOTE:
            at = closing_quote(data, at)[0] + 1
        elif opens(byte):
            depth += 1
            deepest = max(deepest, depth)
        elif closes(byte):
            depth -= 1
            if not depth:
                return at, deepest


@kernel
def find_containers(data: np.ndarray, at: int, opening: int, found: np.ndarray) -> tuple[int, int]:
    """Writes the bounds of the members of the list at `at`, as far as `found` has room.

    Returns their count, or -1 if one doesn't start with `opening`, and the levels of the deepest.
    """
    count = deepest = 0
    at = next_token(data, at + 1)
    while byte_at(data, at) == opening:
        end, depth = skip_container(data, at)
        if count < len(found):
            found[count, 0], found[count, 1] = at, end
        at, count, deepest = next_token(data, end), count + 1, max(deepest, depth)
    return count if byte_at(data, at) == CLOSE_LIST else -1, deepest


@kernel
def nesting_depth(json: bytes) -> int:
    """For any bytes, valid or not."""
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
def find_bare_word(json: bytes, trail: np.ndarray) -> tuple[int, int]:
    """In any bytes, the first N or I outside quotes, or -1, and its level.

    For each level above it, `trail` gets the index in a list or -1 in an object, and the bounds of the last key.
    """
    depth = quote = 0
    quoted = escaped = False
    for at, byte in enumerate(json):
        if quoted:
            quoted = escaped or byte != QUOTE
            escaped = byte == BACKSLASH and not escaped
        elif byte == QUOTE:
            quoted, quote = True, at
        elif byte in (_CAPITAL_N, _CAPITAL_I):
            return at, depth
        elif (byte in (OPEN_LIST, OPEN_OBJECT)) and depth < len(trail):
            trail[depth, 0], trail[depth, 1], trail[depth, 2] = -(byte == OPEN_OBJECT), at, at
            depth += 1
        elif depth and byte == COLON:
            trail[depth - 1, 1], trail[depth - 1, 2] = quote, at
        elif depth:
            trail[depth - 1, 0] += byte == COMMA and trail[depth - 1, 0] >= 0
            depth -= byte in (CLOSE_LIST, CLOSE_OBJECT)
    return -1, 0
