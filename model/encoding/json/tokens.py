"""Steps over the tokens of JSON that is known to be valid, by address. The buffer must end with PADDING."""

import numpy as np
from numba import uint64

from onnstream.model.encoding import spans
from onnstream.model.encoding.memory import LANES, byte_at, finder_of, set_byte, word_at
from onnstream.model.encoding.text import COLON, LOWER, MINUS, NINE, POINT, SPACE, ZERO
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.simd import address_of

PADDING = b" " * (LANES + 1)
QUOTE, BACKSLASH, COMMA, OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT = b'"\\,[]{}'
_B, _F, _N, _R, _T, _U, _CAPITAL_I, _CAPITAL_N = b"bfnrtuIN"
_TINY = np.uint64(int.from_bytes(b"0.0000", "little") << 16)  # Python writes an exponent only below 0.0001

to_quote_or_escape, _to_quote_or_bracket = finder_of(b'"\\'), finder_of(b'"[]{}')


def buffer_of(padded: bytes) -> np.ndarray:
    """A copy, since the scan rewrites escaped text where it lies."""
    return np.frombuffer(padded, np.uint8).copy()


@part
def next_token(at: int) -> int:
    while True:
        byte = byte_at(at)
        if byte > SPACE and byte != COMMA and byte != COLON:
            return at
        at += 1


@part
def closing_quote(at: int) -> tuple[int, bool]:
    """Where the text that starts at `at` ends, and whether it holds an escape."""
    is_escaped = False
    while True:
        count = to_quote_or_escape(at)
        at += count
        if byte_at(at) == QUOTE:
            return at, is_escaped
        if count < LANES:
            at, is_escaped = at + 2, True


@part
def _hexadecimal(at: int) -> int:
    code, end = 0, at + 4
    while at < end:
        code, at = code << 4 | (byte_at(at) & 15) + 9 * (byte_at(at) > NINE), at + 1
    return code


@part
def unescape(at: int, end: int) -> int:
    """Rewrites a text as plain UTF-8, which is never longer, and returns its new end."""
    written = at
    while at < end:
        code, more = byte_at(at), 0
        if code == BACKSLASH:
            code, at = byte_at(at + 1), at + 1
            if code == _U:
                code, at = _hexadecimal(at + 1), at + 4
                if code >> 10 == 0xD800 >> 10:
                    code, at = 0x10000 + (code - 0xD800 << 10) + _hexadecimal(at + 3) - 0xDC00, at + 6
                more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            elif code >= _B:
                code = 8 * (code == _B) + 9 * (code == _T) + 10 * (code == _N) + 12 * (code == _F) + 13 * (code == _R)
        set_byte(written, 0xFF80 >> more | code >> 6 * more if more else code)
        while more:
            more, written = more - 1, written + 1
            set_byte(written, 0x80 | code >> 6 * more & 0x3F)
        at, written = at + 1, written + 1
    return written


@part
def bare_token(start: int) -> tuple[int, int, int]:
    """The form of a number or a word, the end of its spelling as a category, and its own end."""
    at, points, letters = start, 0, 0
    while True:
        byte = byte_at(at)
        if byte <= SPACE or byte == COMMA or byte | LOWER == CLOSE_OBJECT:
            break
        at, points, letters = at + 1, points + (byte == POINT), letters + (byte > NINE)
    first = byte_at(start)
    if first == _N:
        return spans.TEXT, start, at
    digits, end = start + (first == MINUS), at
    if letters:
        is_odd = (first != _T) & (first != _F)
    elif not points:
        is_odd = (at - start > 1000) | ((first == MINUS) & (byte_at(digits) == ZERO))
    else:  # up to 15 digits come back from a float as they were written
        is_odd = (at - digits > 16) | (word_at(digits) << uint64(16) == _TINY)
        while byte_at(end - 1) == ZERO:
            end -= 1
        end -= byte_at(end - 1) == POINT
    return (spans.ODD_TOKEN, at, at) if is_odd else (spans.TOKEN, end, at)


@part
def skip_container(at: int) -> tuple[int, int]:
    """The end of the list or object that starts at `at`, and how many levels it has."""
    depth = deepest = 0
    while True:
        at += _to_quote_or_bracket(at) + 1
        byte = byte_at(at - 1)
        if byte == QUOTE:
            at = closing_quote(at)[0] + 1
        elif byte | LOWER == OPEN_OBJECT:
            depth += 1
            deepest += depth > deepest
        elif byte | LOWER == CLOSE_OBJECT:
            depth -= 1
            if not depth:
                return at, deepest


@kernel
def find_containers(data: np.ndarray, start: int, opening: int, found: np.ndarray) -> tuple[int, int]:
    """Writes the bounds of the members of the list at `start`, as far as `found` has room.

    Returns their count, or -1 if one doesn't start with `opening`, and the levels of the deepest.
    """
    base, count, deepest = address_of(data), 0, 0
    at = next_token(base + start + 1)
    while byte_at(at) == opening:
        end, depth = skip_container(at)
        if count < len(found):
            found[count, 0], found[count, 1] = at - base, end - base
        at, count, deepest = next_token(end), count + 1, max(deepest, depth)
    return count if byte_at(at) == CLOSE_LIST else -1, deepest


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
