"""Where each embedding lies in an ID's row, and which inputs the first layer takes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations
from math import gcd
from typing import Any, Literal, NamedTuple

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.settings import ModelSettings

MAX_LOGIT = 15.0  # keeps a float32 probability inside (0, 1)
BOOKKEEPING_BYTES = 80  # an ID's key, its place in the index and when it was last seen


class Parts(NamedTuple):
    embeddings: Literal["aware", "plain"] | None
    deep: tuple[str, ...] = ()  # what feeds the hidden layers; "products" are the configured operations
    summed_products: bool = False
    always_linear: bool = False


ARCHITECTURES = {
    "linear": Parts(None, always_linear=True),
    "fm": Parts("plain", summed_products=True, always_linear=True),
    "ffm": Parts("aware", summed_products=True, always_linear=True),
    "dnn": Parts("plain", ("copy",)),
    "pnn": Parts("plain", ("copy", "products")),
    "deepfm": Parts("plain", ("copy",), summed_products=True, always_linear=True),
    "ipnn": Parts("plain", ("copy", "factorised")),
    "opnn": Parts("plain", ("copy", "superposition")),
    "onn": Parts("aware", ("copy", "products")),
}


class Span(NamedTuple):
    """A named run of numbers: a slice of a row, or of the first layer's input."""

    operation: str
    fields: tuple[str, ...]
    size: int


def starts_of(spans: list[Span]) -> dict[Span, int]:
    return dict(zip(spans, accumulate((span.size for span in spans), initial=0), strict=False))


@dataclass(frozen=True)
class Layout:
    fields: tuple[str, ...]
    settings: ModelSettings

    def __post_init__(self) -> None:
        sized = [*self.settings.field_dims, *(name for pair in self.settings.pair_dims for name in pair[:2])]
        for name in sized:
            if name not in self.fields:
                raise ConfigError(f'[model] field_dims or pair_dims names "{name}", which is not under [features]')

    @property
    def parts(self) -> Parts:
        return ARCHITECTURES[self.settings.architecture]

    @property
    def has_linear(self) -> bool:
        return self.parts.always_linear or self.settings.linear_term

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        """Each pair is named in alphabetical order, so that it keeps its name when the fields are listed otherwise."""
        return [(min(pair), max(pair)) for pair in combinations(self.fields, 2)]

    @cached_property
    def _pair_dims(self) -> dict[frozenset[str], int]:
        return {frozenset(pair[:2]): pair[2] for pair in self.settings.pair_dims}

    def dim(self, field: str, partner: str) -> int:
        """The size of a field's embedding for a product with `partner`, or for its copy where that is itself."""
        if field == partner:
            return self.settings.field_dims.get(field, self.settings.embedding_dim)
        smaller = min(self.dim(field, field), self.dim(partner, partner))
        return self._pair_dims.get(frozenset((field, partner)), smaller)

    @cached_property
    def slices(self) -> dict[str, list[Span]]:
        """The embeddings in a row of each field, in order. The linear weight, if any, is a row's last number."""
        return {field: self._slices_of(field) for field in self.fields}

    def _slices_of(self, field: str) -> list[Span]:
        if self.parts.embeddings != "aware":
            return [Span("all", (), self.dim(field, field))] if self.parts.embeddings else []
        slices = []
        for number, operation in enumerate(self.settings.operations):
            for partner in self.fields:
                if partner != field:
                    slices.append(Span(operation, (partner,), self.dim(field, partner)))
                elif number == 0 and self.parts.deep:  # the copy takes the place of the product with itself
                    slices.append(Span("copy", (), self.dim(field, field)))
        return slices

    @cached_property
    def inputs(self) -> list[Span]:
        spans = []
        if "copy" in self.parts.deep:
            spans += [Span("copy", (field,), self.dim(field, field)) for field in self.fields]
        if "products" in self.parts.deep:
            spans += [Span(operation, pair, 1) for operation in self.settings.operations for pair in self.pairs]
        if "superposition" in self.parts.deep:
            spans.append(Span("superposition", (), self.settings.embedding_dim**2))
        return spans

    @cached_property
    def input_size(self) -> int:
        return sum(span.size for span in self.inputs)

    @cached_property
    def products(self) -> slice:
        """Where the pairs' products lie among the inputs: last."""
        return slice(self.input_size - sum(len(span.fields) == 2 for span in self.inputs), None)

    @property
    def trains_otherwise(self) -> bool:
        """Whether a training pass gives other scores than a server would."""
        return bool(self.parts.deep) and (self.settings.norm == "batch" or self.settings.dropout > 0)

    @cached_property
    def vector_size(self) -> int:
        """How many numbers share a step size: one embedding, or where their sizes differ, their common divisor."""
        return gcd(*(span.size for slices in self.slices.values() for span in slices)) or 1

    @cached_property
    def vectors(self) -> int:
        return max(sum(span.size for span in slices) for slices in self.slices.values()) // self.vector_size

    @property
    def width(self) -> int:
        return self.vectors * self.vector_size + self.has_linear

    @property
    def optimizer_width(self) -> int:
        return 2 * self.width if self.settings.optimizer == "adam" else self.vectors + self.has_linear + self.adapts

    @property
    def adapts(self) -> bool:
        """Whether a row's optimizer state ends with the trace of its linear weight's recent moves."""
        return self.settings.optimizer == "adagrad" and self.has_linear and self.settings.adaptation > 0

    @property
    def bytes_per_id(self) -> int:
        return 4 * (self.width + self.optimizer_width) + BOOKKEEPING_BYTES

    @cached_property
    def is_fusable(self) -> bool:
        """Whether a row is one embedding of the same size for each field, as the fused kernels expect."""
        settings = self.settings
        is_uniform = not settings.field_dims and not settings.pair_dims
        return settings.architecture == "onn" and settings.operations == ("inner",) and is_uniform

    def describe(self) -> dict[str, Any]:
        """For a snapshot's manifest: each span as [operation, *fields, size]."""

        def listed(spans: list[Span]) -> list[list[str | int]]:
            return [[span.operation, *span.fields, span.size] for span in spans]

        return {
            "row": {field: listed(slices) for field, slices in self.slices.items()},
            "row_ends_with_linear_weight": self.has_linear,
            "inputs": listed(self.inputs),
        }


def bytes_per_id(features: FeatureSettings, settings: ModelSettings) -> int:
    return Layout(features.inputs, settings).bytes_per_id
