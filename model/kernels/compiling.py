"""How Numba compiles the kernels. A first start waits for it, so nothing is built that isn't needed.

Every kernel takes one of these decorators, and never Numba's own `cache=True`: see caching.py. Give a kernel no record
arrays. Numba names their types by a counter of the process, so kernels that two runs cached could share a symbol.
"""

from collections.abc import Callable
from typing import Any

from numba import njit

from onnstream.model.kernels.caching import KernelCache


def _cached(**options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        dispatcher = njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy", **options)(function)
        dispatcher._cache = KernelCache(function)
        return dispatcher

    return decorate


# Called from Python, and cached between starts.
kernel = _cached()
threaded_kernel = _cached(parallel={"prange": True})

# Called from a kernel. These allocate nothing, and so keep no count of references, which threads would fight over.
_PART = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}
part = njit(**_PART)
summing_part = njit(**_PART, fastmath={"reassoc", "contract"})  # may add in any order, which lets it use vectors
inlined_part = njit(**_PART, forceinline=True)  # for a hot one that takes many arrays, which are slow to pass
