"""Finds the parts of a request's body: the requests of a batch, and the candidates of a request."""

import numpy as np

from onnstream.model.encoding.json import tokens
from onnstream.model.encoding.json.tokens import (
    BACKSLASH,
    CLOSE_LIST,
    CLOSE_OBJECT,
    COMMA,
    OPEN_LIST,
    OPEN_OBJECT,
    QUOTE,
)
from onnstream.model.encoding.memory import LANES, byte_at, finder_of, set_byte
from onnstream.model.encoding.text import COLON, LOWER
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.simd import address_of

START, END, LEVELS, KEYS = range(4)
_LIST_LEVEL, _MEMBER_LEVEL = 2, 3
_NULL, _NULL_BYTES = ord("n"), 4

# Both stop at a backslash too. Quotes are far commoner, so they are only counted on the way.
_to_bracket, _to_bracket_or_separator = finder_of(b"\\[]{}"), finder_of(b"\\[]{},:")


def outline(json: bytes, members: np.ndarray) -> tuple[int, int, int]:
    """For any bytes, valid or not: their levels, their count of outermost keys, and that of their first list's members.

    That list is one that an outermost key holds. A member is all that stands between two of its commas, so an empty
    list has one. `members` gets the bounds, the levels and the count of outermost keys of those that it has room for.
    """
    return _outline(np.frombuffer(json + tokens.PADDING, np.uint8), len(json), members)


@part
def _next_mark(at: int, end: int, with_separators: bool) -> int:
    while at < end:
        count = _to_bracket_or_separator(at) if with_separators else _to_bracket(at)
        if count < LANES:
            return at + count
        at += LANES
    return end


@kernel
def _outline(data: np.ndarray, size: int, members: np.ndarray) -> tuple[int, int, int]:
    depth = deepest = keys = count = 0
    start = levels = member_keys = 0  # of the member at hand, while `start` is not 0
    at = base = address_of(data)
    quotes = np.uint8(0)
    while at < base + size:
        is_in_member = start > 0 and (depth == _LIST_LEVEL or (depth == _MEMBER_LEVEL and count < len(members)))
        mark = _next_mark(at, base + size, depth <= 1 or is_in_member)
        for place in range(np.uint64(at - base), np.uint64(mark - base)):
            quotes = np.uint8(quotes + (data[place] == QUOTE))
        byte, at = byte_at(mark), mark + 1
        if quotes & 1:
            at += byte == BACKSLASH
        elif byte == COLON:
            keys, member_keys = keys + (depth == 1), member_keys + (depth == _MEMBER_LEVEL)
        elif byte | LOWER == OPEN_OBJECT:
            depth += 1
            deepest, levels = max(deepest, depth), max(levels, depth - _LIST_LEVEL)
            if depth == _LIST_LEVEL and byte == OPEN_LIST and not count:
                start, levels, member_keys = at - base, 0, 0
        elif byte | LOWER == CLOSE_OBJECT or (byte == COMMA and depth == _LIST_LEVEL):
            if start and depth == _LIST_LEVEL:
                if count < len(members):
                    members[count, START], members[count, END] = start, at - base - 1
                    members[count, LEVELS], members[count, KEYS] = levels, member_keys
                count, start, levels, member_keys = count + 1, (at - base) * (byte == COMMA), 0, 0
            depth -= byte != COMMA
    return deepest, keys, count


@kernel
def find_candidates(data: np.ndarray, start: int, found: np.ndarray) -> int:
    """Writes the bounds of the members of the valid list at `start`, as far as `found` has room.

    Returns their count, or -1 if one is neither an object nor null. A null is rewritten as {}, and has no size.
    """
    base, count = address_of(data), 0
    at = tokens.next_token(base + start + 1)
    while byte_at(at) == OPEN_OBJECT or byte_at(at) == _NULL:
        if byte_at(at) == OPEN_OBJECT:
            end = tokens.skip_container(at)[0]
            size = end - at
        else:
            end, size = at + _NULL_BYTES, 0
            set_byte(at, OPEN_OBJECT)
            set_byte(at + 1, CLOSE_OBJECT)
        if count < len(found):
            found[count, START], found[count, END] = at - base, at - base + size
        at, count = tokens.next_token(end), count + 1
    return count if byte_at(at) == CLOSE_LIST else -1
