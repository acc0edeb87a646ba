"""Vector instructions for Numba, on float32s at an address.

LLVM leaves a loop over ten floats scalar. These take an embedding as one vector, whose length is part of the type of
their `vector` argument, so a kernel is compiled once for each embedding size.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT_BYTES = 4
_FLOAT = ir.FloatType()
_FLAGS = ("reassoc", "contract")


@cache
def vector_of(size: int) -> np.ndarray:
    return np.empty(0, [("lanes", np.float32, (size,))])


def _type_of(vector: Any) -> ir.VectorType:
    return ir.VectorType(_FLOAT, vector.dtype.size // FLOAT_BYTES)


def _load(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=FLOAT_BYTES)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=FLOAT_BYTES)


@intrinsic
def size_of(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.int64, _type_of(vector).count)

    return types.int64(vector), generate


@intrinsic
def load(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(builder, arguments[0], _FLOAT)

    return types.float32(types.int64), generate


@intrinsic
def copy(typing: Any, vector: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store(builder, arguments[1], _load(builder, arguments[2], _type_of(vector)))

    return types.void(vector, types.int64, types.int64), generate


@intrinsic
def dot(typing: Any, vector: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = _type_of(vector)
        products = builder.fmul(_load(builder, arguments[1], kind), _load(builder, arguments[2], kind), flags=_FLAGS)
        add_up = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOAT, [_FLOAT, kind]), f"llvm.vector.reduce.fadd.v{kind.count}f32"
        )
        return builder.call(add_up, [_FLOAT(-0.0), products], fastmath=_FLAGS)

    return types.float32(vector, types.int64, types.int64), generate


@intrinsic
def add_scaled(typing: Any, vector: Any, target: Any, scale: Any, source: Any) -> Any:
    """target += scale * source"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind, index = _type_of(vector), ir.IntType(32)
        first_lane = builder.insert_element(kind(ir.Undefined), arguments[2], index(0))
        scales = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(index, kind.count)(None))
        scaled = builder.fmul(scales, _load(builder, arguments[3], kind), flags=_FLAGS)
        _store(builder, arguments[1], builder.fadd(_load(builder, arguments[1], kind), scaled, flags=_FLAGS))

    return types.void(vector, types.int64, types.float32, types.int64), generate
