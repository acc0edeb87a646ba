"""The two operations from which a kernel builds its matrix products, on float32s at an address.

A call into a BLAS needs the interpreter, and can't skip the zeros that a ReLU leaves.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onnstream.model.kernels.compiling import inlined_part, part
from onnstream.model.kernels.simd import FLOAT_BYTES, LINE_BYTES, lanes_at, load, load_lanes, scaled_lanes, store

LINE = LINE_BYTES // FLOAT_BYTES
TILE = 64  # a row of so many floats stays in registers, and a square of them in the first cache
_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def aligned(*shape: int) -> np.ndarray:
    """Zeros that start at a line of the cache. Pages that stay untouched cost nothing."""
    floats = np.zeros(np.prod(shape) + LINE, np.float32)
    return floats[-floats.ctypes.data % LINE_BYTES // FLOAT_BYTES :][: np.prod(shape)].reshape(shape)


def _sum_piece(builder: Any, lanes: int, offset: Any, arguments: Any) -> None:
    target, adds, _, source, row_bytes, members, weights, count = arguments
    to, first = lanes_at(builder, builder.add(target, offset), lanes), builder.add(source, offset)
    total = cgutils.alloca_once(builder, to.type.pointee)
    builder.store(to.type.pointee(None), total)
    with builder.if_then(adds):
        builder.store(load_lanes(builder, to), total)
    with cgutils.for_range(builder, count) as loop:
        member, weight = (
            builder.load(builder.gep(builder.inttoptr(array, kind.as_pointer()), [loop.index]))
            for array, kind in ((members, _INT), (weights, _FLOAT))
        )
        row = lanes_at(builder, builder.add(first, builder.mul(builder.sext(member, _LONG), row_bytes)), lanes)
        builder.store(builder.fadd(builder.load(total), scaled_lanes(builder, weight, row), flags=["contract"]), total)
    builder.store(builder.load(total), to, align=FLOAT_BYTES)


@intrinsic
def _sum_rows(
    typing: Any, target: Any, adds: Any, width: Any, source: Any, row_bytes: Any, members: Any, weights: Any, count: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size = builder.mul(arguments[2], _LONG(FLOAT_BYTES))
        with cgutils.for_range(builder, builder.udiv(arguments[2], _LONG(TILE))) as loop:
            _sum_piece(builder, TILE, builder.mul(loop.index, _LONG(TILE * FLOAT_BYTES)), arguments)
        for lanes in (TILE >> shift for shift in range(1, TILE.bit_length())):  # the rest, by the bits of its size
            with builder.if_then(cgutils.is_true(builder, builder.and_(arguments[2], _LONG(lanes)))):
                _sum_piece(builder, lanes, builder.and_(size, _LONG(-2 * lanes * FLOAT_BYTES)), arguments)

    return types.void(types.int64, types.boolean, *[types.int64] * 6), generate


@part
def sum_rows(
    target: int, adds: bool, width: int, source: int, row_bytes: int, members: int, weights: int, count: int
) -> None:
    """Writes or adds a weighted sum of some rows. `members` is the address of their numbers, as int32s."""
    _sum_rows(target, adds, width, source, row_bytes, members, weights, count)


@intrinsic
def _sum_tile(
    typing: Any, target: Any, adds: Any, width: Any, source: Any, row_bytes: Any, members: Any, weights: Any, count: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _sum_piece(builder, TILE, _LONG(0), arguments)

    return types.void(types.int64, types.boolean, *[types.int64] * 6), generate


@inlined_part
def sum_short_rows(
    target: int, adds: bool, width: int, source: int, row_bytes: int, members: int, weights: int, count: int
) -> None:
    """The same, with no call where the rows are a tile wide."""
    if width == TILE:
        _sum_tile(target, adds, width, source, row_bytes, members, weights, count)
    else:
        sum_rows(target, adds, width, source, row_bytes, members, weights, count)


@intrinsic
def _transpose_four(typing: Any, target: Any, target_row_bytes: Any, source: Any, source_row_bytes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, of = (
            [lanes_at(builder, builder.add(first, builder.mul(step, _LONG(row))), 4) for row in range(4)]
            for first, step in (arguments[:2], arguments[2:])
        )
        rows, halves = [load_lanes(builder, row) for row in of], [[0, 4, 1, 5], [2, 6, 3, 7]]
        for _ in range(2):
            rows = [
                builder.shuffle_vector(rows[at], rows[at + 2], ir.VectorType(_INT, 4)(half))
                for at in range(2)
                for half in halves
            ]
        for row, pointer in zip(rows, to, strict=True):
            builder.store(row, pointer, align=FLOAT_BYTES)

    return types.void(*[types.int64] * 4), generate


@part
def transpose(target: int, target_row_bytes: int, source: int, source_row_bytes: int, rows: int, columns: int) -> None:
    """`rows` and `columns` are the source's."""
    whole_rows, whole_columns = rows & -4, columns & -4
    for first in range(0, whole_rows, 16):  # which fill a line of the target
        for column in range(0, whole_columns, 4):
            for row in range(first, min(first + 16, whole_rows), 4):
                to = target + column * target_row_bytes + row * FLOAT_BYTES
                of = source + row * source_row_bytes + column * FLOAT_BYTES
                _transpose_four(to, target_row_bytes, of, source_row_bytes)
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            value = load(source + row * source_row_bytes + column * FLOAT_BYTES)
            store(target + column * target_row_bytes + row * FLOAT_BYTES, value)
