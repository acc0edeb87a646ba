"""One pass over valid JSON events that finds each column's value, by the tables that routes.py makes."""

import numpy as np
from numba import int64, uint64

from onnstream.model.encoding import spans
from onnstream.model.encoding.json import tokens
from onnstream.model.encoding.memory import byte_at, count_digits, integer_at, set_byte, set_integer, word_at
from onnstream.model.encoding.text import COLON, LOWER, SPACE
from onnstream.model.encoding.xxh64 import P1, P2
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.simd import address_of

# A stop is a place in an event that some column's name leads through. Its outputs are the columns that end there.
FIRST_OUTPUT, EACH_STOP = range(2)
COLUMN, ROLE, NEXT_OUTPUT = range(3)
SINGLE, WHOLE_BAG, FOUND, MEMBER, REFUSED = range(5)  # a bag takes a list whole, what [*] has found, or one member
# An edge leads from a stop by a key or an index. Its claims are the columns that can be reached through it.
# One that only ends a single column's name also has that column, and its one claim, at hand.
# After the claims of an outermost key come the columns that lie under it, up to LAST_UNDER.
MARK, TO_STOP, FIRST_CLAIM, LAST_CLAIM, ONLY_COLUMN, ONLY_CLAIM, LAST_UNDER = range(7)
EDGE_SIZE = 8
NO_STOP = NO_OUTPUT = -1

DEPTH, KEYS, IS_DOUBTFUL = range(3)  # the shape of an event; its keys are those at the top
START, END, IS_NESTED = range(2, 5)  # a stranger is a key that leads to no column; its TO_STOP is the stop that has it


@part
def _mixed(mark: np.uint64, word: np.uint64) -> np.uint64:
    mark = (mark ^ word) * P1
    return mark ^ mark >> uint64(32)


@part
def key_mark(start: int, end: int, stop: int) -> int:
    mark = uint64(stop << 32 | end - start + 1) * P2
    while end - start >= 8:
        mark, start = _mixed(mark, word_at(start)), start + 8
    return int64(_mixed(mark, word_at(start) & uint64((1 << 8 * (end - start)) - 1)))


@part
def slot_of(table: np.ndarray, mark: int) -> np.uint64:
    """The row of a hash table that has this mark, or else the free one where it would go."""
    last = uint64(len(table) - 1)
    slot = uint64(mark) & last
    while table[slot, MARK] != mark and table[slot, TO_STOP] != NO_STOP:
        slot = slot + uint64(1) & last
    return slot


@part
def _note_stranger(strangers: np.ndarray, mark: int, stop: int, start: int, end: int, value: int) -> bool:
    """Returns whether it is new."""
    slot = slot_of(strangers, mark)
    is_new = strangers[slot, TO_STOP] == NO_STOP
    strangers[slot, MARK], strangers[slot, TO_STOP] = mark, stop
    strangers[slot, START], strangers[slot, END] = start, end
    inside = tokens.next_token(value + 1) if byte_at(value) == tokens.OPEN_LIST else value
    strangers[slot, IS_NESTED] = byte_at(inside) == tokens.OPEN_OBJECT
    return is_new


@part
def _take_plain_members(
    at: int, stop: int, object_start: int, edges: int, last_edge: int, claimed: int, forms: int, bounds: int, base: int
) -> tuple[int, int]:
    """The scan's work on the commonest members: a short key of one column, a whole number or plain text, and a comma.

    It takes the addresses of the tables and of this event's cells. Returns where it stopped, and how many it took.
    """
    taken = 0
    while byte_at(at) == tokens.QUOTE:
        size = tokens.to_quote_or_escape(at + 1)
        start = at + size + 3
        if word_at(start - 2) & uint64(0xFFFF) != uint64(tokens.QUOTE | COLON << 8):
            break
        mark = key_mark(at + 1, start - 2, stop)
        edge = edges + 8 * EDGE_SIZE * (mark & last_edge)
        column, claim = integer_at(edge + 8 * ONLY_COLUMN), claimed + 8 * integer_at(edge + 8 * ONLY_CLAIM)
        if integer_at(edge + 8 * MARK) != mark or column < 0 or integer_at(claim) == object_start:
            break
        if byte_at(start) == SPACE:
            start += 1
        if byte_at(start) == tokens.QUOTE:
            form, start = spans.TEXT, start + 1
            end, is_escaped = tokens.closing_quote(start)
            comma = end + 1
            if is_escaped:
                break
        else:
            form, end = spans.TOKEN, start + count_digits(start)
            comma = end
        if byte_at(comma) != tokens.COMMA:
            break
        set_byte(forms + column, form)
        set_integer(bounds + 16 * column, start - base)
        set_integer(bounds + 16 * column + 8, end - base)
        set_integer(claim, object_start)
        at, taken = comma + 1, taken + 1
        if byte_at(at) == SPACE:
            at += 1
    return tokens.next_token(at), taken


@kernel
def scan(
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    outputs: np.ndarray,
    edges: np.ndarray,
    claims: np.ndarray,
    claimed: np.ndarray,
    stack: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    shapes: np.ndarray,
    strangers: np.ndarray,
    replaced: np.ndarray,
) -> None:
    """Fills in the spans of the events at `starts`, their shapes, and up to half of the hash table `strangers`.

    `claimed` has, for each claim, the start of the last object that made it. An object that makes one twice repeats a
    key, or has a name both flat and nested, and its event is doubtful. `replaced`, unless it is empty, gets a mark
    for each cell that lies under one of its event's keys.
    """
    base, width = address_of(data), len(forms) // max(len(starts), 1)
    used, stranger_count = np.int64(0), 0
    for row in range(len(starts)):
        at, stop, level, deepest, top_keys, is_doubtful = base + starts[row], 0, 0, 0, 0, False
        # Of the container around `at`. An object's index is -1.
        parent, parent_start, index = int64(NO_STOP), int64(0), 0
        while True:
            byte, start = byte_at(at), at
            if byte == tokens.QUOTE:
                end, is_escaped = tokens.closing_quote(at + 1)
                form, start, at = spans.TEXT, at + 1, end + 1
                if is_escaped and stop != NO_STOP:
                    end = tokens.unescape(start, end)
            elif byte | LOWER != tokens.OPEN_OBJECT:
                form, end, at = tokens.bare_token(at)
            elif stop == NO_STOP:
                form = end = 0
                at, depth = tokens.skip_container(at)
                deepest = max(deepest, level + depth)
            else:
                form, end = spans.LIST if byte == tokens.OPEN_LIST else spans.OTHER, at
                stack[level, 0], stack[level, 1], stack[level, 2] = parent, parent_start, index
                parent, parent_start, index = stop, at, -(form != spans.LIST)
                level, at = level + 1, at + 1
                deepest = max(deepest, level)

            output = stops[uint64(stop), FIRST_OUTPUT] if stop != NO_STOP else NO_OUTPUT
            while output != NO_OUTPUT:
                cell, role = uint64(row * width + outputs[uint64(output), COLUMN]), outputs[uint64(output), ROLE]
                if form <= spans.ODD_TOKEN and role <= WHOLE_BAG:
                    forms[cell], bounds[cell, 0], bounds[cell, 1] = form, start - base, end - base
                elif form <= spans.TOKEN and role != REFUSED:
                    used = spans.add_member(forms, bounds, members, used, np.int64(cell), start - base, end - base)
                elif form == spans.LIST and WHOLE_BAG <= role <= FOUND:
                    spans.open_list(forms, bounds, np.int64(cell))
                else:
                    forms[cell] = spans.OTHER
                output = outputs[uint64(output), NEXT_OUTPUT]

            while level:
                at = tokens.next_token(at)
                if byte_at(at) | LOWER != tokens.CLOSE_OBJECT:
                    break
                level, at = level - 1, at + 1
                parent, parent_start, index = stack[level, 0], stack[level, 1], stack[level, 2]
            if not level:
                break
            if index >= 0:
                mark = np.int64(_mixed(uint64(parent << 32) * P2, uint64(index)))
                stop, index = edges[slot_of(edges, mark), TO_STOP], index + 1
                stop = stops[parent, EACH_STOP] if stop == NO_STOP else stop
                continue

            cells = address_of(forms) + row * width, address_of(bounds) + 16 * row * width
            at, taken = _take_plain_members(
                at, parent, parent_start, address_of(edges), len(edges) - 1, address_of(claimed), *cells, base
            )
            end, is_escaped = tokens.closing_quote(at + 1)
            start, at, top_keys = at + 1, tokens.next_token(end + 2), top_keys + (taken + 1) * (level == 1)
            if is_escaped:
                end = tokens.unescape(start, end)
            mark = key_mark(start, end, parent)
            edge = slot_of(edges, mark)
            stop, claim = edges[edge, TO_STOP], edges[edge, FIRST_CLAIM]
            while claim < edges[edge, LAST_CLAIM]:
                place, claim = uint64(claims[uint64(claim)]), claim + 1
                is_doubtful |= claimed[place] == parent_start
                claimed[place] = parent_start
            while len(replaced) and claim < edges[edge, LAST_UNDER]:
                replaced[uint64(row * width + claims[uint64(claim)])], claim = True, claim + 1
            if stop == NO_STOP and 2 * stranger_count < len(strangers):
                stranger_count += _note_stranger(strangers, mark, parent, start - base, end - base, at)
        shapes[row, DEPTH], shapes[row, KEYS], shapes[row, IS_DOUBTFUL] = deepest, top_keys, is_doubtful
