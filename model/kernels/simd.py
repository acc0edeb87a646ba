"""Vector instructions for Numba, on float32s at an address.

LLVM leaves a loop over ten floats scalar. These take an embedding as a few vectors, such as eight lanes and two. Its
size is part of the type of their `vector` argument, so a kernel is compiled once for each embedding size.
"""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onnstream.model.kernels.compiling import part, summing_part

FLOAT_BYTES = 4
LINE_BYTES = 64
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLAGS = ("reassoc", "contract")


class _Vector(np.ndarray):
    _numba_type_: Any  # spares each call the typing of this argument, which Numba does in Python for strings


@cache
def vector_of(size: int) -> np.ndarray:
    """An empty array of strings of that size, since their type's name, and so a kernel's symbol, spells it out."""
    vector = np.empty(0, f"S{size}").view(_Vector)
    vector._numba_type_ = types.Array(types.CharSeq(size), 1, "C")
    return vector


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    """A part would be compiled again for each type of array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(64))

    return types.int64(array), generate


def _size_of(vector: Any) -> int:
    return vector.dtype.count


def _pieces(builder: Any, vector: Any, *addresses: Any) -> Iterator[list[Any]]:
    """For each power of two in the size, a pointer to that piece at each address."""
    size, done = _size_of(vector), 0
    while done < size:
        lanes = 1 << (size - done).bit_length() - 1
        yield [lanes_at(builder, builder.add(at, at.type(done * FLOAT_BYTES)), lanes) for at in addresses]
        done += lanes


def lanes_at(builder: Any, address: Any, lanes: int) -> Any:
    return builder.inttoptr(address, ir.VectorType(_FLOAT, lanes).as_pointer())


def load_lanes(builder: Any, pointer: Any) -> Any:
    return builder.load(pointer, align=FLOAT_BYTES)


def in_every_lane(builder: Any, vector: Any, value: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.count)(None))


def scaled_lanes(builder: Any, scale: Any, pointer: Any) -> Any:
    lanes = load_lanes(builder, pointer)
    return builder.fmul(in_every_lane(builder, lanes.type, scale), lanes, flags=_FLAGS)


def _add_up(builder: Any, wide: Any, narrow: Any) -> Any:
    """Folds `wide` in halves until it has the lanes of `narrow`, and adds that."""
    while wide.type.count > narrow.type.count:
        half = ir.VectorType(_INT, wide.type.count // 2)
        low, high = (builder.shuffle_vector(wide, wide, half([*range(at, at + half.count)])) for at in (0, half.count))
        wide = builder.fadd(low, high, flags=_FLAGS)
    return builder.fadd(wide, narrow, flags=_FLAGS)


@intrinsic
def size_of(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.int64, _size_of(vector))

    return types.int64(vector), generate


@intrinsic
def load(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return load_lanes(builder, builder.inttoptr(arguments[0], _FLOAT.as_pointer()))

    return types.float32(types.int64), generate


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _FLOAT.as_pointer()))

    return types.void(types.int64, types.float32), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Starts to bring a line into the cache. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), generate


@part
def prefetch_floats(address: int, count: int) -> None:
    for at in range(0, count * FLOAT_BYTES, LINE_BYTES):
        prefetch(address + at)


@summing_part
def total(first: int, count: int) -> np.float32:
    so_far = np.float32(0)
    for at in range(count):
        so_far += load(first + at * FLOAT_BYTES)
    return so_far


@intrinsic
def dot(typing: Any, vector: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        products = [
            builder.fmul(load_lanes(builder, of_left), load_lanes(builder, of_right), flags=_FLAGS)
            for of_left, of_right in _pieces(builder, vector, *arguments[1:])
        ]
        one_lane = ir.VectorType(_FLOAT, 1)([-0.0])
        total = reduce(lambda wide, narrow: _add_up(builder, wide, narrow), [*products, one_lane])
        return builder.extract_element(total, _INT(0))

    return types.float32(vector, types.int64, types.int64), generate


@intrinsic
def set_scaled(typing: Any, vector: Any, target: Any, scale: Any, source: Any) -> Any:
    """target = scale * source"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for to, of in _pieces(builder, vector, arguments[1], arguments[3]):
            builder.store(scaled_lanes(builder, arguments[2], of), to, align=FLOAT_BYTES)

    return types.void(vector, types.int64, types.float32, types.int64), generate


@intrinsic
def add_scaled(typing: Any, vector: Any, target: Any, scale: Any, source: Any) -> Any:
    """target += scale * source"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for to, of in _pieces(builder, vector, arguments[1], arguments[3]):
            total = builder.fadd(load_lanes(builder, to), scaled_lanes(builder, arguments[2], of), flags=_FLAGS)
            builder.store(total, to, align=FLOAT_BYTES)

    return types.void(vector, types.int64, types.float32, types.int64), generate


def _widener(lanes: int) -> Any:
    def widen(typing: Any, target: Any, source: Any) -> Any:
        """From finite float16s. By their bits, but for whole vectors on a processor with an instruction for it."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            halves, words, floats = (ir.VectorType(kind, lanes) for kind in (ir.IntType(16), _INT, _FLOAT))
            bits = builder.load(builder.inttoptr(arguments[1], halves.as_pointer()), align=2)
            if lanes > 1 and "+f16c" in context.codegen().magic_tuple()[2]:
                wide = builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
                builder.store(wide, builder.inttoptr(arguments[0], floats.as_pointer()), align=FLOAT_BYTES)
                return
            bits = builder.sext(bits, words)
            size = builder.and_(bits, words(0x7FFF))
            normal = builder.add(builder.shl(size, words(13)), words(127 - 15 << 23))
            tiny = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), words)
            size = builder.select(builder.icmp_signed("<", size, words(1 << 10)), tiny, normal)
            signed = builder.or_(size, builder.and_(bits, words(-(1 << 31))))
            builder.store(signed, builder.inttoptr(arguments[0], words.as_pointer()), align=FLOAT_BYTES)

        return types.void(types.int64, types.int64), generate

    return intrinsic(widen)


_widen_one, _widen_eight = _widener(1), _widener(8)


@part
def widen(target: int, source: int, count: int) -> None:
    """Writes so many float16s as float32s."""
    for at in range(0, count - 7, 8):
        _widen_eight(target + at * FLOAT_BYTES, source + at * 2)
    for at in range(count - count % 8, count):
        _widen_one(target + at * FLOAT_BYTES, source + at * 2)
