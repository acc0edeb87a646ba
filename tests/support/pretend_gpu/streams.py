"""Streams, events and graphs. A stream's work waits in a queue until the host, or a stream that runs, waits for it."""

import threading
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial

import torch

counts = Counter()
_running = threading.RLock()
_streams, _captures = [], []


@contextmanager
def for_real():
    """Inside, torch sees every tensor as the CPU's, which it is."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def refuse_in_capture(what, stream=None):
    if (stream and stream.capture) or any(graph.binds_this_thread() for graph in _captures):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")


class Stream:
    def __init__(self):
        self.capture = None  # the graph that gets its work meanwhile
        self.given, self.done, self._queue = 0, 0, deque()
        _streams.append(self)

    def give(self, work):
        with _running:
            if self.capture:
                self.capture.work.append(work)
            else:
                self._queue.append(work)
                self.given += 1

    def run_until(self, given):
        with _running, for_real():
            while self.done < given:
                self.done += 1
                self._queue.popleft()()

    def synchronize(self, what="Stream.synchronize"):
        refuse_in_capture(what, self)
        self.run_until(self.given)

    def query(self):
        self.synchronize("Stream.query")
        return True

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def __enter__(self):
        self._before, current.stream = current.stream, self
        return self

    def __exit__(self, *_):
        current.stream = self._before


DEFAULT = Stream()


class _OfThread(threading.local):
    card, stream = 0, DEFAULT
    place = None  # where the call in hand puts the tensors that it makes from nothing


current = _OfThread()


@contextmanager
def using(**values):
    before = {name: getattr(current, name) for name in values}
    vars(current).update(values)
    try:
        yield
    finally:
        vars(current).update(before)


def synchronize(device=None):
    for stream in _streams:
        stream.synchronize("torch.cuda.synchronize")


class Event:
    _stream, _given, _capture = DEFAULT, 0, None  # one that was never recorded holds nothing up

    def record(self, stream=None):
        self._stream = stream = stream or current.stream
        self._given, self._capture = stream.given, stream.capture

    def wait(self, stream=None):
        stream = stream or current.stream
        if self._capture in _captures:  # so a second stream joins a capture
            stream.capture = self._capture
        elif stream.capture and self._given:
            raise RuntimeError("CUDA error: dependency created on uncaptured work in another stream")
        else:
            stream.give(partial(self._stream.run_until, self._given))

    def synchronize(self):
        refuse_in_capture("Event.synchronize")
        self._stream.run_until(self._given)

    def query(self):
        """It runs the work, or a host that polls would do so for ever."""
        self.synchronize()
        return True

    def has_passed(self):
        return self._stream.done >= self._given


class CUDAGraph:
    """A capture runs nothing. A replay does its work again, on the same memory and with the same Python numbers."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current.stream is DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.work, self._mode, self._thread = [], capture_error_mode, threading.get_ident()
        current.stream.capture = self
        _captures.append(self)
        counts["captures"] += 1

    def capture_end(self):
        _captures.remove(self)
        for stream in _streams:
            if stream.capture is self:
                stream.capture = None

    def binds_this_thread(self):
        return self._mode == "global" or (self._mode == "thread_local" and self._thread == threading.get_ident())

    def replay(self):
        counts["replays"] += 1
        for work in self.work:
            current.stream.give(work)


@contextmanager
def capturing(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with stream or Stream():
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
