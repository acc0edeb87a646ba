"""Checks and scans the commonest events in one pass: flat objects of plain ASCII text, numbers, true, false and null.

It takes any bytes. Whatever it is not sure of, it leaves to the library and to scanning.py, which are its twin.
"""

import numpy as np
from numba import uint64

from onnstream.model.encoding import spans
from onnstream.model.encoding.json import tokens
from onnstream.model.encoding.json.scanning import (
    COLUMN,
    FIRST_OUTPUT,
    NEXT_OUTPUT,
    NO_OUTPUT,
    NO_STOP,
    TO_STOP,
    key_mark,
    slot_of,
)
from onnstream.model.encoding.json.tokens import CLOSE_OBJECT, COMMA, OPEN_OBJECT, QUOTE
from onnstream.model.encoding.memory import LANES, byte_at, count_digits, finder_of, half_word_at, word_at
from onnstream.model.encoding.text import COLON, MINUS, NINE, POINT, SPACE, ZERO
from onnstream.model.kernels.compiling import inlined_part, kernel, part
from onnstream.model.kernels.simd import address_of

_TRUE, _ALSE, _NULL = (np.uint64(int.from_bytes(word, "little")) for word in (b"true", b"alse", b"null"))
_KEY_END = np.uint64(QUOTE | COLON << 8)
_F, _NEWLINE = b"f\n"
_UNSURE = 0  # in place of an address. No byte can be read there

_count_plain = finder_of(b'"\\,', and_unprintable=True)


@inlined_part
def _end_of_plain_text(start: int) -> int:
    """The first byte that is a quote or is not plain. Nor is a comma that may be a decimal one."""
    at = start
    while True:
        count = _count_plain(at)
        at += count
        if byte_at(at) == QUOTE:
            return at
        if count < LANES:
            if byte_at(at) != COMMA or byte_at(start) <= NINE:
                return at
            at += 1


@part
def _end_of_token(at: int) -> int:
    """Of a word, or of a number with no exponent. What follows is not looked at."""
    if half_word_at(at) == _TRUE or half_word_at(at) == _NULL:
        return at + 4
    if byte_at(at) == _F:
        return at + 5 if half_word_at(at + 1) == _ALSE else _UNSURE
    digits = at = at + (byte_at(at) == MINUS)
    point = _UNSURE
    while ZERO <= byte_at(at) <= NINE or (byte_at(at) == POINT and point == _UNSURE):
        point, at = at if byte_at(at) == POINT else point, at + 1
    whole = (at if point == _UNSURE else point) - digits
    return at if whole and point != at - 1 and (whole == 1 or byte_at(digits) != ZERO) else _UNSURE


@kernel
def scan_flat(
    data: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    most_bytes: int,
    stops: np.ndarray,
    outputs: np.ndarray,
    edges: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    taken: np.ndarray,
) -> int:
    """Fills a row of spans for each message that it is sure of, lists those in `taken`, and returns their count.

    `data` must end with 2 * LANES zeros, at which every step stops. It is not written to.
    """
    base, width, rows = address_of(data), len(forms) // len(starts), 0
    for message in range(len(starts)):
        at, first, is_closed = base + starts[message], rows * width, False
        last = at + sizes[message]
        mark = byte_at(at) - OPEN_OBJECT + COMMA if sizes[message] <= most_bytes else 0
        while mark == COMMA and at < last:
            at += 1
            if byte_at(at) != QUOTE:
                if byte_at(at) != SPACE or byte_at(at + 1) != QUOTE:
                    break
                at += 1
            end = _end_of_plain_text(at + 1)
            if word_at(end) & uint64(0xFFFF) != _KEY_END:
                break
            stop, start = edges[slot_of(edges, key_mark(at + 1, end, 0)), TO_STOP], end + 2
            if byte_at(start) == SPACE:
                start += 1

            if byte_at(start) == QUOTE:
                form, start = spans.TEXT, start + 1
                end = _end_of_plain_text(start)
                if byte_at(end) != QUOTE:
                    break
                at = end + 1
            else:
                form, end = spans.TOKEN, start + count_digits(start)
                at = end
                if (byte_at(at) != COMMA) | (end == start) | ((byte_at(start) == ZERO) & (end > start + 1)):
                    form, end, at = tokens.bare_token(start)
                    if at != _end_of_token(start):
                        break

            output = stops[uint64(stop), FIRST_OUTPUT] if stop != NO_STOP else NO_OUTPUT
            while output != NO_OUTPUT:
                cell = uint64(first + outputs[uint64(output), COLUMN])
                if forms[cell] != spans.NOWHERE:  # the key is repeated
                    break
                forms[cell], bounds[cell, 0], bounds[cell, 1] = form, start - base, end - base
                output = outputs[uint64(output), NEXT_OUTPUT]
            if output != NO_OUTPUT:
                break
            mark = byte_at(at)
            is_closed = mark == CLOSE_OBJECT

        if is_closed and at + 1 + (at + 2 == last and byte_at(at + 1) == _NEWLINE) == last:
            taken[rows], rows = message, rows + 1
        else:
            for column in range(width):
                forms[uint64(first + column)] = spans.NOWHERE
    return rows
