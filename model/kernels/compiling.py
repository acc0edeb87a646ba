"""How Numba compiles the kernels. A first start waits for it, so nothing is built that isn't needed."""

from numba import njit

# Called from Python, and cached between starts.
kernel = njit(cache=True, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
threaded_kernel = njit(cache=True, nogil=True, no_cfunc_wrapper=True, error_model="numpy", parallel={"prange": True})

# Called from a kernel. These allocate nothing, and so keep no count of references, which threads would fight over.
_PART = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}
part = njit(**_PART)
summing_part = njit(**_PART, fastmath={"reassoc", "contract"})  # may add in any order, which lets it use vectors
