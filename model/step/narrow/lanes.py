"""How a kernel on one thread takes plan after plan from another.

It never returns to Python between two, since it would wait there for the interpreter's lock. The plans lie in lanes of
one buffer. One pipe brings it a byte that names the next lane, and another takes a byte back for each that is done.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onnstream.model.kernels.compiling import part

STOP = 255  # in place of a lane
NO_PIPES = (-1, -1)  # for one step, from the first lane


def _passing_a_byte(call: str) -> Any:
    def pass_byte(typing: Any, pipe: Any, byte: Any) -> Any:
        """Returns the byte after the call."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = ir.FunctionType(cgutils.intp_t, [cgutils.int32_t, cgutils.voidptr_t, cgutils.intp_t])
            place = cgutils.alloca_once_value(builder, builder.trunc(arguments[1], cgutils.int8_t))
            builder.call(
                cgutils.get_or_insert_function(builder.module, kind, call), [arguments[0], place, kind.args[2](1)]
            )
            return builder.zext(builder.load(place), ir.IntType(64))

        return types.int64(types.int32, types.int64), generate

    return intrinsic(pass_byte)


_read, _write = _passing_a_byte("read"), _passing_a_byte("write")


@part
def next_lane(pipes: tuple[int, int], done: int) -> int:
    """Waits for it. `done` is the last one, or at first STOP."""
    orders, replies = pipes
    if orders < 0:
        return 0 if done == STOP else STOP
    if done != STOP:
        _write(replies, done)
    return int(_read(orders, STOP))


@intrinsic
def in_lane(typing: Any, plan: Any, offset: Any) -> Any:
    """The plan whose arrays lie so many bytes after this one's."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        moved = []
        for kind, value in zip(plan, cgutils.unpack_tuple(builder, arguments[0]), strict=True):
            array = context.make_array(kind)(context, builder, value)
            array.data = cgutils.pointer_add(builder, array.data, arguments[1])
            array.meminfo = array.meminfo.type(None)  # borrowed, so that no reference is counted
            moved.append(array._getvalue())
        return context.make_tuple(builder, plan, moved)

    return plan(plan, types.int64), generate
