"""How Numba compiles the kernels. A first start waits for it, so nothing is built that isn't needed.

Every kernel takes one of these decorators, and never Numba's own `cache=True`: see caching.py. Give a kernel no record
arrays. Numba names their types by a counter of the process, so kernels that two runs cached could share a symbol.
Nor assign an array to a slice: the message for a wrong shape alone takes Numba seconds to compile.
"""

from collections.abc import Callable
from typing import Any

from numba import njit, types
from numba.core.compiler_lock import global_compiler_lock

from onnstream.model.kernels.caching import KernelCache
from onnstream.model.kernels.compiler import KernelCompiler, with_room

_EVERY = {"no_cfunc_wrapper": True, "error_model": "numpy", "pipeline_class": KernelCompiler}


def _compiled(**options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        dispatcher = njit(**_EVERY, **options)(function)
        template_for = dispatcher.get_call_template
        # Or each constant that it is given would have it compiled anew, and so would a counter that starts at one.
        dispatcher.get_call_template = lambda given, named: template_for(tuple(map(types.unliteral, given)), named)
        return dispatcher

    return decorate


def _cached(**options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        dispatcher = _compiled(nogil=True, **options)(function)
        dispatcher._cache = cache = KernelCache(function)
        load_or_compile = dispatcher.compile

        def compile_in_turn(signature: Any) -> Any:
            with global_compiler_lock, cache.turn:
                return with_room(load_or_compile, signature)

        dispatcher.compile = compile_in_turn
        return dispatcher

    return decorate


# Called from Python, and cached between starts.
kernel = _cached()
threaded_kernel = _cached(parallel={"prange": True})

# Called from a kernel. These allocate nothing, and so keep no count of references, which threads would fight over.
_PART = {"no_cpython_wrapper": True, "_nrt": False}
part = _compiled(**_PART)
summing_part = _compiled(**_PART, fastmath={"reassoc", "contract"})  # may add in any order, which lets it use vectors
inlined_part = _compiled(**_PART, forceinline=True)  # for a hot one that takes many arrays, which are slow to pass
