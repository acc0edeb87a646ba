"""A snapshot's hidden layers as a server runs them: plain matrix products, with any batch normalisation folded in."""

from typing import Literal, Protocol

import numpy as np

from onnstream.model.network.layout import Layout
from onnstream.model.state import Arrays

Precision = Literal["float32", "bfloat16", "int8"]
BATCH_NORM_EPSILON = 1e-5


class ServedLayers(Protocol):
    def logits(self, context: np.ndarray, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Each row's inputs are the one row of `context`, with that row of `others` at these places.

        Where there are no places, one logit may stand for all.
        """


def served_layers(layout: Layout, dense: Arrays, precision: Precision) -> ServedLayers:
    layers = folded_layers(layout, dense)
    if precision == "float32":
        return _Float32Layers(layers)
    from onnstream.model.serving.with_torch import Bfloat16Layers, Int8Layers

    return Int8Layers(layers) if precision == "int8" else Bfloat16Layers(layers)


def folded_layers(layout: Layout, dense: Arrays) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each one's weights, [inputs, units], and its bias."""
    return [_folded(dense, f"layers.{depth}") for depth in range(len(layout.settings.hidden) + 1)]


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


class _Float32Layers:
    """In NumPy, whose calls cost a fraction of torch's."""

    def __init__(self, layers: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._first, *self._others = ([np.array(array, np.float32) for array in layer] for layer in layers)

    def logits(self, context: np.ndarray, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        weight, bias = self._first
        x = context @ weight + bias
        if len(places):
            x = others @ weight[places] + x
        for weight, bias in self._others:
            x = np.maximum(x, 0, out=x) @ weight
            x += bias
        return x[:, 0]
