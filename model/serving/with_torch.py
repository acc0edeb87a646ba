"""Scoring that needs torch: the other architectures and precisions. It is imported only when one of them is met."""

import numpy as np
import torch
from torch import Tensor

from onnstream.model.kernels.compiling import kernel
from onnstream.model.network.layout import Layout
from onnstream.model.network.network import stored_network
from onnstream.model.serving.passes import LayerInputs
from onnstream.model.state import Arrays

# Of a row's inputs. Without VNNI, a processor adds pairs of products in 16 bits, which a full byte could overflow.
_INPUT_LEVELS = 127


class PlainNetwork:
    """For a model whose rows the fused kernels can't read."""

    def __init__(self, layout: Layout, dense: Arrays, *, in_bfloat16: bool) -> None:
        self._network, self._in_bfloat16 = stored_network(layout, dense), in_bfloat16

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """`rows` is [events, fields, width]."""
        features = self._network.operations(torch.from_numpy(rows))
        with torch.autocast("cpu", torch.bfloat16, enabled=self._in_bfloat16):
            return self._network(features).numpy()


class Bfloat16Layers:
    def __init__(self, layers: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._first, *self._others = ([torch.tensor(array, dtype=torch.bfloat16) for array in each] for each in layers)

    def logits(self, inputs: LayerInputs) -> np.ndarray:
        return inputs.by_pass(self._of_pass)

    def _of_pass(self, context: np.ndarray, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        weight, bias = self._first
        x = torch.addmm(bias, torch.from_numpy(context).bfloat16(), weight)
        if len(places):
            x = torch.addmm(x, torch.from_numpy(others).bfloat16(), weight.index_select(0, torch.from_numpy(places)))
        for weight, bias in self._others:
            x = torch.addmm(bias, x.relu_(), weight)
        return x.float().numpy()[:, 0]


class Int8Layers:
    """Each row and each unit has a scale of its own, and the sums are of integers. So no score depends on another."""

    def __init__(self, layers: list[tuple[np.ndarray, np.ndarray]]) -> None:
        *hidden, last = layers
        self._last = [np.array(array, np.float32) for array in last]
        self._hidden: list[tuple[Tensor, Tensor, Tensor, np.ndarray, np.ndarray]] = []
        for weight, bias in hidden:
            scales = np.abs(weight).max(axis=0).clip(1e-30) / 127
            levels = np.rint(weight / scales)
            packed = torch.ops.onednn.qlinear_prepack(torch.tensor(levels.T, dtype=torch.int8).contiguous(), None)
            sums, zeros = (levels * scales).sum(axis=0), torch.zeros(len(bias), dtype=torch.int64)
            floats = sums.astype(np.float32), bias.astype(np.float32)
            self._hidden.append((packed, torch.tensor(scales, dtype=torch.float32), zeros, *floats))

    def logits(self, inputs: LayerInputs) -> np.ndarray:
        return inputs.by_pass(self._of_pass)

    def _of_pass(self, context: np.ndarray, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        x = _whole_rows(context[0], places, others) if len(places) else context
        for packed, scales, zeros, sums, bias in self._hidden:
            levels, lows, steps = _quantize(x)
            x = torch.ops.onednn.qlinear_pointwise(
                torch.from_numpy(levels), 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
            ).numpy()
            _activate(x, lows, steps, sums, bias)
        return (x @ self._last[0] + self._last[1])[:, 0]


@kernel
def _whole_rows(context: np.ndarray, places: np.ndarray, others: np.ndarray) -> np.ndarray:
    rows = np.empty((len(others), len(context)), np.float32)
    for row in range(len(rows)):
        for at in range(len(context)):
            rows[row, at] = context[at]
        for at in range(len(places)):
            rows[row, np.uint64(places[at])] = others[row, at]
    return rows


@kernel
def _quantize(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A number is its row's low plus its level times the row's step."""
    levels, lows, steps = np.empty(x.shape, np.uint8), np.empty(len(x), np.float32), np.empty(len(x), np.float32)
    for row in range(len(x)):
        bits, low, high = x[row].view(np.int32), np.uint32(0), np.int32(0)
        for at in range(len(bits)):  # floats order as their bits do, and loops over integers are vectorised
            low, high = max(low, np.uint32(bits[at])), max(high, bits[at])
        lows[row] = min(np.uint32(low).view(np.float32), np.float32(0))
        steps[row] = max((np.int32(high).view(np.float32) - lows[row]) / _INPUT_LEVELS, 1e-30)
        shift, gain = lows[row], np.float32(1) / steps[row]
        for at in range(len(bits)):
            levels[row, at] = np.int32((x[row, at] - shift) * gain + np.float32(0.5))
    return levels, lows, steps


@kernel
def _activate(x: np.ndarray, lows: np.ndarray, steps: np.ndarray, sums: np.ndarray, bias: np.ndarray) -> None:
    for row in range(len(x)):
        low, step = lows[row], steps[row]
        for unit in range(len(bias)):
            x[row, unit] = max(x[row, unit] * step + low * sums[unit] + bias[unit], np.float32(0))
