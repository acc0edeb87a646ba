"""The operations of every architecture in plain torch: from each field's row to what the layers take."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from onnstream.model.network.layout import Layout, Span, starts_of


class Features(NamedTuple):
    inputs: Tensor  # [events, inputs], as Layout.inputs names them
    shortcut: Tensor  # [events], added to the logit: the linear term, and a factorisation machine's sum
    first_layer_term: Tensor | None = None  # [events, units], added before the first ReLU


class Outer(nn.Module):
    """One learned matrix for each pair: the weighted sum of the outer product's entries."""

    def __init__(self, pairs: int, dim: int) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(pairs, dim, dim) / dim**0.5)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return (torch.einsum("bpi,pij->bpj", left, self.matrix) * right).sum(2)


class Subnetwork(nn.Module):
    """One hidden layer for each pair, as wide as an embedding."""

    def __init__(self, pairs: int, dim: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(pairs, 2 * dim, dim) / dim**0.5)
        self.output = nn.Parameter(torch.zeros(pairs, dim))  # so that an added field's pairs start silent

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return (torch.einsum("bpi,pij->bpj", torch.cat([left, right], 2), self.hidden).relu() * self.output).sum(2)


class Operations(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, settings = layout, layout.settings
        self._dim = max((span.size for slices in layout.slices.values() for span in slices), default=0)
        kinds = {"outer": Outer, "subnetwork": Subnetwork}
        self.pairwise = nn.ModuleDict(
            {op: kinds[op](len(layout.pairs), self._dim) for op in settings.operations if op in kinds}
        )
        if "factorised" in layout.parts.deep:
            self.factors = nn.Parameter(torch.randn(len(layout.fields), settings.hidden[0]))
        self._places: dict[str, Tensor] = {}

    def forward(self, cells: Tensor) -> Features:
        """Equations 1 to 3. `cells` is [events, fields, width]: each field's row."""
        layout, parts = self._layout, self._layout.parts
        shortcut = cells[..., -1].sum(1) if layout.has_linear else cells.new_zeros(len(cells))
        embeddings = cells[..., : self._dim]  # all that a row holds where embeddings are plain
        inputs, first_layer_term = [cells.new_zeros(len(cells), 0)], None
        if "copy" in parts.deep:
            inputs.append(cells.flatten(1).index_select(1, self._places_for("copy", cells.device)))
        if "products" in parts.deep:
            inputs += [self._products(operation, cells) for operation in layout.settings.operations]
        if parts.summed_products:
            shortcut = shortcut + self._products("inner", cells).sum(1)
        if "superposition" in parts.deep:
            total = embeddings.sum(1)
            inputs.append((total[:, :, None] * total[:, None, :]).flatten(1))
        if "factorised" in parts.deep:
            first_layer_term = (embeddings.transpose(1, 2) @ self.factors).square().sum(1)
        return Features(torch.cat(inputs, 1), shortcut, first_layer_term)

    def _products(self, operation: str, cells: Tensor) -> Tensor:
        layout = self._layout
        if operation == "inner" and layout.parts.embeddings == "plain":
            embeddings = cells[..., : self._dim]
            i, j = torch.triu_indices(len(layout.fields), len(layout.fields), 1, device=cells.device)
            return (embeddings @ embeddings.transpose(1, 2)).flatten(1).index_select(1, i * len(layout.fields) + j)
        padded = nn.functional.pad(cells.flatten(1), (0, 1))  # a zero, which fills out the shorter embeddings
        picked = padded.index_select(1, self._places_for(operation, cells.device))
        left, right = picked.unflatten(1, (2, len(layout.pairs), self._dim)).unbind(1)
        return (left * right).sum(2) if operation == "inner" else self.pairwise[operation](left, right)

    def _places_for(self, operation: str, device: torch.device) -> Tensor:
        """The paper's map from an operation to its embeddings, as places in an event's rows laid end to end."""
        if operation not in self._places:
            layout = self._layout
            starts = {field: starts_of(slices) for field, slices in layout.slices.items()}
            numbers = {field: number for number, field in enumerate(layout.fields)}

            def places(field: str, partner: str) -> list[int]:
                span = Span(operation, () if field == partner else (partner,), layout.dim(field, partner))
                start = numbers[field] * layout.width + (
                    starts[field][span] if layout.parts.embeddings == "aware" else 0
                )
                filler = [] if field == partner else [len(layout.fields) * layout.width] * (self._dim - span.size)
                return [*range(start, start + span.size), *filler]

            sides = (
                [(f, f) for f in layout.fields]
                if operation == "copy"
                else layout.pairs + [p[::-1] for p in layout.pairs]
            )
            listed = [place for side in sides for place in places(*side)]
            self._places[operation] = torch.tensor(listed, dtype=torch.int64, device=device)
        return self._places[operation]
