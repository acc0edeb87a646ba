"""Where each tensor is said to lie, and torch's operations on those of a card. A place is a mark on a storage."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.pretend_gpu.streams import current, for_real, refuse_in_capture, using

aten = torch.ops.aten
HOST, PINNED = "pageable memory", "pinned memory"  # any other place is a card's torch.device
_CPU = torch.device("cpu")
_INDEXING = aten.index, aten.index_put, aten.index_put_


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def place_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", HOST)


def is_on_card(tensor):
    return isinstance(place_of(tensor), torch.device)


def device_of(tensor):
    return place_of(tensor) if is_on_card(tensor) else _CPU


def card_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.device("cuda", current.card if index is None else index)


def held(values):
    """As queued work holds its tensors: by their memory, whatever becomes of the objects."""
    with for_real():
        return tree_map_only(Tensor, Tensor.detach, values)


def _place_named(device):
    return card_of(device) if isinstance(device, int) or torch.device(device).type == "cuda" else HOST


def _mark(tensor, place):
    with for_real():
        tensor.untyped_storage().place = place
    return tensor


def _unwritten(tensor, place):
    """Whole numbers are 0, since a wild index would crash Triton's interpreter."""
    with for_real():
        return _mark(tensor.fill_(torch.nan if tensor.is_floating_point() else 0), place)


def _moved(tensor, place, dtype=None, non_blocking=False):
    with for_real():
        target = _unwritten(torch.empty_like(tensor, dtype=dtype), place)
    _copy(target, tensor, non_blocking)
    return target


def _copy(target, source, non_blocking=False):
    """Only with pinned memory may the host go on before a copy has read and written it."""
    places, stream = (place_of(target), place_of(source)), current.stream
    if HOST in places and stream.capture:
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless pinned")
    target, source = held((target, source))
    if places[1] == HOST:
        with for_real():
            source = source.clone()
    stream.give(lambda: target.copy_(source))
    if places[0] == HOST or (not non_blocking and {HOST, PINNED} & {*places}):
        stream.synchronize("a blocking copy")


def _to(tensor, *arguments, copy=False, **options):
    like = next(iter(tensors_in(arguments)), None)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    place = _place_named(device_of(like) if like is not None else device or device_of(tensor))
    if place == _place_named(device_of(tensor)):
        return tensor.to(dtype or tensor.dtype, copy=copy)
    return _moved(tensor, PINNED if place == HOST and non_blocking else place, dtype, non_blocking)


def _pinned(tensor):
    with for_real():
        return tensor if place_of(tensor) == PINNED else _mark(tensor.clone(), PINNED)


_METHODS = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: is_on_card,
    Tensor.is_cpu.__get__: lambda tensor: not is_on_card(tensor),
    Tensor.is_pinned: lambda tensor: place_of(tensor) == PINNED,
    Tensor.pin_memory: _pinned,
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    Tensor.cuda: lambda tensor, device=None, **options: _to(tensor, card_of(device), **options),
}


class Placement(TorchFunctionMode):
    """Takes the calls that name a device or ask for one, which must not reach CUDA."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in _METHODS:
            return _METHODS[function](*arguments, **options)
        card = next(map(place_of, filter(is_on_card, tensors_in(arguments))), None)
        if card and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError(f"can't convert {card} device type tensor to numpy")
        if card and function in (Tensor.tolist, Tensor.__repr__):
            current.stream.synchronize(function.__name__)
            with for_real():
                return function(*arguments, **options)

        place = card
        if function is not torch._C._nn._parse_to and options.get("device") is not None:
            place, options["device"] = _place_named(options["device"]), _CPU
        if options.pop("pin_memory", False):
            place = PINNED
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and place and not tensors_in(arguments[-1]):
            with for_real():
                made = function(*arguments, **options)
            return _pinned(made) if place == PINNED else made if place == HOST else _moved(made, place)
        with using(place=place):
            return function(*arguments, **options)


class Operations(TorchDispatchMode):
    """Checks each operation on a card, and gives it to the current stream."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would load its compiler, which takes seconds

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        with for_real():
            return _dispatch(operation, arguments, options or {})


def _dispatch(operation, arguments, options):
    inputs, name = tensors_in(arguments, options), operation.overloadpacket.__name__
    if operation.is_view or torch.Tag.inplace_view in operation.tags or name == "_unsafe_view":
        return operation(*arguments, **options)
    cards = [place_of(tensor) for tensor in inputs if is_on_card(tensor)]
    is_factory = not inputs or name.startswith("new_") or name.endswith("_like")
    place = (is_factory and current.place) or next(iter(cards), HOST)
    if place in (HOST, PINNED):
        result = operation(*arguments, **options)
        if place == PINNED:
            (_unwritten if "empty" in name else _mark)(result, PINNED)
        return result
    if "empty" in name:
        return _unwritten(operation(*arguments, **options), place)
    if operation is aten.copy_.default:
        _copy(*arguments, **options)
        return arguments[0]

    written = _written_by(operation, arguments, options)
    if not is_factory:
        _require_one_device(operation, arguments, inputs, written, place)
    if _needs_values(operation, arguments):
        current.stream.synchronize(str(operation))
        return tree_map_only(Tensor, lambda tensor: _mark(tensor, place), operation(*arguments, **options))
    return _give(operation, arguments, options, written, place)


def _written_by(operation, arguments, options):
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | options
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


def _require_one_device(operation, arguments, inputs, written, card):
    """The host may give single numbers, and indices into a card's tensor."""
    if operation.overloadpacket in _INDEXING:
        if not all(map(is_on_card, tensors_in(arguments[1]))):
            refuse_in_capture("indices from the host", current.stream)
        inputs = written = [arguments[0], *(tensor for tensor in tensors_in(arguments[2:]) if tensor.dim())]
    for tensor in (*written, *(tensor for tensor in inputs if tensor.dim() or is_on_card(tensor))):
        if place_of(tensor) != card:
            found = f"{card} and {device_of(tensor)} in {operation}"
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")


def _needs_values(operation, arguments):
    """Whether the host must see a tensor's numbers, as for `item` or to count a mask's."""
    if operation.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags})


def _give(operation, arguments, options, written, card):
    """Returns the tensors that the operation will fill. A run on zeros finds their shapes."""
    if operation._schema.is_mutable:
        result, fresh = (tuple(written) if len(operation._schema.returns) > 1 else written[0]), []
    else:
        zeros = tree_map_only(Tensor, torch.zeros_like, (arguments, options))
        result = operation(*zeros[0], **zeros[1])
        fresh = held([_unwritten(tensor, card) for tensor in tensors_in(result)])
    # What the host gives is read now.
    arguments, options = tree_map_only(
        Tensor, lambda tensor: tensor.detach() if is_on_card(tensor) else tensor.clone(), (arguments, options)
    )

    def work():
        for tensor, values in zip(fresh, tensors_in(operation(*arguments, **options)), strict=False):
            tensor.copy_(values)

    current.stream.give(work)
    return result if operation._schema.returns else None
