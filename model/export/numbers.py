"""A number's bucket, and so its key, inside a graph."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from onnstream.model.conversions import slots
from onnstream.model.encoding import keys
from onnstream.model.encoding.columns import Column
from onnstream.model.export.graph import Graph, integers
from onnstream.model.export.sides import signed


class Ladder(NamedTuple):
    """The buckets floor(2 ln |x|), and where each begins by the encoder's own arithmetic."""

    lowest: int
    starts: np.ndarray  # float64, rising


class Bucketed(NamedTuple):
    keys: str  # [rows, fields]
    possible: np.ndarray  # every key that it may give


@cache
def _ladder(bucket_of: Callable[[float], float], least: float, most: float, slack: float) -> Ladder:
    """`slack` is the share by which a start may be off its true place."""

    def start_of(bucket: int) -> float:
        """Floats of one sign are in the order of their bits."""
        near = np.clip(math.exp(bucket / 2) * np.array([1 - slack, 1 + slack]), least, most).view(np.int64)
        bits = range(max(near[0] - 2, 1), near[1] + 2)
        return _float_of(bits[0] + bisect_left(bits, bucket, key=lambda each: int(bucket_of(_float_of(each)))))

    lowest, highest = int(bucket_of(least)), int(bucket_of(most))
    return Ladder(lowest, np.array([0, *map(start_of, range(lowest + 1, highest + 1))]))


def _float_of(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


def _numeric_bucket(number: float) -> int:
    return keys.bucket_of(number, ())


def _scaled_bucket(number: float) -> float:
    return float(slots.size_buckets(np.array([number], np.float32))[0])


def _rung(graph: Graph, size: str, ladder: Ladder, fields: int) -> str:
    """A runtime's logarithm may differ in its last bit. So it only names the nearest start, which is then compared."""
    doubled = graph.Mul(graph.Log(graph.Sqrt(size)), np.float64(4))  # no root is subnormal
    nearest = graph.Add(doubled, np.float64(0.5 - ladder.lowest))
    nearest = graph.cast(graph.Clip(nearest, np.float64(1), np.float64(len(ladder.starts) - 1)), np.int64)
    return graph.Sub(nearest, graph.cast(graph.Less(size, graph.take(ladder.starts, nearest, -1, fields)), np.int64))


def is_present(graph: Graph, numbers: str) -> str:
    return graph.Less(graph.Abs(numbers), np.float64(math.inf))


def numeric_keys(graph: Graph, numbers: str, columns: list[Column]) -> Bucketed:
    """A field's table has the keys of the positive numbers' buckets, then of the negative ones', and then of zero."""
    ladder = _ladder(_numeric_bucket, np.finfo(np.float64).smallest_subnormal, np.finfo(np.float64).max, 1e-12)
    sizes = range(ladder.lowest, ladder.lowest + len(ladder.starts))
    buckets = [*sizes, *(size + keys.NEGATIVE_BUCKETS for size in sizes), keys.ZERO_BUCKET]
    present = is_present(graph, numbers)
    numbers = graph.Where(present, numbers, np.float64(0))
    places = _rung(graph, graph.Abs(numbers), ladder, len(columns))
    places = graph.Add(places, graph.Where(graph.Less(numbers, np.float64(0)), np.int64(len(sizes)), np.int64(0)))
    places = graph.Where(graph.Equal(numbers, np.float64(0)), np.int64(len(buckets) - 1), places)
    if most := max(len(column.edges) for column in columns):
        edges = np.array([[*column.edges, *[math.inf] * (most - len(column.edges))] for column in columns])
        passed = graph.cast(graph.GreaterOrEqual(graph.Unsqueeze(numbers, integers(2)), edges), np.int64)
        places = graph.Where(np.array([bool(each.edges) for each in columns]), graph.sum_over(passed, 2), places)
    tables = [
        signed(
            [keys.bucket_key(bucket, each.seed) for bucket in (range(len(each.edges) + 1) if each.edges else buckets)]
        )
        for each in columns
    ]
    return _look_up(graph, places, present, tables, signed([column.read(None)[0] for column in columns]))


def scaled_conversion_keys(graph: Graph, numbers: str, columns: list[Column]) -> Bucketed:
    """The conversion model buckets a scaled field. Its defaults are among the numbers already."""
    ladder = _ladder(_scaled_bucket, 1e-31, 2e38, 1e-4)
    present = is_present(graph, numbers)
    numbers = graph.Where(present, numbers, np.float64(0))
    is_negative = graph.Less(graph.cast(numbers, np.float32), np.float32(0))
    places = _rung(graph, graph.Abs(numbers), ladder, len(columns))
    places = graph.Add(places, graph.Where(is_negative, np.int64(len(ladder.starts)), np.int64(0)))
    inside = (ladder.starts * 1.2).clip(1e-31).astype(np.float32)
    tables = [signed(slots.bucketed(np.array(own, np.uint64), np.r_[inside, -inside])) for own in scaled_keys(columns)]
    missing = np.array([keys.text_key("", column.seed) for column in columns], np.uint64)
    return _look_up(graph, places, present, tables, signed(slots.bucketed(missing, np.zeros(len(columns), np.float32))))


def scaled_keys(columns: list[Column]) -> list[int]:
    return [keys.bucket_key(keys.SCALED_BUCKET, column.seed) for column in columns]


def _look_up(graph: Graph, places: str, present: str, tables: list[np.ndarray], if_missing: np.ndarray) -> Bucketed:
    table, firsts = np.concatenate([if_missing, *tables]), np.cumsum([len(tables), *map(len, tables[:-1])])
    places = graph.Where(present, graph.Add(places, firsts), np.arange(len(tables)))
    return Bucketed(graph.take(table, places, -1, len(tables)), table)
