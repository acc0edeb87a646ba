"""Finds the categories that the third spelling may write anew. Kernels only shorten a text, so Python reads these."""

import numpy as np
from numba import uint64

from onnstream.model.encoding import spans
from onnstream.model.encoding.memory import LANES, byte_at, count_digits
from onnstream.model.encoding.text import MINUS, NINE, SPACE, ZERO
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.simd import address_of

# Runs of code points that Unicode's NFC never changes or joins to the one before: the common scripts, without accents.
COMPOSED = np.array(
    [
        *[(0x0388, 0x0482), (0x048A, 0x058F), (0x05D0, 0x05F4), (0x0620, 0x064A), (0x0904, 0x093B), (0x093D, 0x094C)],
        *[(0x0E01, 0x0E37), (0x0E3F, 0x0E47), (0x1E00, 0x1EFF), (0x2002, 0x20CF), (0x3000, 0x3029), (0x3030, 0x3098)],
        *[(0x309B, 0x9FFF), (0xAC00, 0xD7A3), (0xFF00, 0xFFEF), (0x1F000, 0x1FAFF)],
    ]
)
_FIRST_ACCENT = 0xCC  # the first byte of U+0300, below which all text is composed
_COMMA = ord(",")


@part
def _may_compose(at: int, end: int) -> bool:
    while at < end:
        code, at = byte_at(at), at + 1
        if code >= _FIRST_ACCENT:
            more = 1 + (code >= 0xE0) + (code >= 0xF0)
            code &= 0x3F >> more
            for _ in range(min(more, end - at)):
                code, at = code << 6 | byte_at(at) & 0x3F, at + 1
            run = 0
            while run < len(COMPOSED) - 1 and COMPOSED[run, 1] < code:
                run += 1
            if not COMPOSED[run, 0] <= code <= COMPOSED[run, 1]:
                return True
    return False


@part
def _may_have_decimal_comma(at: int, end: int) -> bool:
    """Any byte above ASCII may belong to a space."""
    while at < end and (byte_at(at) <= SPACE or byte_at(at) > 127 or byte_at(at) == MINUS):
        at += 1
    first = at
    while at < end and ZERO <= byte_at(at) <= NINE:
        at += 1
    return first < at < end and byte_at(at) == _COMMA


@part
def _is_plainly_no_decimal(at: int) -> bool:
    """With no branch, since a hexadecimal ID's digits cannot be predicted. It reads one byte more than LANES."""
    digits, first = count_digits(at), byte_at(at)
    return (first > MINUS) & (first < 128) & (digits < LANES) & (byte_at(at + digits) != _COMMA)


@kernel
def mark_respelt(
    data: np.ndarray, forms: np.ndarray, bounds: np.ndarray, members: np.ndarray, kinds: np.ndarray, odd: np.ndarray
) -> None:
    """Sets `odd` for such cells. `kinds` are the columns'."""
    base, highest = address_of(data), np.uint8(0)
    for at in range(len(data)):
        highest = max(highest, data[uint64(at)])
    has_accents, last_safe = highest >= _FIRST_ACCENT, base + len(data) - LANES - 1
    for first in range(0, len(forms), len(kinds)):
        for column in range(len(kinds)):
            cell, kind = uint64(first + column), kinds[uint64(column)]
            if spans.CATEGORY < kind < spans.BAG:
                continue
            if forms[cell] == spans.TEXT:
                start, end = base + bounds[cell, 0], base + bounds[cell, 1]
                # In a list that is written as text, a comma sets the members apart.
                is_settled = kind == spans.BAG or start == end or (start <= last_safe and _is_plainly_no_decimal(start))
                if not is_settled and _may_have_decimal_comma(start, end):
                    odd[cell] = True
                if has_accents and _may_compose(start, end):
                    odd[cell] = True
                continue
            member = bounds[cell, 0] if forms[cell] == spans.LIST and kind == spans.BAG else spans.END
            while member != spans.END:
                start, end, member = base + members[member, 0], base + members[member, 1], members[member, 2]
                if _may_have_decimal_comma(start, end) or (has_accents and _may_compose(start, end)):
                    odd[cell] = True
