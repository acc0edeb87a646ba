"""What the compiled walks read alike. Each checks its bounds, and gives -1 for a position where the bytes are bad."""

import numpy as np
from numba import int64, uint64

from onnstream.model.encoding.memory import word_at
from onnstream.model.kernels.compiling import inlined_part, part
from onnstream.model.kernels.simd import address_of
from onnstream.stream.formats.binary.plan import END_CHILD, FIRST_CHILD, NODE, NUMBER, OTHERS, TEXT_END, TEXT_START

PADDING = 8
_TOP_BITS = np.uint64(0x8080808080808080)


@inlined_part
def read_varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """Its 64 bits as a signed number, and the position after it. After a position of -1 comes -1 again."""
    if uint64(at) < uint64(end) and data[uint64(at)] < 0x80:
        return int64(data[uint64(at)]), at + 1
    value = shift = 0
    while uint64(at) < uint64(end):
        byte = int64(data[uint64(at)])
        if shift == 63 and byte > 1:
            break
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, -1


@inlined_part
def unzigzag(value: int) -> int:
    return int64(uint64(value) >> uint64(1)) ^ -(value & 1)


@inlined_part
def read_zigzag(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A signed number, as Avro, Kafka's records and a registry's message indexes write one."""
    value, at = read_varint(data, at, end)
    return unzigzag(value), at


@inlined_part
def read_fixed(data: np.ndarray, at: int, end: int, size: int) -> tuple[int, int]:
    if size > end - at:
        return 0, -1
    word = int64(word_at(address_of(data) + at))  # the data's padding allows that
    return word if size == 8 else word & (1 << 8 * size) - 1, at + size


@inlined_part
def is_utf8(data: np.ndarray, start: int, end: int) -> bool:
    """Reads by words, so the data needs PADDING after it."""
    while end - start > 8:
        if word_at(address_of(data) + start) & _TOP_BITS:
            return _is_utf8_beyond_ascii(data, start, end)
        start += 8
    last = word_at(address_of(data) + start) & _TOP_BITS >> uint64(64 - 8 * (end - start) & 63)
    return not last or _is_utf8_beyond_ascii(data, start, end)


@part
def _is_utf8_beyond_ascii(data: np.ndarray, at: int, end: int) -> bool:
    while at < end:
        first = data[at]
        at += 1
        if first < 0x80:
            continue
        following = 1 + (first >= 0xE0) + (first >= 0xF0)
        if not 0xC2 <= first <= 0xF4 or following > end - at:
            return False
        # The second byte's range rules out overlong forms, surrogates, and what lies past U+10FFFF.
        low = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
        high = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
        for _ in range(following):
            if not low <= data[at] <= high:
                return False
            at, low, high = at + 1, 0x80, 0xBF
    return True


@inlined_part
def numbered_child(nodes: np.ndarray, children: np.ndarray, node: int, number: int) -> int:
    """-1 if there is none. The children are in order of their numbers, which mostly have no gaps."""
    low, end = nodes[uint64(node), FIRST_CHILD], nodes[uint64(node), END_CHILD]
    if low == end:
        return -1
    guess = low + number - children[uint64(low), NUMBER]
    if low <= guess < end and children[uint64(guess), NUMBER] == number:
        return guess
    high = end
    while low < high:
        middle = (low + high) >> 1
        if children[uint64(middle), NUMBER] < number:
            low = middle + 1
        else:
            high = middle
    return low if low < end and children[uint64(low), NUMBER] == number else -1


@inlined_part
def item_node(nodes: np.ndarray, children: np.ndarray, node: int, index: int) -> int:
    child = numbered_child(nodes, children, node, index)
    return nodes[node, OTHERS] if child < 0 else children[child, NODE]


@part
def keyed_child(nodes: np.ndarray, children: np.ndarray, node: int, data: np.ndarray, start: int, end: int) -> int:
    """-1 if there is none. The plan's texts lie at the start of the data."""
    for child in range(nodes[node, FIRST_CHILD], nodes[node, END_CHILD]):
        text = children[child, TEXT_START]
        if children[child, TEXT_END] - text == end - start:
            same = 0
            while same < end - start and data[text + same] == data[start + same]:
                same += 1
            if same == end - start:
                return child
    return -1
