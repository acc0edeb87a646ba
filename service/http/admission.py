"""A worker's queue: one request is scored at a time, and one that would wait too long is refused at once."""

import asyncio
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from onnstream.service.http.refusal import Refusal

_OVERHEAD_BYTES = 2048  # a request's fixed cost, as the size of body that takes as long
_INLINE_BYTES = 4096  # up to here, the hop to a thread would cost a good share of the work
_ALWAYS_ADMITTED = 4  # a few callers are no overload, however large their requests


class Admission:
    """Used from the event loop alone. A request's work is estimated from its size, at the pace of recent ones."""

    def __init__(self, queue_ms: float) -> None:
        self._max_wait = queue_ms / 1000
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "scoring")
        self._admitted = self._admitted_bytes = 0
        self._seconds_per_byte = deque([1e-7], maxlen=15)

    async def run(self, work: Callable[[bytes], bytes], body: bytes) -> bytes:
        if self._is_full():
            raise Refusal(429, "the server is overloaded; try another replica, or again in a moment")
        size = len(body) + _OVERHEAD_BYTES
        self._admitted += 1
        self._admitted_bytes += size
        try:
            # Requests that arrived together must all be counted before the first one takes the loop.
            await asyncio.sleep(0)
            async with self._turn:
                started = time.perf_counter()
                if len(body) <= _INLINE_BYTES:
                    answer = work(body)
                else:
                    answer = await asyncio.get_running_loop().run_in_executor(self._thread, work, body)
                self._seconds_per_byte.append((time.perf_counter() - started) / size)
                return answer
        finally:
            self._admitted -= 1
            self._admitted_bytes -= size

    def _is_full(self) -> bool:
        if self._admitted < _ALWAYS_ADMITTED:
            return False
        # The median, so that one stall of the machine doesn't turn the next requests away.
        return self._admitted_bytes * statistics.median(self._seconds_per_byte) > self._max_wait
