"""Walks Protobuf's bytes and finds the wanted values.

It is sure only of a message that is sound and is written in the usual way. The library judges every other: one that is
broken, has a group, gives a field twice, or comes near a limit.
"""

import numpy as np
from numba import int64, uint64

from onnstream.model.encoding import spans
from onnstream.model.kernels.compiling import inlined_part, kernel, part
from onnstream.stream.formats.binary import writing
from onnstream.stream.formats.binary.plan import (
    END_CHILD,
    FIRST_CHILD,
    IS_IMPLICIT,
    IS_ODD,
    KIND,
    MARK,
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
    numbered_child,
    read_fixed,
    read_varint,
    read_zigzag,
    unzigzag,
)
from onnstream.stream.formats.binary.writing import Sheet, write_value

# A kind's last three bits are its wire type.
_VARINT, _EIGHT_BYTES, _DELIMITED, _GROUP, _FOUR_BYTES = 0, 1, 2, 3, 5
INT32, INT64, UINT32, UINT64, SINT32, SINT64, BOOL, ENUM, NULL = range(_VARINT, 72, 8)
FIXED64, SFIXED64, DOUBLE = range(_EIGHT_BYTES, 24, 8)
FIXED32, SFIXED32, FLOAT = range(_FOUR_BYTES, 24, 8)
STRING, BYTES, TIMESTAMP = range(_DELIMITED, 24, 8)
GROUP = _GROUP
# A message's SIZE counts its implicit fields, and its SCALE is 1 if any of those is wanted. A wrapper adds no level to
# the JSON.
MESSAGE, WRAPPER, REPEATED, MAP = range(128 + _DELIMITED, 160, 8)

_MOST_FRAMES = 64  # the library stops at 100
_FIRST_KEY = 1 << 3 | _DELIMITED


@kernel
def read_index(data: np.ndarray, at: int) -> tuple[int, int]:
    """One of the numbers by which a framed message names its type, and the position after it."""
    return read_zigzag(data, at, len(data))


@kernel
def read_count(data: np.ndarray) -> tuple[int, int]:
    """The unsigned number that the bytes start with, and its size."""
    return read_varint(data, int64(0), len(data))


@kernel
def walk_messages(
    plan: WalkPlan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int, nesting: int, most_zeros: int
) -> np.ndarray:
    """Which messages it is sure of."""
    sure = np.empty(len(starts), np.bool_)
    frames = np.empty((_MOST_FRAMES, 4), np.int64)
    # For each child: where the last message that held it starts, and how many items it had there.
    marks = np.full((len(plan.children), 2), -1, np.int64)
    first_cell, forms = int64(0), sheet[1]
    for message in range(len(starts)):
        sure[message] = _walk(
            plan, sheet, frames, marks, starts[message], ends[message], first_cell, nesting, most_zeros
        )
        if sure[message]:
            first_cell += width
        else:
            for cell in range(first_cell, first_cell + width):
                forms[cell] = spans.NOWHERE
    return sure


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
    zeros_left: int,
) -> bool:
    nodes, children, leaves, data = plan.nodes, plan.children, plan.leaves, sheet[0]
    if nodes[0, IS_ODD] or nodes[0, SIZE] > zeros_left or nesting < 2:
        return False
    zeros_left -= nodes[0, SIZE]
    # The message that is being read: its node, its start, its end, and the levels of JSON down to its own.
    holder, start, level = int64(0), at, int64(nodes[0, KIND] == MESSAGE)
    depth = packed_end = field = wire = int64(0)
    while True:
        if at == end:
            if nodes[uint64(holder), SCALE] and not _write_zeros(plan, sheet, marks, holder, start, first_cell):
                return False
            if not depth:
                return True
            depth -= 1
            holder, start, end, level = frames[depth, 0], frames[depth, 1], frames[depth, 2], frames[depth, 3]
            continue

        is_packed = at < packed_end
        if not is_packed:
            tag, after = read_varint(data, at, end)
            if not at < after <= at + 5 or not 8 <= tag < 1 << 32:
                return False
            at, wire = after, tag & 7
            field = numbered_child(nodes, children, holder, tag >> 3)
        value, at = _read_wire(data, at, packed_end if is_packed else end, wire)
        if at < 0:
            return False
        if field < 0:
            if nodes[holder, KIND] == WRAPPER:  # the library drops a map's entry that has an unknown field
                return False
            continue

        node, mark = children[uint64(field), NODE], uint64(children[uint64(field), MARK])
        kind, inner_level = nodes[uint64(node), KIND], level
        is_again = marks[mark, 0] == start
        marks[mark, 0] = start
        if kind >= REPEATED:
            inner_level += 1
            if nodes[uint64(node), IS_ODD]:
                return False
            if not is_again:
                marks[mark, 1] = 0
            item_wire = nodes[nodes[node, OTHERS], KIND] & 7
            if wire == _DELIMITED and item_wire != _DELIMITED:
                if item_wire == _GROUP:
                    return False
                packed_end, at, wire = at, value, item_wire
                continue
            if kind == REPEATED:
                node = item_node(nodes, children, node, marks[mark, 1])
                marks[mark, 1] += 1
            else:
                node = _entry_node(plan, marks, data, node, start, value, at) if wire == _DELIMITED else -1
                if node < 0:
                    return False
            kind = nodes[uint64(node), KIND]
        elif is_again:
            return False
        if wire != kind & 7 or nodes[uint64(node), IS_ODD]:
            return False

        if kind >= MESSAGE:
            frames[depth, 0], frames[depth, 1], frames[depth, 2], frames[depth, 3] = holder, start, end, level
            holder, start, end, level = node, value, at, inner_level + (kind == MESSAGE)
            at, depth, zeros_left = start, depth + 1, zeros_left - nodes[uint64(node), SIZE]
            if depth == len(frames) or level >= nesting or zeros_left < 0:  # its lists need one more level
                return False
        elif kind == STRING and not is_utf8(data, value, at):
            return False
        elif nodes[uint64(node), TAKEN_AS]:
            shape, one, two = int64(writing.SPAN), value, at
            if kind != STRING:
                shape, one, two = _meaning(nodes, children, data, node, value, at)
            if not write_value(sheet, nodes, leaves, node, first_cell, shape, one, two):
                return False


@inlined_part
def _read_wire(data: np.ndarray, at: int, end: int, wire: int) -> tuple[int, int]:
    """A number's bits or where delimited bytes start, and the position after them."""
    if wire == _VARINT:
        return read_varint(data, at, end)
    if wire == _DELIMITED:
        size, start = read_varint(data, at, end)
        return start, start + size if at < start <= at + 4 and size <= end - start else -1
    if wire != _EIGHT_BYTES and wire != _FOUR_BYTES:
        return 0, -1
    return read_fixed(data, at, end, 8 if wire == _EIGHT_BYTES else 4)


@inlined_part
def _entry_node(
    plan: WalkPlan, marks: np.ndarray, data: np.ndarray, node: int, holder_start: int, at: int, end: int
) -> int:
    """The node for a map's entry, by its key. -1 where the key is not the entry's first field, or comes twice."""
    nodes, children = plan.nodes, plan.children
    if nodes[node, FIRST_CHILD] == nodes[node, END_CHILD]:
        return nodes[node, OTHERS]
    if at == end or data[at] != _FIRST_KEY:
        return -1
    key, key_end = _read_wire(data, at + 1, end, int64(_DELIMITED))
    child = keyed_child(nodes, children, node, data, key, key_end) if key_end >= 0 else -1
    if child < 0:
        return nodes[node, OTHERS]
    is_again = marks[child, 0] == holder_start
    marks[child, 0] = holder_start
    return -1 if is_again else children[child, NODE]


@inlined_part
def _write_zeros(plan: WalkPlan, sheet: Sheet, marks: np.ndarray, holder: int, start: int, first_cell: int) -> bool:
    nodes, children = plan.nodes, plan.children
    for field in range(nodes[holder, FIRST_CHILD], nodes[holder, END_CHILD]):
        if children[uint64(field), IS_IMPLICIT] and marks[uint64(field), 0] != start:
            node = children[uint64(field), NODE]
            shape, one, two = _meaning(nodes, children, sheet[0], node, int64(0), int64(0))
            if nodes[node, IS_ODD] or not write_value(sheet, nodes, plan.leaves, node, first_cell, shape, one, two):
                return False
    return True


@inlined_part
def _meaning(
    nodes: np.ndarray, children: np.ndarray, data: np.ndarray, node: int, value: int, end: int
) -> tuple[int, int, int]:
    """The shape and the two numbers of what `_read_wire` gave."""
    kind = nodes[uint64(node), KIND]
    if kind in (INT64, SFIXED64):
        return writing.SIGNED, value, 0
    if kind in (INT32, SFIXED32):
        return writing.SIGNED, int64(np.int32(value)), 0
    if kind == STRING:
        return writing.SPAN, value, end
    if kind in (UINT32, FIXED32):
        return writing.SIGNED, value & 0xFFFFFFFF, 0
    if kind in (UINT64, FIXED64):
        return writing.UNSIGNED, value, 0
    if kind in (SINT32, SINT64):
        return writing.SIGNED, unzigzag(value & 0xFFFFFFFF if kind == SINT32 else value), 0
    if kind in (BOOL, DOUBLE, FLOAT):
        return writing.BOOLEAN if kind == BOOL else writing.DOUBLE if kind == DOUBLE else writing.SINGLE, value, 0
    if kind == ENUM:
        symbol = numbered_child(nodes, children, node, int64(np.int32(value)))
        if symbol >= 0:
            return writing.SPAN, children[symbol, TEXT_START], children[symbol, TEXT_END]
    elif kind == NULL:
        return writing.SPAN, 0, 0
    elif kind == BYTES:
        return writing.SPAN if is_utf8(data, value, end) else writing.BINARY, value, end
    elif kind == TIMESTAMP:
        return _timestamp(data, value, end)
    return writing.UNSPELLED, 0, 0


@part
def _timestamp(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    seconds = nanoseconds = 0
    if at < end and data[at] == 1 << 3:
        seconds, at = read_varint(data, at + 1, end)
    if 0 <= at < end and data[at] == 2 << 3:
        nanoseconds, at = read_varint(data, at + 1, end)
    return writing.UTC_TIME if at == end else writing.UNSPELLED, seconds, nanoseconds
