"""Writes an ONNX graph, one operator at a time. A value is known by its name."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper, numpy_helper

_OPSET, _IR_VERSION = 18, 8  # those of ONNX 1.13, so that older runtimes can read it
INLINE_BYTES = 64 << 20  # with more than this, the tables go in a file of their own
_SMALL_BYTES = 1 << 16
_ALIGNMENT = 1 << 16  # at which a runtime can map a table on any system

Operand = str | np.ndarray | np.generic


class OnnxFiles(NamedTuple):
    model: bytes
    data: list[bytes | memoryview]  # the pieces of its external data, if it has any


def integers(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


class Graph:
    """`graph.Add(a, b)` adds that standard operator and gives its result. An array becomes a constant."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._constants: dict[str, np.ndarray] = {}

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*operands: Operand, **attributes: Any) -> str:
            return self._add(operator, operands, [f"{operator}_{len(self._nodes)}"], attributes)[0]

        return add

    def _add(self, operator: str, operands: Sequence[Operand], results: list[str], attributes: Any) -> list[str]:
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        self._nodes.append(helper.make_node(operator, names, results, **attributes))
        return results

    def constant(self, array: np.ndarray | np.generic) -> str:
        """For one that several operators read."""
        self._constants[name := f"constant_{len(self._constants)}"] = np.asarray(array, order="C")
        return name

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _type_of(dtype), shape))
        return name

    def output(self, name: str, value: str, length: str) -> None:
        self._add("Reshape", [value, integers(-1)], [name], {})
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [length]))

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.Cast(value, to=_type_of(dtype))

    def reshape(self, value: str, *shape: int) -> str:
        return self.Reshape(value, integers(*shape))

    def join(self, values: Sequence[str], axis: int) -> str:
        return self.Concat(*values, axis=axis) if len(values) > 1 else values[0]

    def total(self, values: Sequence[Operand]) -> str:
        return self.Sum(*values)

    def sum_over(self, value: str, *axes: int, keep: bool = False) -> str:
        return self.ReduceSum(value, integers(*axes), keepdims=int(keep))

    def take(self, table: Operand, places: str, *shape: int) -> str:
        """Single numbers, which ONNX Runtime's GatherElements fetches five times as fast as its Gather."""
        return self.reshape(self.GatherElements(table, self.reshape(places, -1)), *shape)

    def sort(self, value: str) -> str:
        """Along the last of three axes. Given no rows, ONNX Runtime 1.29 would end the process, so it gets one more."""
        padded, length = self.Pad(value, integers(0, 0, 0, 1, 0, 0)), self.Shape(value, start=-1)
        results = [f"TopK_{len(self._nodes)}_{each}" for each in range(2)]
        return self.Slice(self._add("TopK", [padded, length], results, {"largest": 0})[0], integers(0), integers(-1))

    def chance(self, logit: str, bound: float) -> str:
        """ONNX Runtime's Sigmoid is off by up to 1e-7, which is much of a rare click's chance."""
        odds_against = self.Exp(self.Neg(self.Clip(logit, np.float32(-bound), np.float32(bound))))
        return self.Reciprocal(self.Add(odds_against, np.float32(1)))

    def files(self, metadata: dict[str, str], data_name: str) -> OnnxFiles:
        is_large = sum(array.nbytes for array in self._constants.values()) > INLINE_BYTES
        tensors, data, offset = [], list[bytes | memoryview](), 0
        for name, array in self._constants.items():
            if not (is_large and array.nbytes > _SMALL_BYTES):
                tensors.append(numpy_helper.from_array(array, name))
                continue
            tensor = TensorProto(name=name, data_type=_type_of(array.dtype), dims=array.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", data_name), ("offset", offset), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            padding = -array.nbytes % _ALIGNMENT
            data += [array.reshape(-1).view(np.uint8).data, bytes(padding)]
            offset += array.nbytes + padding
        model = helper.make_model(
            helper.make_graph(self._nodes, "onnstream", self._inputs, self._outputs, tensors),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="onnstream",
            producer_version=version("onnstream"),
        )
        helper.set_model_props(model, metadata)
        return OnnxFiles(model.SerializeToString(), data)


def _type_of(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
