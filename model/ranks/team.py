"""The ranks as one of them sees them: its collectives, and a watch that ends it when another has died or hangs."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import Enum
from itertools import count
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_FOR_EVER = timedelta(days=365)  # a quiet topic leaves ranks waiting for any time, so the watch does the timing
_BEAT_SECONDS = 0.5
_VERDICT_SECONDS = 2.5  # after a broken connection, in which a living rank is sure to beat
_STUCK_TIMEOUTS = 10  # a living rank may be compiling kernels or copying its table, so it is given longer


class Call(Enum):
    STOP, START, STEP, RESTORE, STATS, IS_FINITE, AVERAGE, EVIDENCE, EXPORT, FORGET = range(10)


class Team:
    """Every rank makes the same calls in the same order. Only the `saving` ones may come from a second thread."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout_seconds: float) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.waiting_seconds = 0.0
        self.before_exit: Callable[[], None] = lambda: None
        self._beats, self._timeout = dist.PrefixStore("beats", store), timeout_seconds
        self._stuck_seconds = _STUCK_TIMEOUTS * timeout_seconds
        self._calls = 0
        self._waiting_since: float | None = None
        self._unfinished: list[Any] = []  # collectives that the device may still be waiting in
        self._closed, self.saving_turn = threading.Event(), threading.Lock()
        self._connect(dist.PrefixStore("team", store))
        self._heard = {other: (b"0 0", time.monotonic()) for other in range(size) if other != rank}
        self._watch = threading.Thread(target=self._keep_watch, name="ranks", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="beats", daemon=True)
        self._watch.start()
        self._listener.start()

    def _connect(self, store: dist.Store) -> None:
        cause = f"the ranks have not all connected to each other in {self._stuck_seconds:g} s"
        deadline = threading.Timer(self._stuck_seconds, self._end, [cause])
        deadline.start()
        try:
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=_FOR_EVER)
            self._saving: Any = dist.new_group(backend="gloo", timeout=_FOR_EVER)
            # NCCL is used only within a step. Its own watchdog comes second, since it names no rank.
            patience, on_gpu = timedelta(seconds=2 * self._stuck_seconds), self.device.type == "cuda"
            self._numbers: Any = dist.new_group(backend="nccl", timeout=patience) if on_gpu else None
            self._beat(0)
            dist.barrier()
        finally:
            deadline.cancel()

    def close(self) -> None:
        self._closed.set()
        self._watch.join()
        self._listener.join()
        with suppress(RuntimeError):  # none leaves while another may still ask its store for a beat
            dist.barrier()
        dist.destroy_process_group()

    def tell(self, message: Any = None, *, saving: bool = False) -> Any:
        """Rank 0's message, on every rank."""
        box = [message]
        with self._together(saving=saving):
            dist.broadcast_object_list(box, 0, self._saving if saving else None)
        return box[0]

    def collect(self, message: Any, *, saving: bool = False) -> list[Any]:
        """Each rank's, on every rank."""
        messages = [None] * self.size
        with self._together(saving=saving):
            dist.all_gather_object(messages, message, self._saving if saving else None)
        return messages

    def lead(self, order: Call, *arguments: Any) -> None:
        """Has the other ranks join what rank 0 does next. On them it does nothing, as they have just been told."""
        if not self.rank:
            self._announce((order, arguments))

    def orders(self) -> Iterator[tuple[Call, tuple]]:
        """What rank 0 leads them to, until it stops."""
        while (told := self._announce(None))[0] != Call.STOP:
            yield told

    def _announce(self, told: Any) -> Any:
        """Rank 0 may take any time to be ready, so only its own wait is timed."""
        box = [told]
        with self._together(is_timed=not self.rank):
            dist.broadcast_object_list(box, 0)
        return box[0]

    def swap_arrays(self, sent: np.ndarray, sizes: list[int], expected: list[int]) -> np.ndarray:
        """On the host. Each rank gets its run of the first axis, and this returns the runs from each rank."""
        received = np.empty((sum(expected), *sent.shape[1:]), sent.dtype)
        with self._together():
            dist.all_to_all_single(torch.from_numpy(received), torch.from_numpy(sent), expected, sizes)
        return received

    def start_swap(self, sent: Tensor, sizes: list[int], received: Tensor, expected: list[int]) -> Callable[[], None]:
        """The same on the device. Returns what waits for it."""
        return self._started(
            lambda: dist.all_to_all_single(received, sent, expected, sizes, self._numbers, async_op=True)
        )

    def start_adding_up(self, numbers: Tensor) -> Callable[[], None]:
        return self._started(lambda: dist.all_reduce(numbers, group=self._numbers, async_op=True))

    def to_host(self, numbers: Tensor) -> np.ndarray:
        """Ends a step, since the copy waits for all that the device was given."""
        on_host = numbers.cpu().numpy()
        self._unfinished, self._waiting_since = [], None
        return on_host

    def _started(self, start: Callable[[], Any]) -> Callable[[], None]:
        """NCCL's `wait` holds up only the device. The host may then stall at any later call, so its clock runs on."""
        with self._together():
            self._unfinished.append(work := start())

        def wait() -> None:
            with self._together():
                work.wait()
                if work.is_completed():
                    self._unfinished.remove(work)

        return wait

    @contextmanager
    def _together(self, *, saving: bool = False, is_timed: bool = True) -> Iterator[None]:
        started = time.monotonic()
        if not saving:
            self._calls, self._waiting_since = self._calls + 1, started if is_timed else None
        try:
            yield
        except RuntimeError as error:  # a connection has broken, and the watch is about to name the rank
            self._timeout = min(self._timeout, _VERDICT_SECONDS)
            time.sleep(2 * _VERDICT_SECONDS)
            self._end(f"rank {self.rank} has lost its connection to the others ({str(error).splitlines()[0]})")
        if is_timed and not saving:
            self.waiting_seconds += time.monotonic() - started
            self._waiting_since = time.monotonic() if self._unfinished else None

    def _beat(self, number: int) -> None:
        self._beats.set(str(self.rank), f"{number} {self._calls}")

    def _keep_watch(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            now, waiting_since = time.monotonic(), self._waiting_since
            if silent := [other for other, (_, when) in self._heard.items() if now - when > self._timeout]:
                # Rank 0's machine keeps the beats, so with it they all fall silent.
                self._end(f"rank {silent[0]} has died or hangs: it has given no sign for {self._timeout:g} s")
            if waiting_since and now - waiting_since > self._stuck_seconds:
                self._end(f"{self._slowest()} hangs: it has kept the others waiting for {self._stuck_seconds:g} s")

    def _slowest(self) -> str:
        calls = {other: int(beat.split()[-1]) for other, (beat, _) in self._heard.items()} | {self.rank: self._calls}
        if len(set(calls.values())) == 1:  # every host has done its part
            return "a rank's device or its link"
        return f"rank {min(calls, key=calls.__getitem__)}"

    def _listen(self) -> None:
        """In a thread of its own, since the store's calls hang with its host."""
        for number in count(1):
            with suppress(RuntimeError):
                self._beat(number)
                for other, beat in zip(self._heard, self._beats.multi_get([*map(str, self._heard)]), strict=True):
                    if beat != self._heard[other][0]:
                        self._heard[other] = beat, time.monotonic()
            if self._closed.wait(_BEAT_SECONDS):
                return

    def _end(self, cause: str) -> NoReturn:
        """A collective can't be called off, so nothing less than the process ends it."""
        print(f"error: {cause}. Rank {self.rank} stops; start them all again to resume", file=sys.stderr, flush=True)
        self.before_exit()
        os._exit(1)
