"""The hidden layers, forward and backward, for a block of events at a time.

An event has one row of `values`: each layer's inputs and a 1 after them, so that a bias is its matrix's last row, then
the last layer's output, and then the slopes of all those. The first inputs are many, so their slopes replace them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import part
from onnstream.model.kernels.matrices import LINE, TILE, aligned, sum_short_rows, transpose
from onnstream.model.kernels.simd import FLOAT_BYTES, LINE_BYTES, address_of, load, prefetch, store

# Columns of Layers.spans, which has a row for each layer's inputs and one for the output. The places are in bytes.
SIZE, WIDTH, VALUES, SLOPES, WEIGHTS, TURNED = range(6)
ZERO, ONE = np.float32(0), np.float32(1)


class Layers(NamedTuple):
    spans: np.ndarray
    weights: np.ndarray  # as Dense has them: each layer's [inputs + 1, units]
    gradient: np.ndarray
    turned: np.ndarray  # [2, floats]: those two again, with each layer as [units, width]
    in_order: np.ndarray  # int32 [TILE]
    # Where a block's slopes are not 0: each event's units, and then each unit's events.
    members: np.ndarray  # int32 [TILE + units, TILE or units]
    slopes: np.ndarray
    counts: np.ndarray


def _in_lines(floats: int) -> int:
    """An odd number of them, or rows that lie under one another would crowd into a few of the cache's sets."""
    return (-(-floats // LINE) | 1) * LINE


def layers_over(sizes: Sequence[int], weights: np.ndarray, gradient: np.ndarray) -> Layers:
    size, width = np.array(sizes), np.array([_in_lines(size + 1) for size in sizes])
    values, matrices, turned = (
        np.r_[0, floats.cumsum()] for floats in (width, (size[:-1] + 1) * size[1:], width[:-1] * size[1:])
    )
    slopes = np.r_[0, values[1:-1] + values[-1] - values[1]]
    spans = np.column_stack([size, width, FLOAT_BYTES * np.column_stack([values[:-1], slopes, matrices, turned])])
    lists = TILE + max(sizes[1:]), max(TILE, *sizes[1:]) + 1
    members, counts = np.zeros(lists, np.int32), np.zeros(lists[0], np.int64)
    in_order = np.arange(TILE, dtype=np.int32)
    return Layers(spans, weights, gradient, aligned(2, turned[-1]), in_order, members, aligned(*lists), counts)


def values_for(layers: Layers, events: int) -> np.ndarray:
    return aligned(events, _in_lines(layers.spans[-1, SLOPES] // FLOAT_BYTES + 1))


@part
def forward(layers: Layers, values: int, row_bytes: int, events: int) -> None:
    """`values` is the address of the block's first row."""
    spans, in_order = layers.spans, address_of(layers.in_order)
    for layer in range(len(spans) - 1):
        size, units = spans[layer, SIZE], spans[layer + 1, SIZE]
        inputs, outputs = values + spans[layer, VALUES], values + spans[layer + 1, VALUES]
        for row in range(inputs, inputs + events * row_bytes, row_bytes):
            store(row + size * FLOAT_BYTES, ONE)
            for at in range(size if layer else 0):
                value = load(row + at * FLOAT_BYTES)
                store(row + at * FLOAT_BYTES, ZERO if value <= ZERO else value)  # a NaN passes, as it does in torch
        for first in range(0, size + 1, TILE):
            tile = address_of(layers.weights) + spans[layer, WEIGHTS] + first * units * FLOAT_BYTES
            count = min(TILE, size + 1 - first)
            for event in range(events):
                to, scales = outputs + event * row_bytes, inputs + event * row_bytes + first * FLOAT_BYTES
                sum_short_rows(to, first > 0, units, tile, units * FLOAT_BYTES, in_order, scales, count)


@part
def _list_slopes(layers: Layers, outputs: int, slopes: int, row_bytes: int, events: int, units: int) -> None:
    """Those of the units whose output passed the ReLU, which are about two in five."""
    members, weights, counts = layers.members, layers.slopes, layers.counts
    for unit in range(units):
        counts[TILE + unit] = 0
    for event in range(events):
        count = np.uint64(0)
        for unit in range(units):
            at, own = event * row_bytes + unit * FLOAT_BYTES, np.uint64(TILE + unit)
            slope, passes, place = load(slopes + at), not load(outputs + at) <= ZERO, np.uint64(counts[own])
            members[event, count], weights[event, count] = unit, slope
            members[own, place], weights[own, place] = event, slope
            count, counts[own] = count + np.uint64(passes), place + np.uint64(passes)
        counts[event] = count


@part
def _backward_block(layers: Layers, values: int, row_bytes: int, events: int, adds: bool) -> None:
    spans, counts, list_bytes = layers.spans, layers.counts, layers.members.strides[0]
    members, weights = address_of(layers.members), address_of(layers.slopes)
    for layer in range(len(spans) - 2, -1, -1):
        units, width = spans[layer + 1, SIZE], spans[layer, WIDTH]
        _list_slopes(
            layers, values + spans[layer + 1, VALUES], values + spans[layer + 1, SLOPES], row_bytes, events, units
        )
        for first in range(0, width, TILE):
            offset, piece, unit_bytes = first * FLOAT_BYTES, min(TILE, width - first), width * FLOAT_BYTES
            inputs, slopes = values + spans[layer, VALUES] + offset, values + spans[layer, SLOPES] + offset
            tile = address_of(layers.turned) + spans[layer, TURNED] + offset
            for unit in range(units):
                to, own = tile + layers.turned.strides[0] + unit * unit_bytes, (TILE + unit) * list_bytes
                sum_short_rows(to, adds, piece, inputs, row_bytes, members + own, weights + own, counts[TILE + unit])
            for event in range(events):
                to, own = slopes + event * row_bytes, event * list_bytes
                for line in range(TILE * FLOAT_BYTES, 2 * TILE * FLOAT_BYTES, LINE_BYTES):
                    prefetch(to + line)
                sum_short_rows(to, False, piece, tile, unit_bytes, members + own, weights + own, counts[event])


@part
def backward(layers: Layers, values: np.ndarray, lessons: np.ndarray, events: int) -> None:
    """From the loss's slope in each logit: writes the weights' gradient, and the slopes of the first inputs."""
    spans, turned, row_bytes = layers.spans, address_of(layers.turned), values.strides[0]
    for event in range(events):
        row = address_of(values) + event * row_bytes
        store(row + spans[-1, VALUES], ONE)  # no ReLU follows it
        store(row + spans[-1, SLOPES], lessons[event, 0])
    for layer in range(len(spans) - 1):
        to, of = turned + spans[layer, TURNED], address_of(layers.weights) + spans[layer, WEIGHTS]
        rows, units = spans[layer, SIZE] + 1, spans[layer + 1, SIZE]
        transpose(to, spans[layer, WIDTH] * FLOAT_BYTES, of, units * FLOAT_BYTES, rows, units)
    for first in range(0, events, TILE):
        _backward_block(layers, address_of(values) + first * row_bytes, row_bytes, min(TILE, events - first), first > 0)
    for layer in range(len(spans) - 1):
        to = address_of(layers.gradient) + spans[layer, WEIGHTS]
        of = turned + layers.turned.strides[0] + spans[layer, TURNED]
        rows, units = spans[layer, SIZE] + 1, spans[layer + 1, SIZE]
        transpose(to, units * FLOAT_BYTES, of, spans[layer, WIDTH] * FLOAT_BYTES, units, rows)
