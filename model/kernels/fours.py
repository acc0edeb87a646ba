"""Eight embeddings at a time, for the default size of four floats. One alone fills only half of a register."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from onnstream.model.kernels.simd import FLOAT_BYTES, lanes_at, load_lanes

SIZE, AT_ONCE = 4, 8
_INT, _LONG = ir.IntType(32), ir.IntType(64)


def _shuffled(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, 8)(list(lanes)))


def _in_a_row(builder: Any, address: Any) -> list[Any]:
    """Pointers to four registers' worth, of two embeddings each."""
    return [lanes_at(builder, builder.add(address, _LONG(8 * at * FLOAT_BYTES)), 8) for at in range(4)]


def _store_dots(builder: Any, target: Any, left: Any, rights: list[Any]) -> None:
    sums = [builder.fmul(load_lanes(builder, of), by) for of, by in zip(_in_a_row(builder, left), rights, strict=True)]
    evens = 0, 2, 8, 10, 4, 6, 12, 14  # these stay within their half of a register, which is quicker
    while len(sums) > 1:
        sums = [
            builder.fadd(*(_shuffled(builder, *pair, (lane + odd for lane in evens)) for odd in (0, 1)))
            for pair in zip(sums[::2], sums[1::2], strict=True)
        ]
    in_order = _shuffled(builder, sums[0], sums[0], (0, 4, 1, 5, 2, 6, 3, 7))
    builder.store(in_order, lanes_at(builder, target, 8), align=FLOAT_BYTES)


@intrinsic
def squares(typing: Any, target: Any, source: Any) -> Any:
    """Writes each one's product with itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = arguments
        _store_dots(builder, target, source, [load_lanes(builder, each) for each in _in_a_row(builder, source)])

    return types.void(types.int64, types.int64), generate


@intrinsic
def dots(typing: Any, target: Any, left: Any, rows: Any, offset: Any) -> Any:
    """The left ones lie in a row. The right ones lie so many bytes after the eight addresses at `rows`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses = builder.inttoptr(arguments[2], _LONG.as_pointer())
        places = (builder.add(builder.load(builder.gep(addresses, [_INT(at)])), arguments[3]) for at in range(8))
        rights = [load_lanes(builder, lanes_at(builder, place, SIZE)) for place in places]
        in_twos = [_shuffled(builder, rights[at], rights[at + 1], range(8)) for at in range(0, AT_ONCE, 2)]
        _store_dots(builder, arguments[0], arguments[1], in_twos)

    return types.void(*[types.int64] * 4), generate


@intrinsic
def add_scaled(typing: Any, target: Any, scales: Any, source: Any) -> Any:
    """target += scales * source, with a scale for each embedding"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        scales = load_lanes(builder, lanes_at(builder, arguments[1], 8))
        for at, (to, of) in enumerate(zip(*(_in_a_row(builder, each) for each in arguments[::2]), strict=True)):
            spread = _shuffled(builder, scales, scales, [2 * at] * SIZE + [2 * at + 1] * SIZE)
            move = builder.fmul(spread, load_lanes(builder, of), flags=["contract"])
            builder.store(builder.fadd(load_lanes(builder, to), move, flags=["contract"]), to, align=FLOAT_BYTES)

    return types.void(*[types.int64] * 3), generate
