"""The forward and backward pass of a step: with autograd for any model, and written out for the default one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from onnstream.model.network.layout import Layout
from onnstream.model.network.network import probabilities
from onnstream.model.network.operations import Features
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.dense import Dense
from onnstream.model.table.plan import Plan


class Forward(NamedTuple):
    ctr: Tensor  # as a server would score the events
    logits: Tensor  # as training sees them, which differs under batch normalisation and dropout
    # From the loss's slope in each logit: fills Dense.gradient, and returns the groups' gradients.
    backward: Callable[[Tensor], Tensor]


class AutogradPass:
    def __init__(self, layout: Layout, backend: Backend, dense: Dense, dtype: torch.dtype) -> None:
        self._layout, self._backend, self._dense = layout, backend, dense
        device = dense.weights.device
        self._precision = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
        self.random = torch.Generator(device)

    @torch.no_grad()
    def score(self, groups: Tensor, plan: Plan[Tensor]) -> Tensor:
        if self._layout.is_fusable:
            inputs, linear, _ = self._backend.extract(groups, plan)
            return self._score(Features(inputs.contiguous(), linear))
        return self._score(self._operate(groups, plan))

    def forward(self, groups: Tensor, plan: Plan[Tensor]) -> Forward:
        network, parameters = self._dense.network, list(self._dense.parameters.values())
        extracted = self._backend.extract(groups, plan) if self._layout.is_fusable else None
        leaves = [tensor.contiguous().requires_grad_() for tensor in (extracted[:2] if extracted else [groups])]
        features = Features(*leaves) if extracted else self._operate(groups, plan)
        ctr = self._score(features) if self._layout.trains_otherwise else None
        network.train(len(plan.labels) > 1)  # one event has no statistics of its own, so it takes the running ones
        with self._precision:
            logits = network(features, self.random)
        network.eval()

        def backward(slopes: Tensor) -> Tensor:
            gradients = torch.autograd.grad(logits.dot(slopes), [*leaves, *parameters])
            if parameters:
                torch.cat([gradient.flatten() for gradient in gradients[len(leaves) :]], out=self._dense.gradient)
            return extracted.group_gradients(*gradients[:2]) if extracted else gradients[0]

        return Forward(probabilities(logits.detach()) if ctr is None else ctr, logits.detach(), backward)

    def _operate(self, groups: Tensor, plan: Plan[Tensor]) -> Features:
        rows = torch.nn.functional.embedding(plan.group_of.T, self._backend.as_rows(groups))
        return self._dense.network.operations(rows)

    @torch.no_grad()
    def _score(self, features: Features) -> Tensor:
        with self._precision:
            return probabilities(self._dense.network(features))


class DirectPass:
    """For fused ONN with no norm or dropout. Every result goes straight to its place, in buffers that steps share."""

    def __init__(self, layout: Layout, backend: Backend, dense: Dense, dtype: torch.dtype) -> None:
        self._backend, self._dense, self._products = backend, dense, layout.products
        self._sizes = [layout.input_size, *layout.settings.hidden, 1]
        self._weights, self._gradient = dense.weights.to(dtype), dense.gradient.to(dtype)  # themselves, in float32
        self._layers, self._layer_gradients = (
            list(zip(views[::2], views[1::2], strict=True))
            for views in (list(dense.views(flat).values()) for flat in (self._weights, self._gradient))
        )
        self._memory = self._weights.new_empty(0)
        self._buffers: list[Tensor] = []

    def _buffers_for(self, events: int) -> list[Tensor]:
        """Each layer's input and the last one's output, then as many for their gradients."""
        if self._weights.is_cuda:  # a graph owns its memory. Tensor cores want rows that start at multiples of 16 bytes
            return [
                self._weights.new_empty(events, size + -size % 8 * (size > 1))[:, :size] for size in 2 * self._sizes
            ]
        if len(self._memory) < 2 * events * sum(self._sizes):
            self._memory = self._weights.new_empty(2 * events * sum(self._sizes))
        if not self._buffers or len(self._buffers[0]) != events:
            pieces = self._memory[: 2 * events * sum(self._sizes)].split([events * size for size in 2 * self._sizes])
            self._buffers = [piece.view(events, -1) for piece in pieces]
            for first in (0, len(self._sizes)):  # as the CPU's kernels lay the inputs out
                self._buffers[first] = pieces[first].view(-1, events).T
        return self._buffers

    def score(self, groups: Tensor, plan: Plan[Tensor]) -> Tensor:
        return self.forward(groups, plan).ctr

    def forward(self, groups: Tensor, plan: Plan[Tensor]) -> Forward:
        inputs, linear, group_gradients = self._backend.extract(groups, plan)
        buffers, network = self._buffers_for(len(inputs)), self._dense.network
        values, slopes_of = buffers[: len(self._sizes)], buffers[len(self._sizes) :]
        values[0] = inputs if inputs.dtype == values[0].dtype else values[0].copy_(inputs)
        self._weights.copy_(self._dense.weights)
        for depth, (weight, bias) in enumerate(self._layers):
            torch.addmm(bias, values[depth].relu_() if depth else values[0], weight, out=values[depth + 1])
        logits = network.shortcut(Features(inputs, linear)) + values[-1][:, 0]

        def backward(slopes: Tensor) -> Tensor:
            slopes_of[-1].copy_(slopes[:, None])
            for depth in reversed(range(len(self._layers))):
                above, (weight_gradient, bias_gradient) = slopes_of[depth + 1], self._layer_gradients[depth]
                torch.mm(values[depth].T, above, out=weight_gradient)
                torch.sum(above, 0, out=bias_gradient)
                below = torch.mm(above, self._layers[depth][0].T, out=slopes_of[depth])
                if depth:
                    torch.ops.aten.threshold_backward.grad_input(below, values[depth], 0, grad_input=below)
            self._dense.gradient.copy_(self._gradient)
            input_gradient = slopes_of[0] if slopes_of[0].dtype == inputs.dtype else inputs.copy_(slopes_of[0])
            input_gradient[:, self._products].add_(slopes[:, None] * network.product_share)
            return group_gradients(input_gradient, slopes)

        return Forward(probabilities(logits), logits, backward)
