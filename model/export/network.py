"""The ONN inside a graph, from the fields' rows to the logit.

Every array here is [numbers, candidates]. A number of a row is then one run of memory for all candidates, which a
runtime can copy and multiply whole. With the candidates first, the same sums take three times as long.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from onnstream.model.export.graph import Graph
from onnstream.model.network.layout import Layout
from onnstream.model.serving.layers import folded_layers
from onnstream.model.state import Arrays

Picker = Callable[[np.ndarray], str]  # gives the numbers at those places of a side's rows, with the candidates last
Inputs = list[tuple[str, np.ndarray]]  # some of the first layer's, each run with its weights


class NetworkGraph:
    def __init__(self, graph: Graph, layout: Layout, dense: Arrays) -> None:
        self._graph, self._layout, self._dim = graph, layout, layout.vector_size
        (weight, bias), *later = folded_layers(layout, dense)
        copied = len(layout.fields) * self._dim
        # What passes through no layer is carried by two more units, one for each sign, which ReLU leaves whole.
        signs, level = np.array([1.0, -1.0]), dense["level"][0]
        self._of_copies = np.c_[weight[:copied], np.zeros((copied, 2))].reshape(len(layout.fields), self._dim, -1)
        of_pairs = np.c_[weight[copied:], np.tile(dense["product_share"][0] * signs, (len(weight) - copied, 1))]
        self._of_pair = dict(zip(combinations(range(len(layout.fields)), 2), of_pairs, strict=True))
        self._of_linear, self._bias = np.r_[np.zeros_like(bias), signs], np.r_[bias, level * signs]
        self._later = [
            (np.block([[own, np.zeros((len(own), 2))], [np.zeros((2, len(shift))), np.eye(2)]]), np.r_[shift, 0, 0])
            for own, shift in later[:-1]
        ]
        self._later.append((np.r_[later[-1][0], signs[:, None]], later[-1][1]))

    def logit(self, context: list[int], context_rows: str, candidate: list[int], candidate_rows: str) -> str:
        """Each side has the numbers of its fields, and their rows as [rows, fields * width]."""
        graph, turned = self._graph, self._graph.Transpose(candidate_rows)

        def of_candidates(places: np.ndarray) -> str:
            return graph.cast(graph.Gather(turned, places), np.float32)

        def of_context(places: np.ndarray) -> str:
            return graph.reshape(graph.GatherElements(line, places.ravel()), *places.shape, 1)

        units, inputs = graph.constant(_column(self._bias)), self._within(candidate, of_candidates)
        if context:
            line = graph.reshape(graph.cast(context_rows, np.float32), -1)
            units = self._add_to(units, self._within(context, of_context))
            pairs = [(one, other) for one in candidate for other in context]
            partners = self._places(context, [pair[::-1] for pair in pairs])
            partners_row = graph.reshape(graph.GatherElements(line, partners.ravel()), len(pairs), 1, self._dim)
            products = graph.MatMul(partners_row, of_candidates(self._places(candidate, pairs)))
            inputs.append((graph.reshape(products, len(pairs), -1), self._weights_of(pairs)))
        units = self._add_to(units, inputs)
        for weight, bias in self._later:
            units = graph.Gemm(weight.T.astype(np.float32), graph.Relu(units), _column(bias))
        return units

    def _within(self, fields: list[int], pick: Picker) -> Inputs:
        """One side's copies, linear weights and pairs."""
        graph, width = self._graph, self._layout.width
        places = self._places(fields, [(field, field) for field in fields]).ravel()
        weights = self._of_copies[fields].reshape(len(places), -1)
        if self._layout.has_linear:
            places = np.r_[places, np.arange(len(fields)) * width + width - 1]
            weights = np.r_[weights, np.tile(self._of_linear, (len(fields), 1))]
        inputs = [(pick(places), weights)]
        if pairs := list(combinations(fields, 2)):
            left, right = (pick(self._places(fields, each).T) for each in (pairs, [pair[::-1] for pair in pairs]))
            products = graph.MatMul(np.ones((1, self._dim), np.float32), graph.Flatten(graph.Mul(left, right)))
            inputs.append((graph.reshape(products, len(pairs), -1), self._weights_of(pairs)))
        return inputs

    def _places(self, fields: list[int], pairs: list[tuple[int, int]]) -> np.ndarray:
        """[pairs, dim]: where in a side's rows the first of each pair has its embedding for the second."""
        row_starts = {field: at * self._layout.width for at, field in enumerate(fields)}
        starts = np.array([row_starts[own] + partner * self._dim for own, partner in pairs])
        return starts[:, None] + np.arange(self._dim)

    def _weights_of(self, pairs: list[tuple[int, int]]) -> np.ndarray:
        return np.array([self._of_pair[min(pair), max(pair)] for pair in pairs])

    def _add_to(self, units: str, inputs: Inputs) -> str:
        values, weights = zip(*inputs, strict=True)
        return self._graph.Gemm(np.concatenate(weights).T.astype(np.float32), self._graph.join(values, axis=0), units)


def _column(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.float32)[:, None]
