"""Triton and NCCL on the pretend GPU: their own checks, and then Triton's interpreter and Gloo."""

from dataclasses import replace
from types import SimpleNamespace

import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests.support.pretend_gpu.streams import Stream, counts, current, for_real
from tests.support.pretend_gpu.tensors import HOST, PINNED, card_of, held, is_on_card, place_of, tensors_in

_nccl_streams = {}  # by group


def replace_triton():
    from triton.runtime import interpreter

    interpret, patch_language, patched = interpreter.InterpretedFunction.run, interpreter._patch_lang, {}

    def launch(kernel, *arguments, **options):
        for tensor in tensors_in(arguments, options):
            if tensor.numel() and place_of(tensor) not in (card_of(None), PINNED):
                whose = "cpu tensor?" if place_of(tensor) == HOST else "another card's"
                raise ValueError(f"Pointer argument cannot be accessed from Triton ({whose})")
        counts["launches"] += 1
        arguments, options = held((arguments, options))

        def work():
            patched.clear()
            interpret(kernel, *arguments, **options)

        current.stream.give(work)

    def patch_language_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    interpreter.InterpretedFunction.run = launch
    # Most of the interpreter's time would go to patching its language at each inner call, and to looking for overflows.
    interpreter._patch_lang = patch_language_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def replace_nccl():
    new_group = dist.new_group

    def new_gloo_group(*, backend, **options):
        group = new_group(backend="gloo", **options)
        if backend == "nccl":
            _nccl_streams[group] = Stream()
        return group

    dist.new_group = new_gloo_group


class Collectives(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if getattr(function, "__module__", None) != dist.all_reduce.__module__:
            return function(*arguments, **options)
        if options.get("group") in _nccl_streams:
            return _over_nccl(function, arguments, **options)
        assert not any(map(is_on_card, tensors_in(arguments, options))), "a card's tensor would cross over Gloo"
        with for_real():
            return function(*arguments, **options)


def _over_nccl(collective, arguments, group, async_op=False, **options):
    """The ranks meet at once, but only a stream that waits for the collective sees its result."""
    own = tensors_in(arguments, options)
    if not all(map(is_on_card, own)):
        raise RuntimeError("No backend type associated with device type cpu")
    if not all(tensor.is_contiguous() for tensor in own):
        raise ValueError("Tensors must be contiguous")
    counts[f"collectives on {place_of(own[0])}"] += 1
    current.stream.synchronize(collective.__name__)
    with for_real():
        arguments, options = tree_map_only(Tensor, Tensor.clone, (arguments, options))
        collective(*arguments, group=group, **options)
    for tensor, result in zip(held(own), tensors_in(arguments, options), strict=True):
        _nccl_streams[group].give(lambda tensor=tensor, result=result: tensor.copy_(result))
    end = _nccl_streams[group].record_event()
    return SimpleNamespace(wait=end.wait, is_completed=end.has_passed) if async_op else end.wait()
