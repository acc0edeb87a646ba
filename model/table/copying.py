"""Copies rows of a table that lies on the host, for a snapshot, and keeps the memory that they go to."""

import weakref
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel
from onnstream.model.kernels.simd import FLOAT_BYTES

LARGEST_HALF = 65504.0
_HALF_BYTES, _LANES = 2, 8
_BYTES_AHEAD = 2048  # rows lie apart, so each is fetched while those before it are copied


class KeptMemory:
    """For one array at a time. The first touch of a fresh page costs more than the copy into it."""

    def __init__(self, most_bytes: int) -> None:
        self._bytes = np.empty(most_bytes, np.uint8)  # which take memory only as far as they are written
        self._lent: weakref.ref[np.ndarray] | None = None

    def empty(self, shape: tuple[int, int], dtype: str) -> np.ndarray:
        """Fresh memory, while the last array or any view of it lives."""
        if self._lent and self._lent() is not None:
            return np.empty(shape, dtype)
        lent = np.frombuffer(self._bytes.data, dtype, shape[0] * shape[1])  # views name this one as their base
        self._lent = weakref.ref(lent)
        return lent.reshape(shape)


def copy_rows(table: np.ndarray, rows: np.ndarray, target: np.ndarray) -> bool:
    """From float32 to the same or to float16, where a larger number becomes the largest. `target` is contiguous.

    Says whether the rows were finite.
    """
    picked = np.ascontiguousarray(rows, np.int64)
    return _copy_rows(table.ctypes.data, table.strides[0], picked, target.ctypes.data, target.shape[1], target.itemsize)


def _copier(lanes: int) -> Any:
    def copy(typing: Any, target: Any, source: Any, is_narrow: Any) -> Any:
        """So many numbers. The result is 0 if all are finite."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            floats = ir.VectorType(ir.FloatType(), lanes)
            numbers = builder.load(builder.inttoptr(arguments[1], floats.as_pointer()), align=FLOAT_BYTES)

            def store(stored: Any) -> None:
                builder.store(stored, builder.inttoptr(arguments[0], stored.type.as_pointer()), align=_HALF_BYTES)

            with builder.if_else(arguments[2]) as (narrow, wide):
                with narrow:
                    store(_as_halves(builder, numbers, lanes > 1 and "+f16c" in context.codegen().magic_tuple()[2]))
                with wide:
                    store(numbers)
            zeros = builder.fsub(numbers, numbers)  # NaN for what is not finite
            faults = builder.bitcast(builder.fcmp_unordered("uno", zeros, zeros), ir.IntType(lanes))
            return builder.zext(faults, ir.IntType(64))

        return types.int64(types.int64, types.int64, types.boolean), generate

    return intrinsic(copy)


def _as_halves(builder: Any, numbers: Any, has_instruction: bool) -> Any:
    """The bits of the nearest float16s. A tie goes to the even one."""
    floats = numbers.type
    halves, words = (ir.VectorType(ir.IntType(size), floats.count) for size in (16, 32))
    for past, bound in ((">", floats(LARGEST_HALF)), ("<", floats(-LARGEST_HALF))):
        numbers = builder.select(builder.fcmp_ordered(past, numbers, bound), bound, numbers)
    if has_instruction:
        return builder.bitcast(builder.fptrunc(numbers, ir.VectorType(ir.HalfType(), floats.count)), halves)
    bits = builder.bitcast(numbers, words)
    size = builder.and_(bits, words(0x7FFFFFFF))
    is_odd = builder.and_(builder.lshr(size, words(13)), words(1))
    normal = builder.lshr(builder.add(builder.add(size, is_odd), words(0xFFF - (127 - 15 << 23))), words(13))
    beside_a_half = builder.fadd(builder.bitcast(size, floats), floats(0.5))  # whose last bit is a float16's smallest
    tiny = builder.sub(builder.bitcast(beside_a_half, words), words(126 << 23))
    half = builder.select(builder.icmp_signed("<", size, words(127 - 14 << 23)), tiny, normal)
    half = builder.select(builder.icmp_signed(">", size, words(0xFF << 23)), words(0x7E00), half)
    return builder.trunc(builder.or_(half, builder.and_(builder.lshr(bits, words(16)), words(0x8000))), halves)


_copy_one, _copy_lanes = _copier(1), _copier(_LANES)


@kernel
def _copy_rows(table: int, stride: int, rows: np.ndarray, target: int, width: int, number_bytes: int) -> bool:
    ahead, is_narrow, faults = 1 + _BYTES_AHEAD // (stride + simd.LINE_BYTES), number_bytes == _HALF_BYTES, 0
    for at in range(len(rows)):
        if at + ahead < len(rows):
            for line in range(0, width * FLOAT_BYTES + simd.LINE_BYTES, simd.LINE_BYTES):
                simd.prefetch(table + rows[at + ahead] * stride + line)
        source = table + rows[at] * stride
        if width < _LANES:
            for column in range(width):
                faults |= _copy_one(target + column * number_bytes, source + column * FLOAT_BYTES, is_narrow)
        else:
            for start in range(0, width, _LANES):
                column = start if start + _LANES <= width else width - _LANES  # the last overlaps the one before
                faults |= _copy_lanes(target + column * number_bytes, source + column * FLOAT_BYTES, is_narrow)
        target += width * number_bytes
    return faults == 0
