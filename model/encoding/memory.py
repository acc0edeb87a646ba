"""Reads bytes by address inside compiled code, one or several at a time. Nothing checks that they are there.

An array costs a call seven arguments and each index a test, which made up most of the time of a scan.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 16
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_VECTOR = ir.VectorType(_BYTE, LANES)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _reader(bits: int, result: Any) -> Any:
    def read(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.zext(_load(builder, arguments[0], ir.IntType(bits)), _WORD)

        return result(types.int64), generate

    return intrinsic(read)


# Every processor that Numba supports and torch is built for is little-endian.
byte_at, half_word_at, word_at = _reader(8, types.int64), _reader(32, types.uint64), _reader(64, types.uint64)
integer_at = _reader(64, types.int64)


def _writer(kind: Any) -> Any:
    def write(typing: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.store(builder.trunc(arguments[1], kind), builder.inttoptr(arguments[0], kind.as_pointer()))

        return types.void(types.int64, types.int64), generate

    return intrinsic(write)


set_byte, set_integer = _writer(_BYTE), _writer(_WORD)


def _finder(test: Callable[[Any, Any], Any]) -> Any:
    def find(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            bits = builder.bitcast(test(builder, _load(builder, arguments[0], _VECTOR)), ir.IntType(LANES))
            return builder.cttz(builder.or_(builder.zext(bits, _WORD), _WORD(1 << LANES)), ir.IntType(1)(1))

        return types.int64(types.int64), generate

    return intrinsic(find)


def finder_of(wanted: bytes, *, and_unprintable: bool = False) -> Any:
    """A function of an address that counts the bytes before the first of these, up to LANES.

    The unprintable ones are those below the space, and those above ASCII.
    """

    def test(builder: Any, lanes: Any) -> Any:
        found = builder.icmp_unsigned("==", lanes, _VECTOR(wanted[0]))
        for byte in wanted[1:]:
            found = builder.or_(found, builder.icmp_unsigned("==", lanes, _VECTOR(byte)))
        return builder.or_(found, builder.icmp_signed("<", lanes, _VECTOR(ord(" ")))) if and_unprintable else found

    return _finder(test)


count_digits = _finder(
    lambda builder, lanes: builder.icmp_unsigned(">", builder.sub(lanes, _VECTOR(ord("0"))), _VECTOR(9))
)
