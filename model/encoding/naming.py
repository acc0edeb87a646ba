"""Names the value behind a key, for a warning. A hash can't be undone, so one event in 16 keeps its categories' text.

An event's place in its source decides whether it does, so a resumed learner finds the names that it would have found.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding import keys, paths, spans, values
from onnstream.model.encoding.columns import Column
from onnstream.model.encoding.spans import Spans
from onnstream.model.encoding.xxh64 import P1
from onnstream.model.kernels.compiling import kernel

_CHOSEN_BELOW = np.uint64(2**64 // 16)
_VALUE_BYTES, _SPARE_BYTES, _COLUMN_BYTES = 512, 2048, 64  # a value that finds no room has no name
_SEPARATOR = 0xFF  # which UTF-8 lacks
LONGEST_NAME = 200
_LARGEST_BUCKET, _MOST_DIGITS = 1500, 15


def sample_text(found: Spans, columns: np.ndarray, places: np.ndarray) -> np.ndarray:
    """For each row None, or the text in these columns. `places` numbers the rows in their source."""
    draws = places.view(np.uint64) * P1
    draws = (draws ^ draws >> 32) * P1  # hashed, so that no period in the traffic hides a value
    samples, rows = np.empty(len(places), object), (draws < _CHOSEN_BELOW).nonzero()[0]
    if len(rows):
        room = _SPARE_BYTES + _COLUMN_BYTES * len(columns)
        text = np.empty(len(rows) * room, np.uint8)
        ends = _copy_text(*found, rows * (len(found.forms) // len(places)), columns, room, text).tolist()
        joined = text[: ends[-1]].tobytes()
        samples[rows] = [joined[start:end] for start, end in pairwise([0, *ends])]
    return samples


@kernel
def _copy_text(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    first_cells: np.ndarray,
    columns: np.ndarray,
    room: int,
    text: np.ndarray,
) -> np.ndarray:
    """Returns where each row's text ends."""
    ends, used = np.empty(len(first_cells), np.int64), 0
    for row in range(len(first_cells)):
        last = used + room
        for place in range(len(columns)):
            cell = np.uint64(first_cells[row] + columns[place])
            start, end, member = bounds[cell, 0], bounds[cell, 1], spans.END
            if forms[cell] == spans.LIST:
                start, end, member = 0, 0, start
            elif not spans.NOWHERE < forms[cell] <= spans.ODD_TOKEN:
                continue
            while used + min(end - start, _VALUE_BYTES) < last:
                size = min(end - start, _VALUE_BYTES)
                for at in range(size):
                    text[np.uint64(used + at)] = data[np.uint64(start + at)]
                text[used + size], used = _SEPARATOR, used + size + 1
                if member == spans.END:
                    break
                start, end, member = members[member, 0], members[member, 1], members[member, 2]
        ends[row] = used
    return ends


def name_of(column: Column, key: int, events: Batch) -> str | None:
    """From `events` that have the value. It is "" for the missing one, and None if none of them has kept its text."""
    if key == keys.text_key("", column.seed):
        return ""
    if column.kind in (spans.BUCKETED, spans.SCALED):
        return next((name for bucket, name in _buckets(column) if keys.bucket_key(bucket, column.seed) == key), None)
    samples = [] if events.sampled_text is None else list(filter(None, events.sampled_text))
    names = (text for text in _categories(column, samples[:4]) if keys.text_key(text, column.seed) == key)
    return next((name[:LONGEST_NAME] for name in names), None)


def number_in_bucket(column: Column, key: int) -> float | None:
    """A round number to which a numeric field gives this key."""
    numbers = _round_numbers(column.edges)
    return next(
        (each for each in numbers if keys.bucket_key(keys.bucket_of(each, column.edges), column.seed) == key), None
    )


def _round_numbers(edges: tuple[float, ...]) -> Iterator[float]:
    """At least one for each usual bucket, the likeliest first."""
    if edges:
        yield from (*edges, edges[0] / 2 if edges[0] > 0 else edges[0] - 1)
        return
    yield 0
    for power in sorted(range(-_MOST_DIGITS, _MOST_DIGITS + 1), key=abs):
        yield from (float(f"{sign}{digits}e{power}") for sign in "+-" for digits in (1, 2, 5, 3, 4, 8, 6, 7, 1.5))


def _categories(column: Column, samples: list[bytes]) -> Iterator[str]:
    """Every text that a key of this column may have been made from."""
    texts = [text.decode(errors="replace") for sample in samples for text in sample.split(bytes([_SEPARATOR]))]
    for value in [column.default, *range(24 if paths.function_of(column.name) else 0), *texts]:
        if column.kind == spans.BAG:
            yield from values.category_list(value, column.spelling)
        with suppress(ValueError):
            yield values.category_text(value, column.spelling)
            yield values.category_text(float(str(value)), column.spelling)  # JSON has many ways to write one number


def _buckets(column: Column) -> Iterator[tuple[int, str]]:
    if column.kind == spans.SCALED:
        yield keys.SCALED_BUCKET, "any number"
    elif edges := [f"{edge:.15g}" for edge in column.edges]:
        ranges = [f"{low} to under {high}" for low, high in pairwise(edges)]
        yield from enumerate([f"under {edges[0]}", *ranges, f"{edges[-1]} or more"])
    else:
        yield keys.ZERO_BUCKET, "0"
        for bucket in (bucket for size in range(_LARGEST_BUCKET) for bucket in (size, ~size)):
            low, high = (f"{float(f'{math.exp(min(end / 2, 709)):.3g}'):g}" for end in (bucket, bucket + 1))
            yield bucket, f"{low} to {high}"
            yield bucket + keys.NEGATIVE_BUCKETS, f"-{high} to -{low}"
