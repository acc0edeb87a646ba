"""Keeps the raw text of a few events, so that a warning can name a value of which the learner has only the key."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from onnstream.model.encoding import keys, paths, spans, values
from onnstream.model.encoding.columns import Column, field_columns
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.encoding.spans import Spans
from onnstream.model.encoding.xxh64 import hash_integer
from onnstream.model.kernels.compiling import kernel

ONE_IN = 16
_VALUE_BYTES, _LIST_BYTES = 512, 2048  # the rest is cut off, and so has no name
_NEXT_FIELD, _NEXT_MEMBER = 0xFF, 0xFE  # UTF-8 has neither
_LARGEST_BUCKET = 1500


@kernel
def _copy_text(
    data: np.ndarray,
    forms: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    width: int,
    rows: np.ndarray,
    kinds: np.ndarray,
    turn: int,
    chosen: np.ndarray,
    out: np.ndarray,
) -> None:
    """Draws one of every ONE_IN rows, and puts it and its text's end in `chosen`. Text that fits goes to `out`."""
    written = 0
    for draw in range(len(chosen)):
        choices = np.uint64(min(ONE_IN, len(rows) - draw * ONE_IN))
        row = rows[draw * ONE_IN + np.int64(hash_integer(draw, np.uint64(turn << 32)) % choices)]
        for field in range(len(kinds)):
            cell, is_bag = row * width + field, kinds[field] == spans.BAG
            form, start, end, member = forms[cell], bounds[cell, 0], bounds[cell, 1], spans.END
            if form == spans.LIST:
                start, end, member = 0, 0, start
            elif not (spans.NOWHERE < form <= spans.ODD_TOKEN and (is_bag or kinds[field] == spans.CATEGORY)):
                start = end = 0
            last = written + (_LIST_BYTES if is_bag else _VALUE_BYTES)
            while True:
                size = min(end - start, last - written)
                is_last = member == spans.END or written + size == last
                if written + size < len(out):
                    for at in range(size):
                        out[np.uint64(written + at)] = data[np.uint64(start + at)]
                    out[written + size] = _NEXT_FIELD if is_last else _NEXT_MEMBER
                written += size + 1
                if is_last:
                    break
                start, end, member = members[member, 0], members[member, 1], members[member, 2]
        chosen[draw, 0], chosen[draw, 1] = row, written


def keep_examples(found: Spans, shape: tuple[int, int], rows: np.ndarray, kinds: np.ndarray, turn: int) -> np.ndarray:
    """An example for one in ONE_IN of `rows`. The draws differ with `turn`, so that no period hides a value."""
    examples = np.empty(shape[0], object)
    if not len(rows):
        return examples
    chosen = np.empty((-(-len(rows) // ONE_IN), 2), np.int64)
    out = np.empty(32 * len(chosen) * len(kinds), np.uint8)
    _copy_text(*found, shape[1], rows, kinds, turn, chosen, out)
    if chosen[-1, 1] > len(out):
        out = np.empty(chosen[-1, 1], np.uint8)
        _copy_text(*found, shape[1], rows, kinds, turn, chosen, out)
    text = out[: chosen[-1, 1]].tobytes()
    examples[chosen[:, 0]] = [text[start:end] for start, end in pairwise([0, *chosen[:, 1].tolist()])]
    return examples


def text_of_key(features: FeatureSettings, examples: Iterable[bytes | None], field_index: int, key: int) -> str | None:
    """The value of a field that has this key: "" for the missing one, and None if no example holds it."""
    column, key = field_columns(features)[field_index], int(key)
    if key == keys.text_key("", column.seed):
        return ""
    if column.kind in (spans.BUCKETED, spans.SCALED):
        return next((words for bucket, words in _buckets(column) if keys.bucket_key(bucket, column.seed) == key), None)
    return next(
        (text for text in _texts(column, examples, field_index) if keys.text_key(text, column.seed) == key), None
    )


def _texts(column: Column, examples: Iterable[bytes | None], field_index: int) -> Iterator[str]:
    """Every text that a key of this column may have been made from."""
    spelling = column.spelling
    seen: set[object] = set()
    yield from values.category_list(column.default, spelling)
    yield values.category_text(column.default, spelling) if column.kind == spans.CATEGORY else ""
    yield from map(str, range(24) if paths.function_of(column.name) else ())
    for example in filter(None, examples):
        fields = example.split(bytes([_NEXT_FIELD]), field_index + 1)
        for raw in set(fields[field_index].split(bytes([_NEXT_MEMBER]))) - seen if field_index < len(fields) else ():
            seen.add(raw)
            text = raw.decode(errors="replace")
            yield values.category_text(text, spelling)
            yield from values.category_list(text, spelling) if column.kind == spans.BAG else ()
            with suppress(ValueError):
                yield values.category_text(float(text), spelling)


def _buckets(column: Column) -> Iterator[tuple[int, str]]:
    if column.kind == spans.SCALED:
        yield keys.SCALED_BUCKET, "any number"
    elif edges := [f"{edge:.15g}" for edge in column.edges]:
        ranges = [f"{low} to under {high}" for low, high in pairwise(edges)]
        yield from enumerate([f"under {edges[0]}", *ranges, f"{edges[-1]} or more"])
    else:
        yield keys.ZERO_BUCKET, "0"
        for bucket in sorted(range(-_LARGEST_BUCKET, _LARGEST_BUCKET), key=abs):
            low, high = (f"{float(f'{math.exp(min(end / 2, 709)):.3g}'):g}" for end in (bucket, bucket + 1))
            yield bucket, f"{low} to {high}"
            yield bucket + keys.NEGATIVE_BUCKETS, f"-{high} to -{low}"
