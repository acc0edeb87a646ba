"""A snapshot's hidden layers as a server runs them: plain matrix products, with any batch normalisation folded in."""

import math
import sys
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.network.layout import Layout
from onnstream.model.serving import tiles
from onnstream.model.serving.passes import LayerInputs
from onnstream.model.state import Arrays

Precision = Literal["float32", "bfloat16", "int8"]
BATCH_NORM_EPSILON = 1e-5
_NARROW_UNITS = 128  # past this, a layer is worth a call into BLAS, and its threads


class ServedLayers(Protocol):
    def logits(self, inputs: LayerInputs) -> np.ndarray:
        """For each row. No bit of a pass's logits depends on another pass."""


def served_layers(layout: Layout, dense: Arrays, precision: Precision) -> ServedLayers:
    layers, sizes = folded_layers(layout, dense), (layout.input_size, *layout.settings.hidden, 1)
    # A kernel reads them by address, so a wrong shape must never reach it.
    if [(weight.shape, bias.shape) for weight, bias in layers] != [(shape, shape[1:]) for shape in pairwise(sizes)]:
        raise Failure("the snapshot's layers do not fit its model")
    if precision == "float32":
        return TiledLayers(layers) if max(layout.settings.hidden) <= _NARROW_UNITS else BlasLayers(layers)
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


class BlasLayers:
    """In NumPy, whose calls cost a fraction of torch's. It is also the plain twin of TiledLayers."""

    def __init__(self, layers: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._first, *self._others = ([np.array(array, np.float32) for array in layer] for layer in layers)

    def logits(self, inputs: LayerInputs) -> np.ndarray:
        return inputs.by_pass(self._of_pass)

    def _of_pass(self, context: np.ndarray, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        weight, bias = self._first
        x = context @ weight + bias
        if len(places):
            x = others @ weight[places] + x
        for weight, bias in self._others:
            x = np.maximum(x, 0, out=x) @ weight
            x += bias
        return x[:, 0]


class TiledLayers:
    """All passes take one call for each layer."""

    def __init__(self, layers: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._first, *self._others = map(_tiled, layers)

    def logits(self, inputs: LayerInputs) -> np.ndarray:
        first, (contexts, passes, places, others) = self._first, inputs
        of_contexts = _product(contexts, *first, -math.inf)
        x = _product(others, passes, places, first.panels, of_contexts, 0.0)
        for layer in self._others:
            x = _product(x, *layer, -math.inf if layer is self._others[-1] else 0.0)
        return x[:, 0]


class _Tiled(NamedTuple):
    """A layer as `tiles.multiply` takes it: one run of all the rows, at all the places."""

    runs: np.ndarray
    places: np.ndarray
    panels: np.ndarray
    bias: np.ndarray


def _tiled(layer: tuple[np.ndarray, np.ndarray]) -> _Tiled:
    weight, bias = layer
    runs, places = np.array([[0, sys.maxsize, len(weight), 0]]), np.arange(len(weight))[None]
    return _Tiled(runs, places, tiles.panels_of(weight), tiles.padded(bias[None]))


def _product(
    x: np.ndarray, runs: np.ndarray, places: np.ndarray, panels: np.ndarray, initial: np.ndarray, floor: float
) -> np.ndarray:
    out = np.empty((len(x), initial.shape[1]), np.float32)
    tiles.multiply(x, runs, places, panels, initial, floor, out)
    return out
