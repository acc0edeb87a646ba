"""As a program, with NUMBA_CACHE_DIR: compiles a real kernel for each size in a process of its own, then mixes them.

The processes are forked, which spares each the imports and gives all the same counters: the worst case for a clash.
"""

import json
import multiprocessing

import numba
import numpy as np
import torch

from onnstream.model.kernels import simd
from onnstream.model.step.backends.cpu_embeddings import gather
from onnstream.model.table.plan import PlanSize, as_numpy

SIZES = (4, 5, 8, 10)
GROUPS, VECTORS = 3, 2


def gathered(sizes):
    """For each size, twice the rows of a table that counts from 0; and how many kernels had to be compiled."""
    size_of_plan = PlanSize(GROUPS, 1, GROUPS)
    plan = as_numpy(size_of_plan.plan_over(torch.zeros(size_of_plan.words, dtype=torch.int32)))
    plan.term_starts[:], plan.term_row[:GROUPS], plan.term_weight[:] = range(GROUPS + 1), range(GROUPS), 2
    results = {}
    for size in sizes:
        table = np.arange(GROUPS * VECTORS * size, dtype=np.float32).reshape(GROUPS, -1)
        planes = np.zeros((VECTORS, GROUPS, size), np.float32)
        gather(simd.vector_of(size), table, plan, planes)
        results[size] = planes.transpose(1, 0, 2).ravel().tolist()
    return {"results": results, "compiled": sum(gather.stats.cache_misses.values())}


def in_new_processes(jobs):
    with multiprocessing.get_context("fork").Pool(len(jobs), maxtasksperchild=1) as pool:
        return pool.map_async(gathered, jobs, chunksize=1).get(timeout=400)


if __name__ == "__main__":
    numba.njit(lambda: 0)()  # loads the compiler once for all
    print(json.dumps([in_new_processes([[size] for size in SIZES]), in_new_processes([SIZES, SIZES[::-1]])]))
