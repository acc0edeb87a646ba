"""An auction's two sides, the context and the candidates: their fields, and the inputs in which a bidder gives them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnstream.model.encoding import keys, spans, values
from onnstream.model.encoding.columns import Column, field_columns
from onnstream.model.encoding.settings import FeatureSettings

CANDIDATES = "candidates"  # an input, and the name of their count in a shape
PADDING = 0  # fills a list up


@dataclass(frozen=True)
class Side:
    is_context: bool
    columns: tuple[Column, ...]  # in the model's order

    def of_kind(self, *kinds: int) -> list[Column]:
        return [column for column in self.columns if column.kind in kinds]

    @property
    def inputs(self) -> dict[str, list[Column]]:
        """By name: the categories, the numbers and the lists. Only the first is in a graph with no fields too."""
        stem = "context" if self.is_context else "candidate"
        return {
            "context" if self.is_context else CANDIDATES: self.of_kind(spans.CATEGORY),
            f"{stem}_numbers": self.of_kind(spans.BUCKETED, spans.SCALED),
            f"{stem}_lists": self.of_kind(spans.BAG),
        }

    def field_names(self) -> dict[str, list[str]]:
        """Those of each input, under their keys in the metadata."""
        return {f"{name.removesuffix('s')}_fields": [each.name for each in own] for name, own in self.inputs.items()}

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """The inputs, as a bidder makes them. The context is one row."""
        (of_categories, categories), (of_numbers, numbers), (of_lists, lists) = self.inputs.items()
        members = [[_members(row.get(column.name), column) for column in lists] for row in rows]
        longest = max((len(own) for row in members for own in row), default=0)
        arrays = {of_categories: signed([[key_of(row.get(each.name), each) for each in categories] for row in rows])}
        if numbers:
            arrays[of_numbers] = np.array(
                [[row.get(column.name, math.nan) for column in numbers] for row in rows], float
            )
        if lists:
            arrays[of_lists] = signed([[own + [PADDING] * (longest - len(own)) for own in row] for row in members])
        return {name: array[0] if self.is_context else array for name, array in arrays.items()}


def sides_of(features: FeatureSettings, candidate_fields: Collection[str]) -> tuple[Side, Side]:
    columns = field_columns(features)
    context = tuple(column for column in columns if column.name not in candidate_fields)
    return Side(True, context), Side(False, tuple(column for column in columns if column not in context))


def key_of(value: object, column: Column) -> int:
    """With no default: the graph puts that in."""
    return keys.text_key(values.category_text(value, column.spelling), column.seed)


def signed(unsigned_keys: Any) -> np.ndarray:
    return np.array(unsigned_keys, np.uint64).view(np.int64)


def _members(value: Sequence[object] | None, column: Column) -> list[int]:
    return [key_of(member, column) for member in value or ()]
