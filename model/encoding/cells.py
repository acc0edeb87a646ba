"""Turns spans into keys and numbers. A cell that is out of the ordinary is marked odd and left to Python."""

import math

import numpy as np
from numba import int64, uint64

from onnstream.model.encoding import spans, text, values
from onnstream.model.encoding.keys import NEGATIVE_BUCKETS, SCALED_BUCKET, ZERO_BUCKET
from onnstream.model.encoding.memory import byte_at, integer_at, word_at
from onnstream.model.encoding.xxh64 import hash_bytes, hash_integer
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.kernels.simd import address_of

# A column's rule is a row in each of two tables. It points to its bucket edges, and to the keys of a missing bag.
KIND, FIRST_EDGE, LAST_EDGE, FIRST_MISSING, LAST_MISSING, IS_ALWAYS_ODD, IS_ODD_IF_MISSING = range(7)
SEED, MISSING_KEY, FALSE_KEY, TRUE_KEY, RULE_SIZE = range(7, 12)
LOW, HIGH, MISSING_NUMBER = range(3)

SMALL = 1024  # a whole number below this has its bucket's key in a table
_BAR, _COMMA, _SEMICOLON = b"|,;"
_NO_SEPARATOR = -1
_in_seconds = part(values.in_seconds)


@kernel
def read_plain_cells(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    rules: np.ndarray,
    small_keys: np.ndarray,
    keys: np.ndarray,
    numbers: np.ndarray,
    left: np.ndarray,
) -> int:
    """Reads the commonest cells: plain categories, short whole numbers to be bucketed, missing ones, and 0/1 labels.

    Lists the other cells in `left`, and returns their count. `small_keys` is [columns, SMALL].
    """
    base, width, count = address_of(data), len(rules), uint64(0)
    last_word = base + len(data) - 8
    for first in range(0, len(forms), width):
        rule, place = address_of(rules), address_of(bounds) + 16 * first
        for column in range(width):
            cell, kind = uint64(first + column), integer_at(rule + 8 * KIND)
            form, start, end = forms[cell], base + integer_at(place), base + integer_at(place + 8)
            is_left = kind != spans.BAG
            if kind > spans.BUCKETED or form > spans.TOKEN:
                if kind == spans.LABEL and spans.NOWHERE < form <= spans.TOKEN and end - start == 1:
                    numbers[cell], is_left = byte_at(start) & 1, byte_at(start) >> 1 != text.ZERO >> 1
                elif kind == spans.BUCKETED and form == spans.FLOAT:
                    number = np.int64(start - base).view(np.float64)
                    if 0 <= number < SMALL and number == int64(number):
                        keys[cell], is_left = small_keys[uint64(column), uint64(number)], False
            elif form == spans.NOWHERE or start == end:
                keys[cell], is_left = word_at(rule + 8 * MISSING_KEY), False
            elif kind == spans.CATEGORY:
                if text.is_plain(start, end) and text.truth_of(start, end) == text.NO_TRUTH:
                    keys[cell], is_left = hash_bytes(start, end, word_at(rule + 8 * SEED)), False
            elif end - start <= 8 and start <= last_word:
                whole = text.short_integer(start, end)
                if uint64(whole) < uint64(SMALL):
                    keys[cell], is_left = small_keys[uint64(column), uint64(whole)], False
                elif whole > 0 and integer_at(rule + 8 * FIRST_EDGE) == integer_at(rule + 8 * LAST_EDGE):
                    keys[cell], is_left = hash_integer(int(2 * math.log(whole)), word_at(rule + 8 * SEED)), False
            left[count], count = cell, count + uint64(is_left)
            rule, place = rule + 8 * RULE_SIZE, place + 16
    return int64(count)


@kernel
def read_cells(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    cells: np.ndarray,
    rules: np.ndarray,
    ranges: np.ndarray,
    edges: np.ndarray,
    spelling: int,
    keys: np.ndarray,
    numbers: np.ndarray,
    odd: np.ndarray,
) -> None:
    """Writes these cells' keys, numbers and oddness, and narrows a carried text's bounds to its spelling."""
    base = address_of(data)
    for place in range(len(cells)):
        cell = uint64(cells[place])
        column = cell % uint64(len(rules))
        kind, seed = rules[column, KIND], uint64(rules[column, SEED])
        form, start, end = np.int64(forms[cell]), base + bounds[cell, 0], base + bounds[cell, 1]
        is_missing = form == spans.NOWHERE or (form <= spans.TOKEN and start == end)
        if is_missing:
            pass
        elif (kind == spans.CATEGORY) | (kind == spans.CARRIED):
            if form > spans.TOKEN:
                odd[cell] = True
                continue
            start, end = text.spelled(start, end, spelling)
            is_missing, truth = start == end, text.truth_of(start, end) if spelling > 1 else text.NO_TRUTH
            if kind == spans.CARRIED:
                bounds[cell, 0], bounds[cell, 1], odd[cell] = start - base, end - base, truth != text.NO_TRUTH
            elif truth == text.NO_TRUTH:
                keys[cell] = hash_bytes(start, end, seed)
            else:
                keys[cell] = rules[column, FALSE_KEY + truth]
        else:
            number = np.int64(start - base).view(np.float64) if form == spans.FLOAT else math.nan
            if form <= spans.ODD_TOKEN:
                number = text.number_of(start, end)
                if number != number and form != spans.ODD_TOKEN:
                    is_long_time = kind == spans.TIME and end - start > 5
                    number = text.iso_time(start, end) if is_long_time else text.number_of_word(start, end)
                is_missing = number == text.NOT_GIVEN
            if rules[column, IS_ALWAYS_ODD] or not ranges[column, LOW] <= number <= ranges[column, HIGH]:
                odd[cell] = True
            elif kind <= spans.SCALED:
                bucket, edge = 0 if kind == spans.BUCKETED else SCALED_BUCKET, rules[column, FIRST_EDGE]
                if edge < rules[column, LAST_EDGE]:
                    while edge < rules[column, LAST_EDGE] and edges[edge] <= number:
                        bucket, edge = bucket + 1, edge + 1
                elif kind == spans.BUCKETED:
                    bucket = math.floor(2 * math.log(abs(number) + (number == 0)))
                    bucket += ZERO_BUCKET * (number == 0) + NEGATIVE_BUCKETS * (number < 0)
                keys[cell] = hash_integer(bucket, seed)
            elif kind == spans.LABEL:
                odd[cell], number = number != np.floor(number), 1.0 if number > 0 else 0.0
            elif kind == spans.TIME:
                number = _in_seconds(number)
            numbers[cell] = number
        if is_missing:
            keys[cell], numbers[cell] = rules[column, MISSING_KEY], ranges[column, MISSING_NUMBER]
            odd[cell] = rules[column, IS_ODD_IF_MISSING]


@kernel
def count_members(
    data: np.ndarray, forms: np.ndarray, bounds: np.ndarray, members: np.ndarray, cells: np.ndarray, least: int
) -> tuple[int, int]:
    """The most keys that these multi-valued cells can give: in all, and in the largest."""
    base, total, largest = address_of(data), 0, 0
    for bag in range(len(cells)):
        cell = uint64(cells[bag])
        count, at = least, bounds[cell, 0]
        while forms[cell] == spans.LIST and at != spans.END:
            at, count = members[at, 2], count + 1
        while forms[cell] == spans.TEXT and at < bounds[cell, 1]:
            byte = byte_at(base + at)
            at, count = at + 1, count + ((byte == _BAR) | (byte == _COMMA) | (byte == _SEMICOLON))
        total, largest = total + count, max(largest, count)
    return total, largest


@part
def _separator_in(start: int, end: int) -> int:
    """As `split_list` chooses it. There is none where spaces may be, or where a member may have a decimal comma."""
    has_bar = has_comma = has_semicolon = has_space = False
    for at in range(start, end):
        byte = byte_at(at)
        has_bar, has_comma = has_bar | (byte == _BAR), has_comma | (byte == _COMMA)
        has_semicolon, has_space = has_semicolon | (byte == _SEMICOLON), has_space | (byte == text.SPACE)
    if has_bar:
        return _NO_SEPARATOR if has_comma else _BAR
    return _COMMA if has_comma else _NO_SEPARATOR if has_space and not has_semicolon else _SEMICOLON


@kernel
def read_bags(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    cells: np.ndarray,
    rules: np.ndarray,
    missing_bags: np.ndarray,
    spelling: int,
    seen: np.ndarray,
    salt: np.uint64,
    odd: np.ndarray,
    sizes: np.ndarray,
    keys: np.ndarray,
) -> int:
    """Writes the distinct keys of each multi-valued cell, and returns their count. An odd cell has a size of 0.

    `seen` is a hash table of places in `keys`, all negative at first. Those before a cell's first key count as free.
    """
    base, used, last_slot = address_of(data), 0, uint64(len(seen) - 1)
    for bag in range(len(cells)):
        cell, first = uint64(cells[bag]), used
        column, form, at, last = cell % uint64(len(rules)), forms[cell], bounds[cell, 0], bounds[cell, 1]
        is_text, sizes[bag] = spans.NOWHERE < form <= spans.TOKEN, 0
        separator = _separator_in(base + at, base + last) if is_text and spelling > 2 else _BAR
        if odd[cell] or separator == _NO_SEPARATOR:
            continue
        if form == spans.NOWHERE:
            at = spans.END
        elif spelling > 1 and text.may_be_written_list(base + at, base + last) if is_text else form != spans.LIST:
            continue
        while at != spans.END:
            if is_text:
                start = end = at
                while end < last and byte_at(base + end) != separator:
                    end += 1
                at = end + 1 if end < last else spans.END
            else:
                start, end, at = members[uint64(at), 0], members[uint64(at), 1], members[uint64(at), 2]
            start, end = base + start, base + end
            if start < end and not text.is_plain(start, end):
                start, end = text.spelled(start, end, spelling)
            if start == end:
                continue
            truth = text.truth_of(start, end) if spelling > 1 else text.NO_TRUTH
            key = hash_bytes(start, end, uint64(rules[column, SEED]))
            key = key if truth == text.NO_TRUTH else uint64(rules[column, FALSE_KEY + truth])
            slot = key * salt >> uint64(32) & last_slot
            while seen[slot] >= first and keys[seen[slot]] != key:
                slot = slot + uint64(1) & last_slot
            if seen[slot] < first:
                keys[used], seen[slot], used = key, used, used + 1
        for missing in range(rules[column, FIRST_MISSING], rules[column, LAST_MISSING] if used == first else 0):
            keys[used], used = missing_bags[missing], used + 1
        sizes[bag] = used - first
    return used
