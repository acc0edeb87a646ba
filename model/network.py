"""The dense part of a model: its operations' weights, the hidden layers (equations 4 to 6) and the bias."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from model.layout import Layout
from model.operations import Features, Operations
from model.tuning import T

MAX_LOGIT = 15.0  # keeps a float32 probability inside (0, 1)


def probabilities(logits: Tensor) -> Tensor:
    return logits.nan_to_num().clamp(-MAX_LOGIT, MAX_LOGIT).sigmoid()


class Layer(nn.Module):
    def __init__(self, inputs: int, units: int, norm: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, units) * (1 / inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(units))
        self.batch_norm = nn.BatchNorm1d(inputs) if norm == "batch" else None
        self.register_buffer("count", torch.tensor([float(inputs)]))
        self.rms = norm == "layer"

    def forward(self, x: Tensor) -> Tensor:
        if self.batch_norm:
            x = self.batch_norm(x)
        if self.rms:
            x = x * (x.float().square().sum(1, keepdim=True) / self.count + 1e-8).rsqrt()
        return torch.addmm(self.bias, x, self.weight)


class Network(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        settings = layout.settings
        self.operations = Operations(layout)
        sizes = [layout.input_size, *settings.hidden, 1] if layout.parts.deep else []
        self.layers = nn.ModuleList(Layer(inputs, units, settings.norm) for inputs, units in pairwise(sizes))
        if sizes:
            nn.init.zeros_(self.layers[-1].weight)
            for n, layer in enumerate(self.layers):
                layer.rms &= T.hid_norm if n else T.in_norm
        self.register_buffer("level", torch.zeros(1))
        self._dropout = settings.dropout
        self.copies = sum(s.size for s in layout.inputs if s.operation == "copy")
        self.register_buffer(
            "scale",
            torch.cat(
                [torch.full((self.copies,), T.copy_scale), torch.full((layout.input_size - self.copies,), T.prod_scale)]
            ),
            persistent=False,
        )

    def forward(self, features: Features, random: torch.Generator | None = None) -> Tensor:
        logits = self.level + features.shortcut
        if not self.layers:
            return logits
        if T.ffm:
            logits = logits + T.ffm * features.inputs[:, self.copies :].sum(1)
        x = self.layers[0](features.inputs * self.scale)
        if features.first_layer_term is not None:
            x = x + features.first_layer_term
        for layer in self.layers[1:]:
            x = x.relu()
            if self.training and self._dropout:
                x = x * (torch.rand(x.shape, generator=random, device=x.device) >= self._dropout) / (1 - self._dropout)
            x = layer(x)
        return logits + T.out_scale * x[:, 0].float()


def seeded_network(layout: Layout) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(layout.settings.seed)
        return Network(layout).eval()
