"""Runs a narrow model's steps on a second core, some batches behind the thread that reads and plans them."""

import os
import signal
import threading
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from onnstream.model.step.narrow.lanes import NO_PIPES, STOP
from onnstream.model.step.narrow.step import NarrowStep
from onnstream.model.step.runners import Scores, WritePlan
from onnstream.model.table.plan import Plan, PlanSize, as_numpy

# Enough to keep the step busy while the other thread decodes a fetch or takes a status.
_MOST_STEPS, _MOST_EVENTS = 16, 4096


class _StepThread:
    def __init__(self, learn: Callable[[tuple[int, int]], None]) -> None:
        (orders, self._orders), (self._replies, replies) = os.pipe(), os.pipe()
        weakref.finalize(self, _close, orders, self._orders, self._replies, replies).atexit = False
        self._ordered = self._done = 0
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, args=(learn, orders, replies), name="step", daemon=True)
        self._thread.start()

    def _work(self, learn: Callable[[tuple[int, int]], None], orders: int, replies: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # one would cut its wait short
        try:
            learn((orders, replies))
        except BaseException as error:
            self._error = error
        os.write(replies, bytes([STOP]))

    def order(self, lane: int) -> Callable[[], None]:
        """Returns what waits for that step."""
        os.write(self._orders, bytes([lane]))
        self._ordered += 1
        return partial(self._wait_for, self._ordered)

    def _wait_for(self, steps: int) -> None:
        while self._done < steps:
            if self._error:
                raise self._error
            replies = os.read(self._replies, _MOST_STEPS)
            self._done += len(replies) - replies.count(STOP)

    def dismiss(self) -> None:
        """It ends once it has taken the steps that were ordered."""
        os.write(self._orders, bytes([STOP]))

    def join(self) -> None:
        self._thread.join()
        self._wait_for(self._ordered)


def _close(*pipes: int) -> None:
    for pipe in pipes:
        os.close(pipe)


class ThreadRunner:
    """The same kernel takes the same plans in the same order with or without the thread, so no result depends on it."""

    def __init__(self, step: NarrowStep, usual_events: int, *, has_second_core: bool) -> None:
        self._step, self._usual_events, self._has_second_core = step, usual_events, has_second_core
        self.steps_in_flight = max(1, min(_MOST_STEPS, _MOST_EVENTS // usual_events))
        self._size, self._turn, self._is_in_a_run = PlanSize(0, 0, 0), 0, False
        self._thread: _StepThread | None = None

    def run(self, size: PlanSize, write: WritePlan) -> Scores:
        if size.events > self._size.events or size.terms > self._size.terms:
            self.finish()
            self._lay_lanes(size)
        if not self._is_in_a_run:  # where each step is waited for, as under a hold, a thread would only cost its start
            write(self._plans[0])
            self._learn(NO_PIPES)
            self._is_in_a_run = self._has_second_core
            return Scores(torch.from_numpy(self._ctr[0, : size.events].copy()))
        if not self._thread:
            self._thread = _StepThread(self._learn)
            self._dismiss = weakref.finalize(self, self._thread.dismiss)  # also if the learner is dropped
        lane = self._turn = (self._turn + 1) % len(self._plans)
        self._vacate(lane)
        write(self._plans[lane])
        scores = self._scores[lane] = Scores(torch.from_numpy(self._ctr[lane, : size.events]), self._thread.order(lane))
        return scores

    def finish(self) -> None:
        """Waits for all steps, and leaves no thread running."""
        self._is_in_a_run = False
        if self._thread:
            self._dismiss()
            for lane in list(self._scores):
                self._vacate(lane)
            self._thread.join()
            self._thread = None

    def _vacate(self, lane: int) -> None:
        if scores := self._scores.pop(lane, None):
            _ = scores.ctr  # which keeps a copy

    def _lay_lanes(self, needed: PlanSize) -> None:
        """With room to spare, since a quiet second or a list gives each batch another size."""
        events = max(needed.events, self._size.events, min(self._usual_events, _MOST_EVENTS))
        terms = max(self._size.terms, needed.terms + (events - needed.events) * needed.fields)
        terms += terms // 4
        self._size = size = PlanSize(events, needed.fields, terms)
        buffer = np.zeros((self.steps_in_flight + 1 if self._has_second_core else 1, size.words), np.int32)
        self._plans: list[Plan[np.ndarray]] = [as_numpy(size.plan_over(torch.from_numpy(lane))) for lane in buffer]
        self._ctr, self._scores = np.empty((len(buffer), events), np.float32), dict[int, Scores]()
        self._learn = partial(self._step.learn, self._plans[0], self._ctr, buffer.strides[0])
