"""A narrow layer's matrix product, a tile of rows and units at a time.

For the few rows of an auction, a call into BLAS costs more than its arithmetic, and rounds by the shape of the product.
Here each sum is made in the order of its inputs, so a row gets the same bits among any others.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onnstream.model.kernels.compiling import kernel
from onnstream.model.kernels.matrices import aligned
from onnstream.model.kernels.simd import FLOAT_BYTES, LINE_BYTES, address_of, in_every_lane
from onnstream.model.serving.passes import END_ROW, FIRST_ROW, INPUTS, PLACES

_UNITS = LINE_BYTES // FLOAT_BYTES
_ROWS = 4  # with AVX2, their eight sums keep both multipliers busy
_BLOCK_ROWS = 32  # stay in the cache while each panel passes over them
_FLOAT, _INDEX = ir.FloatType(), ir.IntType(64)
_SUMS = ir.VectorType(_FLOAT, _UNITS)


def padded(rows: np.ndarray) -> np.ndarray:
    """With units of zeros to fill the last tile."""
    filled = np.zeros((len(rows), rows.shape[1] + -rows.shape[1] % _UNITS), np.float32)
    filled[:, : rows.shape[1]] = rows
    return filled


def panels_of(weight: np.ndarray) -> np.ndarray:
    """[tiles, inputs, a tile's units], with each input's weights in one line of the cache."""
    by_tile = padded(weight).reshape(len(weight), -1, _UNITS).swapaxes(0, 1)
    panels = aligned(*by_tile.shape)
    panels[:] = by_tile
    return panels


@intrinsic
def _multiply_tile(typing: Any, x: Any, out: Any, rows: Any, weights: Any, initial: Any, floor: Any) -> Any:
    """`x` and `out` are an address and a stride. `weights` is a panel's address, that of the places, and their count.

    Where there are fewer rows than a tile has, the last is worked out again.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, out, weights = (cgutils.unpack_tuple(builder, arguments[at]) for at in (0, 1, 3))
        (panel, places, count), last = weights, builder.sub(arguments[2], _INDEX(1))
        kind = ir.FunctionType(_SUMS, [_SUMS] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{_UNITS}f32")

        def item(kind: Any, address: Any, index: Any) -> Any:
            return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

        def rows_of(address: Any, stride: Any) -> list[Any]:
            numbers = [builder.select(builder.icmp_signed("<", last, _INDEX(n)), last, _INDEX(n)) for n in range(_ROWS)]
            return [builder.add(address, builder.mul(stride, number)) for number in numbers]

        initial = builder.load(item(_SUMS, arguments[4], _INDEX(0)), align=FLOAT_BYTES)
        sums, inputs = [cgutils.alloca_once_value(builder, initial) for _ in range(_ROWS)], rows_of(*x)
        with cgutils.for_range(builder, count) as loop:
            place = builder.load(item(_INDEX, places, loop.index))
            line = builder.load(item(_SUMS, panel, place), align=FLOAT_BYTES)
            for total, row in zip(sums, inputs, strict=True):
                factor = in_every_lane(builder, _SUMS, builder.load(item(_FLOAT, row, loop.index)))
                builder.store(builder.call(multiply_add, [factor, line, builder.load(total)]), total)
        floor = in_every_lane(builder, _SUMS, arguments[5])
        for total, row in zip(map(builder.load, sums), rows_of(*out), strict=True):
            raised = builder.select(builder.fcmp_ordered("<", total, floor), floor, total)
            builder.store(raised, item(_SUMS, row, _INDEX(0)), align=FLOAT_BYTES)

    pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
    return types.void(pair, pair, types.int64, triple, types.int64, types.float32), generate


@kernel
def multiply(
    x: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    panels: np.ndarray,
    initial: np.ndarray,
    floor: float,
    out: np.ndarray,
) -> None:
    """For each run: out[rows] = maximum(initial[run] + x[rows, :inputs] @ weight[its places], floor).

    A run is given as a pass is, and may end past the last row. Every array is contiguous.
    """
    for run in range(len(runs)):
        first, end = runs[run, FIRST_ROW], runs[run, END_ROW] if runs[run, END_ROW] < len(x) else len(x)
        own_places = address_of(places) + runs[run, PLACES] * places.strides[0]
        for block in range(first, end, _BLOCK_ROWS):
            for tile in range(len(panels)):
                weights = address_of(panels) + tile * panels.strides[0], own_places, runs[run, INPUTS]
                sums = address_of(initial) + run * initial.strides[0] + tile * LINE_BYTES
                for row in range(block, block + _BLOCK_ROWS if block + _BLOCK_ROWS < end else end, _ROWS):
                    source = address_of(x) + row * x.strides[0], x.strides[0]
                    target = address_of(out) + row * out.strides[0] + tile * LINE_BYTES, out.strides[0]
                    _multiply_tile(source, target, end - row, weights, sums, floor)
