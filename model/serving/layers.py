"""A snapshot's hidden layers as a server runs them: plain matrix products, with any batch normalisation folded in."""

import numpy as np
import torch
from torch import Tensor

from model.network.layout import Layout
from model.state import Arrays

BATCH_NORM_EPSILON = 1e-5


def _folded(dense: Arrays, layer: str) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = dense[f"{layer}.weight"], dense[f"{layer}.bias"]
    if f"{layer}.batch_norm.weight" not in dense:
        return weight, bias
    gain, shift, mean, variance = (
        dense[f"{layer}.batch_norm.{name}"].astype(np.float64)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain /= np.sqrt(variance + BATCH_NORM_EPSILON)
    return gain[:, None] * weight, bias + (shift - gain * mean) @ weight


class ServedLayers:
    def __init__(self, layout: Layout, dense: Arrays, dtype: torch.dtype) -> None:
        self._dtype = dtype
        (self._first_weight, self._first_bias), *self._others = (
            [torch.tensor(array, dtype=dtype) for array in _folded(dense, f"layers.{depth}")]
            for depth in range(len(layout.settings.hidden) + 1)
        )

    def first(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self._first_bias, inputs.to(self._dtype), self._first_weight)

    def add_to_first(self, x: Tensor, places: Tensor, inputs: Tensor) -> Tensor:
        """Adds the share of the inputs at these places to one row's first layer."""
        return torch.addmm(x, inputs.to(self._dtype), self._first_weight.index_select(0, places))

    def rest(self, x: Tensor) -> np.ndarray:
        for weight, bias in self._others:
            x = torch.addmm(bias, x.relu_(), weight)
        return x.float().numpy()[:, 0]
