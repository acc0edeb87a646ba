"""Reads and encodes in background threads, in order and a bounded way ahead of the learner."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

_WAIT_SECONDS = 0.2
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ReadAhead(Generic[_Result]):
    def __init__(self, items: Iterator[_Item], work: Callable[[_Item], _Result], workers: int) -> None:
        self._results: queue.Queue[Future[_Result] | Exception | None] = queue.Queue(workers + 1)
        self._closing = threading.Event()
        # A daemon, because a pipe may never deliver its next line.
        self._thread = threading.Thread(target=self._read, args=(items, work, workers), daemon=True)
        self._thread.start()

    def next(self) -> _Result | None:
        """The next result, or None at the end. Raises queue.Empty after a short wait, so that a caller can stop."""
        result = self._results.get(timeout=_WAIT_SECONDS)
        if isinstance(result, Exception):
            raise result
        return None if result is None else result.result()

    def until(self, stopping: threading.Event) -> Iterator[_Result]:
        """The results, to their end or until that is set."""
        while not stopping.is_set():
            try:
                if (result := self.next()) is None:
                    return
            except queue.Empty:
                continue
            yield result

    def close(self) -> None:
        self._closing.set()
        with suppress(queue.Empty):
            while True:
                self._results.get_nowait()
        self._thread.join(1)

    def _read(self, items: Iterator[_Item], work: Callable[[_Item], _Result], workers: int) -> None:
        try:
            with ThreadPoolExecutor(workers) as pool:
                for item in items:
                    if self._closing.is_set():
                        return
                    self._results.put(pool.submit(work, item))
            self._results.put(None)
        except Exception as error:
            self._results.put(error)
