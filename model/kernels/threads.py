"""How much of the machine this process has, and how many threads it should run."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)

_POOLS = ["omp", "tbb", "workqueue"]  # by default, an installed TBB would win


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, within its container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        if (cgroup / files[0]).exists():
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                return max(1, min(cores, math.floor(int(quota) / int(period))))
    return cores


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes, within the container's limit."""
    files = (cgroup / name for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = (file.read_text().strip() for file in files if file.exists())
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def default_threads() -> int:
    """Past eight, the threads of one step wait for each other more than they work."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() else min(available_cpus(), 8)


def _swap_threads(in_torch: int, in_numba: int) -> tuple[int, int]:
    """Returns the counts that they had."""
    # torch comes first, so that Numba finds its OpenMP runtime loaded and the two share one pool of threads.
    import torch  # noqa: I001
    import numba

    pools, numba.config.THREADING_LAYER_PRIORITY = numba.config.THREADING_LAYER_PRIORITY, _POOLS
    before = torch.get_num_threads(), numba.get_num_threads()  # which has Numba choose its pool, once and for all
    numba.config.THREADING_LAYER_PRIORITY = pools
    numba.set_num_threads(max(1, min(in_numba, numba.config.NUMBA_NUM_THREADS)))
    torch.set_num_threads(max(1, in_torch))
    return before


@contextmanager
def borrowed_threads(count: int) -> Iterator[None]:
    """For work inside another's program, whose own counts come back afterwards."""
    before = _swap_threads(count, count)
    try:
        yield
    finally:
        _swap_threads(*before)


def use_threads(count: int) -> None:
    import numba

    _swap_threads(count, count)
    if count > 1 and sys.platform == "linux" and numba.threading_layer() != "omp":
        log.warning(
            "Numba runs its own pool of threads (%s) beside torch's, and the two slow each other down. "
            "Install the system's OpenMP runtime, which is libgomp1 on Debian and Ubuntu",
            numba.threading_layer(),
        )
