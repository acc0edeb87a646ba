"""A model's dense part in plain torch: the operations' weights, the hidden layers (equations 4 to 6) and the bias.

With operations.py, this is the one definition of every architecture. The fused kernels, the written-out pass and the
server's fused scorer are faster ways to the same numbers, and tests hold each of them to it.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from onnstream.model.network.layout import MAX_LOGIT, Layout
from onnstream.model.network.operations import Features, Operations
from onnstream.model.state import Arrays

ALL_PRODUCTS_SHARE = 200.0  # with many pairs each adds less of itself to the logit, or their steps together overshoot
BATCH_NORM_MOMENTUM = 0.1


def probabilities(logits: Tensor) -> Tensor:
    return logits.nan_to_num().clamp_(-MAX_LOGIT, MAX_LOGIT).sigmoid_()


class BatchNorm(nn.BatchNorm1d):
    """Averages its first batches evenly. From torch's start of 1, a product's variance takes 150 steps to come down."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.num_batches_tracked is not None:
            self.momentum = max(BATCH_NORM_MOMENTUM, 1 / (int(self.num_batches_tracked) + 1))
        return super().forward(x)


class Layer(nn.Module):
    def __init__(self, inputs: int, units: int, norm: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, units) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(units))
        self.batch_norm = BatchNorm(inputs) if norm == "batch" else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, self.batch_norm(x), self.weight)


class Network(nn.Module):
    level: Tensor  # the bias that follows the click rate; no optimizer touches it
    product_share: Tensor  # stored, so that an added field leaves it as it was

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        settings = layout.settings
        self.operations = Operations(layout)
        sizes = [layout.input_size, *settings.hidden, 1] if layout.parts.deep else []
        self.layers = nn.ModuleList(Layer(inputs, units, settings.norm) for inputs, units in pairwise(sizes))
        if sizes:
            nn.init.zeros_(self.get_parameter(f"layers.{len(settings.hidden)}.weight"))
        share = min(settings.product_share, ALL_PRODUCTS_SHARE / max(1, len(layout.pairs)))
        self.register_buffer("level", torch.zeros(1))
        self.register_buffer("product_share", torch.tensor([share * settings.product_term]))
        self._products, self._dropout = layout.products, settings.dropout

    def shortcut(self, features: Features) -> Tensor:
        """The part of the logit that passes through no layer."""
        products = features.inputs[:, self._products].sum(1)
        return torch.addcmul(features.shortcut + self.level, products, self.product_share)

    def forward(self, features: Features, random: torch.Generator | None = None) -> Tensor:
        if not self.layers:
            return self.shortcut(features)
        first, *others = self.layers
        x = first(features.inputs)
        if features.first_layer_term is not None:
            x = x + features.first_layer_term
        for layer in others:
            x = x.relu()
            if self.training and self._dropout:
                x = x * (torch.rand(x.shape, generator=random, device=x.device) >= self._dropout) / (1 - self._dropout)
            x = layer(x)
        return self.shortcut(features) + x[:, 0].float()


def seeded_network(layout: Layout) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(layout.settings.seed)
        return Network(layout).eval()


def stored_network(layout: Layout, dense: Arrays) -> Network:
    """With a snapshot's weights, for scoring."""
    network = Network(layout).eval().requires_grad_(False)
    for name, tensor in network.state_dict().items():
        tensor.copy_(torch.tensor(dense[name]).view(tensor.shape))
    return network
