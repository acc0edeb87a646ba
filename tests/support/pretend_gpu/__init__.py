"""A pretend CUDA device, which computes real numbers on the CPU and raises where a card would.

Its work runs as late as CUDA allows, and its new memory holds NaN, so a missing wait gives wrong numbers. It knows
nothing of work that runs too early, of memory that is used again, of autocast or of speed.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager, nullcontext

import torch

from tests.support.pretend_gpu import libraries, streams, tensors

COUNTS = "the pretend GPU ran "  # starts the line that a process prints at its end


@contextmanager
def pretend_gpu(plant=None):
    """For a process of its own, which it changes for good. `plant` may then change the product."""
    assert "triton" not in sys.modules, "Triton reads TRITON_INTERPRET once, on import"
    os.environ |= {"TRITON_INTERPRET": "1", "CC": "true"}  # the interpreter needs no compiler
    _replace_cuda()
    libraries.replace_triton()
    libraries.replace_nccl()
    _follow_threads()
    if plant:
        plant()
    try:
        with _modes():
            yield
    finally:
        print(f"{COUNTS}{json.dumps(streams.counts)}\n", end="", flush=True)  # in one write, as ranks share a log


@contextmanager
def _modes():
    with tensors.Placement(), libraries.Collectives(), tensors.Operations():
        yield


def _follow_threads():
    """torch keeps its modes for each thread."""
    start = threading.Thread.start

    def start_in_modes(thread):
        thread.run = _modes()(thread.run)
        start(thread)

    threading.Thread.start = start_in_modes


def _replace_cuda():
    torch.version.cuda = "13.0"
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 2,
        "get_arch_list": ["sm_90"],
        "get_device_name": "Pretend",
        "get_device_capability": (9, 0),
        "default_stream": streams.DEFAULT,
        "graph_pool_handle": (0, 1),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    vars(torch.cuda).update(
        current_device=lambda: streams.current.card,
        set_device=lambda device: setattr(streams.current, "card", tensors.card_of(device).index),
        device=lambda device: streams.using(card=tensors.card_of(device).index),
        current_stream=lambda device=None: streams.current.stream,
        set_stream=lambda stream: setattr(streams.current, "stream", stream),
        stream=lambda stream: streams.using(stream=stream) if stream else nullcontext(),
        is_current_stream_capturing=lambda: bool(streams.current.stream.capture),
        synchronize=streams.synchronize,
        graph=streams.capturing,
    )
    # The classes stay, since a module that is already loaded may hold them.
    for kind in (streams.Stream, streams.Event, streams.CUDAGraph):
        getattr(torch.cuda, kind.__name__).__new__ = lambda *_, kind=kind, **__: kind()
