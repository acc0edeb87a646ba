"""A network's weights and their optimizer state, each in one flat buffer so that one kernel updates them all."""

import torch
from torch import Tensor

from onnstream.model.network.layout import Layout
from onnstream.model.network.network import seeded_network


class Dense:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.network = seeded_network(layout).to(device)
        self.parameters = dict(self.network.named_parameters())
        self.weights = torch.zeros(sum(parameter.numel() for parameter in self.parameters.values()), device=device)
        for parameter, view in zip(self.parameters.values(), self.views(self.weights).values(), strict=True):
            parameter.data = view.copy_(parameter.data)
        self.gradient = torch.zeros_like(self.weights)
        self.moments = self.weights.new_zeros(2, len(self.weights))

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A buffer that is laid out as the weights are, by their names and in their shapes."""
        pieces = flat.split([parameter.numel() for parameter in self.parameters.values()]) if self.parameters else ()
        return {name: piece.view(p.shape) for (name, p), piece in zip(self.parameters.items(), pieces, strict=True)}

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{moment}:{name}": view
            for moment, flat in zip(("mean", "square"), self.moments, strict=True)
            for name, view in self.views(flat).items()
        }
