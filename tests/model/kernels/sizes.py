"""As a program, with NUMBA_CACHE_DIR: compiles a kernel for each size in a process of its own, then mixes them.

The processes are forked, which spares each the imports and gives all the same counters: the worst case for a clash.
"""

import json
import multiprocessing

import numba
import numpy as np

from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel, part

SIZES = (4, 5, 8, 10)


@part
def double(vector, address):
    simd.set_scaled(vector, address, 2.0, address)


@kernel
def double_first(vector, numbers):
    double(vector, simd.address_of(numbers))


def doubled(sizes):
    """For each size, 16 ones of which so many were doubled; and how many kernels had to be compiled."""
    results = {}
    for size in sizes:
        double_first(simd.vector_of(size), numbers := np.ones(16, np.float32))
        results[size] = numbers.tolist()
    return {"results": results, "compiled": sum(double_first.stats.cache_misses.values())}


def in_new_processes(jobs):
    with multiprocessing.get_context("fork").Pool(len(jobs), maxtasksperchild=1) as pool:
        return pool.map_async(doubled, jobs, chunksize=1).get(timeout=400)


if __name__ == "__main__":
    numba.njit(lambda: 0)()  # loads the compiler once for all
    print(json.dumps([in_new_processes([[size] for size in SIZES]), in_new_processes([SIZES, SIZES[::-1]])]))
