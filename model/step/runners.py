"""Takes a plan that the host wrote to the device, and runs a step on it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onnstream.model.table.plan import Plan, PlanSize, as_numpy

WritePlan = Callable[[Plan[np.ndarray]], None]
RunStep = Callable[[Plan[Tensor]], Tensor]


class _Waits(threading.local):
    seconds = 0.0  # for which this thread has waited for scores


waits = _Waits()


@dataclass
class Scores:
    """A batch's scores, which a GPU or another thread may still be working out."""

    _values: Tensor
    _wait: Callable[[], None] | None = None

    @cached_property
    def ctr(self) -> np.ndarray:
        if self._wait:
            started = time.perf_counter()
            self._wait()
            waits.seconds += time.perf_counter() - started
        return self._values.numpy().copy()


class WaitingRunner:
    """Runs each step as it comes, and waits for it."""

    steps_in_flight = 0

    def __init__(self, device: torch.device, step: RunStep) -> None:
        self._device, self._step = device, step
        self._size: PlanSize | None = None

    def plan(self, size: PlanSize, write: WritePlan) -> Plan[Tensor]:
        if self._size and size[:2] == self._size[:2]:  # lists give each batch another number of terms
            size = self._size if size.terms <= self._size.terms else size._replace(terms=size.terms * 5 // 4)
        if size != self._size:
            self._size, self._buffer = size, torch.from_numpy(np.zeros(size.words, np.int32))
            self._plan = size.plan_over(self._buffer)
            self._arrays = as_numpy(self._plan)
        write(self._arrays)
        return self._plan if self._device.type == "cpu" else size.plan_over(self._buffer.to(self._device))

    def run(self, size: PlanSize, write: WritePlan) -> Scores:
        return Scores(self._step(self.plan(size, write)).cpu())


@dataclass
class _Lane:
    """One plan's buffers, and the graph that reads them."""

    pinned: Tensor
    on_device: Tensor
    arrays: Plan[np.ndarray]
    done: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    graph: torch.cuda.CUDAGraph | None = None
    ctr: Tensor | None = None


class GraphRunner:
    """Keeps a GPU fed: while it replays one step's graph, the host writes the next plan and a second stream copies it.

    A batch of another size than the usual one is padded to a power of two, so that few graphs are needed.
    """

    steps_in_flight = 1

    def __init__(self, device: torch.device, step: RunStep, usual_events: int) -> None:
        self._device, self._step, self._usual_events = device, step, usual_events
        self._lanes: dict[tuple[PlanSize, int], _Lane] = {}
        self._turn = 0
        self._copies = torch.cuda.Stream(device)
        self._capturing = torch.cuda.Stream(device)  # cuBLAS's workspace goes by stream, and is freed with a graph
        self._pool = torch.cuda.graph_pool_handle()  # shared safely, since a step's scores leave before the next starts

    def run(self, size: PlanSize, write: WritePlan) -> Scores:
        events, size = size.events, self._padded(size)
        lane = self._next_lane(size)
        lane.done.synchronize()  # the step before last
        lane.arrays.weights[events:] = lane.arrays.group_of[:, events:] = 0
        write(lane.arrays)
        with torch.cuda.stream(self._copies):
            lane.on_device.copy_(lane.pinned, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copies)

        scores = torch.empty(events, pin_memory=True)
        if lane.graph is not None and lane.ctr is not None:
            lane.graph.replay()
            scores.copy_(lane.ctr[:events], non_blocking=True)
        else:  # a lane's first step runs plainly, which compiles its kernels; capturing runs nothing
            plan = size.plan_over(lane.on_device)
            scores.copy_(self._step(plan)[:events])
            lane.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(lane.graph, self._pool, self._capturing, capture_error_mode="thread_local"):
                lane.ctr = self._step(plan)
        lane.done = torch.cuda.Event()
        lane.done.record()
        return Scores(scores, lane.done.synchronize)

    def _padded(self, size: PlanSize) -> PlanSize:
        events = _power_of_two(size.events)
        if size.events <= self._usual_events:
            events = min(events, self._usual_events)
        cells = events * size.fields
        return PlanSize(events, size.fields, cells * _power_of_two(-(-size.terms // cells)))

    def _next_lane(self, size: PlanSize) -> _Lane:
        self._turn ^= 1
        if (size, self._turn) not in self._lanes:
            pinned = torch.zeros(size.words, dtype=torch.int32, pin_memory=True)
            self._lanes[size, self._turn] = _Lane(pinned, pinned.to(self._device), as_numpy(size.plan_over(pinned)))
        return self._lanes[size, self._turn]


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
