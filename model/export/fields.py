"""Turns one side's inputs into keys and weights inside a graph, as the encoder does with raw values."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnstream.model.conversions.slots import BAG_SLOTS
from onnstream.model.encoding import spans
from onnstream.model.encoding.columns import Column
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.export import numbers
from onnstream.model.export.graph import Graph, integers
from onnstream.model.export.sides import CANDIDATES, PADDING, Side, signed
from onnstream.model.table.terms import MAX_UNITS

_SIGN = np.int64(-(2**63))


class TermGroup(NamedTuple):
    """Fields whose embeddings are each a weighted sum of rows. The context has one row of them."""

    names: list[str]
    keys: str  # [rows, fields, terms], or with no weights [rows, fields]
    weights: str | None = None

    def shaped(self, graph: Graph, line: str) -> str:
        """Takes one number for each key, and gives [rows, fields, terms]."""
        if self.weights:
            return graph.Reshape(line, graph.Shape(self.keys))
        return graph.reshape(line, -1, len(self.names), 1)


class SideFields:
    def __init__(self, graph: Graph, side: Side) -> None:
        self._graph, self._side = graph, side
        self.fixed_keys = [signed([])]  # those that name no ID, but a bucket or the lack of a value
        (of_categories, categories), (of_numbers, numeric), (of_lists, lists) = side.inputs.items()
        self._categories = self._declare(of_categories, np.int64, len(categories))
        self._numbers = self._declare(of_numbers, np.float64, len(numeric)) if numeric else ""
        self._lists = self._declare(of_lists, np.int64, len(lists), f"{of_lists}_length") if lists else ""

    def _declare(self, name: str, dtype: type, *shape: int | str) -> str:
        if self._side.is_context:
            return self._graph.Unsqueeze(self._graph.input(name, dtype, shape), integers(0))
        return self._graph.input(name, dtype, (CANDIDATES, *shape))

    @cached_property
    def plain(self) -> TermGroup | None:
        """The categorical and the numeric fields."""
        graph, keys = self._graph, []
        if categories := self._side.of_kind(spans.CATEGORY):
            missing, defaults = self._missing(categories), signed([column.read(None)[0] for column in categories])
            keys, self.fixed_keys = [self._categories], [*self.fixed_keys, defaults]
            if (missing != defaults).any():
                keys = [graph.Where(graph.Equal(self._categories, missing), defaults, self._categories)]
        if numeric := self._side.of_kind(spans.BUCKETED):
            keys.append(self._noted(numbers.numeric_keys(graph, self._numbers_at(0, len(numeric)), numeric)))
        return TermGroup(_names(categories + numeric), graph.join(keys, axis=1)) if keys else None

    def for_clicks(self, units: dict[str, float]) -> list[TermGroup]:
        """`units` has the usual size of each field's values."""
        graph, groups = self._graph, [self.plain] if self.plain else []
        if scaled := self._side.of_kind(spans.SCALED):
            own, missing = signed(numbers.scaled_keys(scaled)), self._missing(scaled)
            self.fixed_keys += [own, missing]
            present = numbers.is_present(graph, self._scaled)
            in_units = graph.Div(self._scaled, np.array([units[column.name] for column in scaled]))
            weights = graph.Clip(graph.Where(present, in_units, np.float64(1)), *np.array([-MAX_UNITS, MAX_UNITS]))
            terms = graph.Where(present, own, missing), graph.cast(weights, np.float32)
            groups.append(TermGroup(_names(scaled), *(graph.Unsqueeze(each, integers(2)) for each in terms)))
        if self._lists:
            groups.append(self._averaged(*self._members))
        return groups

    def for_conversions(self) -> list[TermGroup]:
        graph, groups = self._graph, [self.plain] if self.plain else []
        if scaled := self._side.of_kind(spans.SCALED):
            groups.append(
                TermGroup(_names(scaled), self._noted(numbers.scaled_conversion_keys(graph, self._scaled, scaled)))
            )
        if self._lists:
            keys, counted = self._members
            is_early = graph.LessOrEqual(graph.CumSum(counted, np.int64(2)), np.float32(BAG_SLOTS))
            groups.append(self._averaged(keys, graph.Where(is_early, counted, np.float32(0))))
        return groups

    @cached_property
    def _scaled(self) -> str:
        """With their defaults."""
        first, columns = len(self._side.of_kind(spans.BUCKETED)), self._side.of_kind(spans.SCALED)
        given = self._numbers_at(first, len(columns))
        defaults = np.array([each.read(None)[1] for each in columns], float)
        return self._graph.Where(numbers.is_present(self._graph, given), given, np.nan_to_num(defaults, nan=math.inf))

    @cached_property
    def _members(self) -> tuple[str, str]:
        """Each list in the order of its unsigned keys, and a 1 for each member that is not padding or a repeat."""
        graph, columns, padding = self._graph, self._side.of_kind(spans.BAG), np.int64(PADDING)
        defaults = [column.read(None)[2] for column in columns]
        padded = signed([own + [PADDING] * (max(map(len, defaults)) - len(own)) for own in defaults])
        self.fixed_keys.append(padded.ravel())
        keys = graph.Where(graph.Equal(self._lists, self._missing(columns)[:, None]), padding, self._lists)
        sizes = graph.sum_over(graph.cast(graph.Not(graph.Equal(keys, padding)), np.float32), 2, keep=True)
        keys = graph.Concat(keys, graph.Where(graph.Equal(sizes, np.float32(0)), padded, padding), axis=2)
        keys = graph.BitwiseXor(graph.sort(graph.BitwiseXor(keys, _SIGN)), _SIGN)
        # Padding comes first, so each of those equals the key before it too.
        before = graph.Slice(graph.Pad(keys, integers(0, 0, 1, 0, 0, 0)), integers(0), integers(-1), integers(2))
        return keys, graph.cast(graph.Not(graph.Equal(keys, before)), np.float32)

    def _averaged(self, keys: str, counted: str) -> TermGroup:
        weights = self._graph.Div(counted, self._graph.sum_over(counted, 2, keep=True))
        return TermGroup(_names(self._side.of_kind(spans.BAG)), keys, weights)

    def _numbers_at(self, first: int, count: int) -> str:
        return self._graph.Slice(self._numbers, integers(first), integers(first + count), integers(1))

    def _noted(self, bucketed: numbers.Bucketed) -> str:
        self.fixed_keys.append(bucketed.possible)
        return bucketed.keys

    @staticmethod
    def _missing(columns: list[Column]) -> np.ndarray:
        return signed(missing_keys(_names(columns)))


def _names(columns: list[Column]) -> list[str]:
    return [column.name for column in columns]
