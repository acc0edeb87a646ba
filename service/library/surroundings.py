"""Keeps the state that a program has put torch in from the model, and the model's from that program."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from onnstream.model.kernels.threads import borrowed_threads, default_threads


@contextmanager
def as_in_a_command(threads: int | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(borrowed_threads(threads or default_threads()))
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, since it slows every call into torch
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield
