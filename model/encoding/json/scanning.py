"""One pass over valid JSON events that finds each column's value, by the tables that routes.py makes."""

import numpy as np
from numba import uint64

from model.encoding import spans
from model.encoding.json import tokens
from model.encoding.text import byte_at
from model.encoding.xxh64 import P1, P2, little_endian
from model.kernels.compiling import kernel, part

# A stop is a place in an event that some column's name leads through. Its outputs are the columns that end there.
FIRST_OUTPUT, LAST_OUTPUT, EACH_STOP, INDEXES = range(4)
COLUMN, ROLE = range(2)
SINGLE, WHOLE_BAG, FOUND, MEMBER, REFUSED = range(5)  # a bag takes a list whole, what [*] has found, or one member
# An edge leads from a stop by a key or an index. Its claims are the columns that can be reached through it.
MARK, TO_STOP, FIRST_CLAIM, LAST_CLAIM = range(4)
NO_STOP = -1

DEPTH, KEYS = range(2)  # the shape of an event: its levels, and the keys at the top
STOP, START, END, IS_NESTED, STRANGER_MARK = range(5)  # a stranger is a key that leads to no column


@part
def _mixed(mark: np.uint64, word: np.uint64) -> np.uint64:
    mark = (mark ^ word) * P1
    return mark ^ mark >> uint64(32)


@part
def _key_mark(data: np.ndarray, start: int, end: int, stop: int) -> int:
    mark = uint64(stop << 32 | end - start + 1) * P2
    while end - start >= 8:
        mark, start = _mixed(mark, little_endian(data, start, 8)), start + 8
    return np.int64(_mixed(mark, little_endian(data, start, 8) & uint64((1 << 8 * (end - start)) - 1)))


@part
def _slot_of(table: np.ndarray, mark: int, mark_column: int, stop_column: int) -> np.uint64:
    """The row of a hash table that has this mark, or else the free one where it would go."""
    slot = uint64(mark & len(table) - 1)
    while table[slot, mark_column] != mark and table[slot, stop_column] != NO_STOP:
        slot = uint64(np.int64(slot) + 1 & len(table) - 1)
    return slot


@part
def _take(
    forms: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    used: int,
    cell: int,
    role: int,
    form: int,
    start: int,
    end: int,
) -> int:
    if form <= spans.ODD_TOKEN and role <= WHOLE_BAG:
        forms[uint64(cell)], bounds[uint64(cell), 0], bounds[uint64(cell), 1] = form, start, end
    elif form <= spans.TOKEN and role != REFUSED:
        return spans.add_member(forms, bounds, members, used, cell, start, end)
    elif form == spans.LIST and WHOLE_BAG <= role <= FOUND:
        spans.open_list(forms, bounds, cell)
    else:
        forms[uint64(cell)] = spans.OTHER
    return used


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
) -> None:
    """Fills in the spans of the events at `starts`, their shapes, and up to half of the hash table `strangers`.

    `claimed` has, for each claim, the start of the last object that made it. An object that makes one twice repeats a
    key, or has a name both flat and nested. All cells of its event then become OTHER.
    """
    width = len(forms) // max(len(starts), 1)
    used = stranger_count = 0
    for row in range(len(starts)):
        at, stop, level, deepest, top_keys, is_doubtful = starts[row], 0, 0, 0, 0, False
        parent, parent_start, index = NO_STOP, 0, 0  # of the container around `at`; an object's index is -1
        while True:
            byte, start = byte_at(data, at), at
            if byte == tokens.QUOTE:
                end, is_escaped = tokens.closing_quote(data, at + 1)
                form, start, at = spans.TEXT, at + 1, end + 1
                if is_escaped and stop != NO_STOP:
                    end = tokens.unescape(data, start, end)
            elif not tokens.opens(byte):
                form, end, at = tokens.bare_token(data, at)
            elif stop == NO_STOP:
                form = end = 0
                at, depth = tokens.skip_container(data, at)
                deepest = max(deepest, level + depth)
            else:
                form, end = spans.LIST if byte == tokens.OPEN_LIST else spans.OTHER, at
                stack[level, 0], stack[level, 1], stack[level, 2] = parent, parent_start, index
                parent, parent_start, index = stop, at, 0 if form == spans.LIST else -1
                level, at = level + 1, at + 1
                deepest = max(deepest, level)
            if stop != NO_STOP:
                for output in range(stops[uint64(stop), FIRST_OUTPUT], stops[uint64(stop), LAST_OUTPUT]):
                    cell, role = row * width + outputs[uint64(output), COLUMN], outputs[uint64(output), ROLE]
                    used = _take(forms, bounds, members, used, cell, role, np.int64(form), start, end)

            while level:
                at = tokens.next_token(data, at)
                if not tokens.closes(byte_at(data, at)):
                    break
                level, at = level - 1, at + 1
                parent, parent_start, index = stack[level, 0], stack[level, 1], stack[level, 2]
            if not level:
                break
            if index >= 0:
                stop = NO_STOP
                if index < stops[parent, INDEXES]:
                    mark = np.int64(_mixed(uint64(parent << 32) * P2, uint64(index)))
                    stop = edges[_slot_of(edges, mark, np.int64(MARK), np.int64(TO_STOP)), TO_STOP]
                stop, index = stops[parent, EACH_STOP] if stop == NO_STOP else stop, index + 1
                continue

            end, is_escaped = tokens.closing_quote(data, at + 1)
            start, at, top_keys = at + 1, tokens.next_token(data, end + 1), top_keys + (level == 1)
            if is_escaped:
                end = tokens.unescape(data, start, end)
            mark = _key_mark(data, start, end, parent)
            edge = _slot_of(edges, mark, np.int64(MARK), np.int64(TO_STOP))
            stop = edges[edge, TO_STOP]
            for claim in range(edges[edge, FIRST_CLAIM], edges[edge, LAST_CLAIM]):
                is_doubtful |= claimed[uint64(claims[uint64(claim)])] == parent_start
                claimed[uint64(claims[uint64(claim)])] = parent_start
            if stop == NO_STOP and 2 * stranger_count < len(strangers):
                slot = _slot_of(strangers, mark, np.int64(STRANGER_MARK), np.int64(STOP))
                stranger_count += strangers[slot, STOP] == NO_STOP
                strangers[slot, STRANGER_MARK], strangers[slot, STOP] = mark, parent
                strangers[slot, START], strangers[slot, END] = start, end
                inside = tokens.next_token(data, at + 1) if byte_at(data, at) == tokens.OPEN_LIST else at
                strangers[slot, IS_NESTED] = byte_at(data, inside) == tokens.OPEN_OBJECT
        shapes[row, DEPTH], shapes[row, KEYS] = deepest, top_keys
        for cell in range(row * width, (row + 1) * width if is_doubtful else 0):
            forms[cell] = spans.OTHER
