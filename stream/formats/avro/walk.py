"""Walks Avro's bytes: it checks every length and count against the bytes that are there, and finds the wanted values.

fastavro believes what a message claims, so it is given only messages that this walk has been through.
"""

import numpy as np
from numba import int64

from onnstream.model.encoding import spans
from onnstream.model.kernels.compiling import inlined_part, kernel, part
from onnstream.stream.formats.binary import writing
from onnstream.stream.formats.binary.plan import (
    END_CHILD,
    FIRST_CHILD,
    IS_ODD,
    KIND,
    NODE,
    OTHERS,
    SCALE,
    SIZE,
    TAKEN_AS,
    TEXT_END,
    TEXT_START,
    WalkPlan,
)
from onnstream.stream.formats.binary.reading import (
    is_utf8,
    item_node,
    keyed_child,
    read_fixed,
    read_zigzag,
)
from onnstream.stream.formats.binary.writing import Sheet, write_value

NULL, BOOLEAN, INTEGER, FLOAT, DOUBLE, STRING, BYTES, DECIMAL, ENUM, DATE, UTC_TIME, LOCAL_TIME = range(12)
UNION, RECORD, ARRAY, MAP = range(12, 16)

# How a walk ends. After the first three, the message's end is known.
SURE, DOUBTFUL, TOO_DEEP, FAR_TOO_DEEP, TOO_MANY, CUT_SHORT, BAD_CHOICE, BAD_TEXT, LEFT_OVER = range(9)

# Nulls and empty records take no bytes, so a few bytes could claim any number of them.
FREE_VALUES, VALUES_PER_BYTE = 1024, 4

_MOST_FRAMES = 1000
_NODE, _NEXT, _LEFT, _START = range(4)  # a frame: its next field or index, and the items left in its block


@kernel
def walk_messages(
    plan: WalkPlan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int, nesting: int, back_to_back: bool
) -> np.ndarray:
    """How each walk ended. With `back_to_back`, each message starts where the last ended, and the bounds are mended."""
    outcomes = np.full(len(starts), CUT_SHORT, np.int8)
    frames, marks = np.empty((_MOST_FRAMES, 4), np.int64), np.full(len(plan.children), -1, np.int64)
    first_cell, forms = int64(0), sheet[1]
    for message in range(len(starts)):
        if back_to_back and message:
            starts[message] = ends[message - 1]
        outcome, at = _walk(plan, sheet, frames, marks, starts[message], ends[message], first_cell, nesting)
        if outcome <= TOO_DEEP and at < ends[message] and not back_to_back:
            outcome = LEFT_OVER
        outcomes[message] = outcome
        if back_to_back:
            if outcome > TOO_DEEP:
                break
            ends[message] = at
        if outcome == SURE:
            first_cell += width
        else:
            for cell in range(first_cell, first_cell + width):
                forms[cell] = spans.NOWHERE
    return outcomes


@part
def _walk(
    plan: WalkPlan,
    sheet: Sheet,
    frames: np.ndarray,
    marks: np.ndarray,
    at: int,
    end: int,
    first_cell: int,
    nesting: int,
) -> tuple[int, int]:
    nodes, children, leaves, data = plan.nodes, plan.children, plan.leaves, sheet[0]
    outcome, start = SURE, at
    node = depth = values = int64(0)
    while True:
        kind = nodes[node, KIND]
        values += 1
        if values > FREE_VALUES + VALUES_PER_BYTE * (at - start):
            return TOO_MANY, at
        if nodes[node, IS_ODD]:
            outcome = max(outcome, DOUBTFUL)

        shape, one, two = int64(writing.SPAN), int64(0), int64(0)
        if kind == UNION or kind == ENUM:  # noqa: SIM109 (a tuple would be built)
            index, at = read_zigzag(data, at, end)
            if at < 0:
                return CUT_SHORT, at
            if not 0 <= index < nodes[node, SIZE]:
                return BAD_CHOICE, at
            child = nodes[node, FIRST_CHILD] + index
            if kind == UNION:
                node = children[child, NODE]
                continue
            if child < nodes[node, END_CHILD]:  # only a wanted enum has its symbols
                one, two = children[child, TEXT_START], children[child, TEXT_END]
        elif kind > UNION:
            if depth == len(frames):
                return FAR_TOO_DEEP, at
            frames[depth, _NODE], frames[depth, _NEXT], frames[depth, _LEFT], frames[depth, _START] = node, 0, 0, at
            depth += 1
            if depth > nesting:
                outcome = TOO_DEEP
        else:
            shape, one, two, at = _read_value(data, at, end, kind, nodes[node, SIZE], nodes[node, SCALE])
            if at < 0:
                return CUT_SHORT, at
            if kind == BOOLEAN and one > 1:
                return BAD_CHOICE, at
            if kind == STRING and not is_utf8(data, one, two):
                return BAD_TEXT, at
        is_wanted = outcome == SURE and nodes[node, TAKEN_AS] != 0
        if is_wanted and not write_value(sheet, nodes, leaves, node, first_cell, shape, one, two):
            outcome = DOUBTFUL

        # On to the next value of the innermost record, array or map that has one.
        node = -1
        while node < 0:
            if not depth:
                return outcome, at
            top = depth - 1
            holder, index = frames[top, _NODE], frames[top, _NEXT]
            frames[top, _NEXT] += 1
            if nodes[holder, KIND] == RECORD:
                child = nodes[holder, FIRST_CHILD] + index
                if child < nodes[holder, END_CHILD]:
                    node = children[child, NODE]
                else:
                    depth = top
                continue
            if not frames[top, _LEFT]:
                frames[top, _LEFT], at = _read_block_count(data, at, end)
                if at < 0:
                    return CUT_SHORT, at
                if not frames[top, _LEFT]:
                    depth = top
                    continue
            frames[top, _LEFT] -= 1
            if nodes[holder, KIND] == ARRAY:
                node = item_node(nodes, children, holder, index)
                continue
            key, at = _read_span(data, at, end, int64(-1))
            if at < 0:
                return CUT_SHORT, at
            if not is_utf8(data, key, at):
                return BAD_TEXT, at
            child = keyed_child(nodes, children, holder, data, key, at)
            node = nodes[holder, OTHERS] if child < 0 else children[child, NODE]
            if child >= 0:
                if marks[child] == frames[top, _START]:  # the key comes twice
                    outcome = max(outcome, DOUBTFUL)
                marks[child] = frames[top, _START]


@inlined_part
def _read_block_count(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    count, at = read_zigzag(data, at, end)
    if count < 0:  # then the block's size follows
        count, at = -count, read_zigzag(data, at, end)[1]
    return count, -1 if count < 0 else at


@inlined_part
def _read_span(data: np.ndarray, at: int, end: int, size: int) -> tuple[int, int]:
    """A size of -1 is read from the bytes."""
    if size < 0:
        size, at = read_zigzag(data, at, end)
    return at, at + size if at >= 0 and 0 <= size <= end - at else -1


@inlined_part
def _read_value(data: np.ndarray, at: int, end: int, kind: int, size: int, scale: int) -> tuple[int, int, int, int]:
    """Its shape, its two numbers, and the position after it."""
    if kind == NULL:
        return writing.SPAN, 0, 0, at
    if kind in (BOOLEAN, FLOAT, DOUBLE):
        bits, at = read_fixed(data, at, end, size)
        return writing.BOOLEAN if kind == BOOLEAN else writing.SINGLE if kind == FLOAT else writing.DOUBLE, bits, 0, at
    if kind in (STRING, BYTES, DECIMAL):
        start, at = _read_span(data, at, end, size)
        if at < 0 or kind == STRING:
            return writing.SPAN, start, at, at
        if kind == BYTES:
            return writing.SPAN if is_utf8(data, start, at) else writing.BINARY, start, at, at
        sign = -1 if start < at and data[start] >= 0x80 else 0
        unscaled, fits = sign, at - start <= 32
        for place in range(start, at):
            fits &= unscaled >> 55 == sign
            unscaled = unscaled << 8 | int64(data[place])
        return writing.DECIMAL if fits else writing.UNSPELLED, unscaled, scale, at
    count, at = read_zigzag(data, at, end)
    if kind in (INTEGER, DATE):
        return writing.SIGNED if kind == INTEGER else writing.DATE, count, 0, at
    seconds, fraction = divmod(count, scale)  # the scale is the count in a second
    return writing.UTC_TIME if kind == UTC_TIME else writing.LOCAL_TIME, seconds, fraction * (10**9 // scale), at
