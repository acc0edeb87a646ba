"""Starts the workers, replaces those that are killed, and drains them."""

import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import cast

from onnstream.model.errors import Failure
from onnstream.model.kernels.threads import available_cpus
from onnstream.service.http.worker import DRAIN_SECONDS, Worker
from onnstream.stream.spawning import spawning

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2


class Pool:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._context = multiprocessing.get_context("spawn")
        self._loaded = cast(MutableSequence[bool], self._context.RawArray(ctypes.c_bool, worker.settings.workers))

    def run(self, stopping: threading.Event) -> None:
        self._set_environment()
        processes = [self._start(slot) for slot in range(len(self._loaded))]
        try:
            while not stopping.wait(_WATCH_SECONDS):
                processes = [self._kept_running(process, slot) for slot, process in enumerate(processes)]
        finally:
            stopping.set()
            for listener in self._worker.listeners:
                listener.close()  # or new callers would queue on it, with no one to answer
            _drain(processes)

    def _set_environment(self) -> None:
        """These libraries read their settings once, as they are loaded, and then apply them to every thread."""
        settings = self._worker.settings
        threads = max(1, min(settings.threads, available_cpus() // settings.workers))
        for library in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
            os.environ[f"{library}_NUM_THREADS"] = str(threads)
        # Otherwise glibc hands a large request's buffers back, and the next request pays for their page faults.
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(16 << 20))
        os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(64 << 20))
        os.environ.setdefault("MALLOC_ARENA_MAX", "1")  # so that what a load has freed can be reused, or handed back
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(self._worker.cache.metrics_folder)

    def _kept_running(self, process: BaseProcess, slot: int) -> BaseProcess:
        if process.exitcode is None:
            return process
        if process.exitcode > 0:  # its own error, which another would meet too
            raise Failure(f"a worker failed with status {process.exitcode}; its error is above")
        logger.warning("Worker %d ended with status %d; starting another", process.pid, process.exitcode)
        return self._start(slot)

    @spawning()
    def _start(self, slot: int) -> BaseProcess:
        process = self._context.Process(target=self._worker.run, args=(self._loaded, slot), daemon=True)
        resource_tracker.ensure_running()  # first, since starting it resets the mask
        # Ctrl-C reaches the whole process group. Workers inherit this mask, and stop when they are told to.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with _without_main_module():
                process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return process


@contextmanager
def _without_main_module() -> Iterator[None]:
    """Or a spawned process would import the command's script, and with it every command, which takes 5 MB."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _drain(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + DRAIN_SECONDS + 2
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
