"""A server's view of the click model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch, SharedBags
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from onnstream.model.history.entries import Entries
from onnstream.model.kernels import simd
from onnstream.model.network.layout import MAX_LOGIT, Layout
from onnstream.model.serving import kernels
from onnstream.model.serving.evidence import ServedEvidence
from onnstream.model.serving.explaining import Shares, shares_of
from onnstream.model.serving.history import ServedHistory
from onnstream.model.serving.layers import Precision, served_layers
from onnstream.model.serving.passes import LayerInputs
from onnstream.model.serving.rows import REMOVED, ServedRows, addresses_of
from onnstream.model.state import HISTORY, LEVEL_OFFSET, Arrays, ModelSnapshot, part_of_rank
from onnstream.model.table import doubt
from onnstream.model.table.priors import Priors
from onnstream.model.table.terms import Terms, own_terms_of

PIECE_EVENTS = 1024  # bounds the memory of a large request


class OutputScores(NamedTuple):
    scores: np.ndarray
    unknown: np.ndarray  # for each field, its values that have no row
    missing: np.ndarray
    variances: np.ndarray | None  # see Scored


class _Embedded(NamedTuple):
    cells: np.ndarray  # uint64 [fields, events]: the address of each embedding
    pooled: object  # keeps alive those that are sums of rows
    unknown: np.ndarray
    missing: np.ndarray
    variances: np.ndarray | None  # [events, fields + 1]


class ServedClicks:
    def __init__(self, features: FeatureSettings, layout: Layout, base: ModelSnapshot, precision: Precision) -> None:
        self.layout, self._precision, self._width = layout, precision, layout.width
        self._missing_keys = missing_keys(features.fields)
        self._fields = len(features.fields)  # an event's own. The layout's others are the entries of its history
        self.history = ServedHistory(Entries(features)) if features.history else None
        self._vector = simd.vector_of(layout.vector_size)
        self.rows, self.evidence = ServedRows.none(), ServedEvidence.none()
        self._lay_over(base)

    def with_delta(self, delta: ModelSnapshot) -> "ServedClicks":
        newer = copy.copy(self)
        newer._lay_over(delta)
        return newer

    def _lay_over(self, snapshot: ModelSnapshot) -> None:
        layout, dense = self.layout, snapshot.parts["dense"]
        dense = {**dense, "level": dense["level"] + dense[LEVEL_OFFSET]}
        rows, *others = (self._checked(snapshot.parts[part_of_rank("rows", rank)]) for rank in range(snapshot.ranks))
        self.rows = self.rows.with_delta(rows, *others)
        self.evidence, self.priors = self.evidence.with_delta(rows, *others), Priors.of(dense)
        self.new_variances = self.priors.new_variances[: self._fields]
        self._average = np.array(dense["average_rows"], np.float32)
        if self._average.shape != rows["shared"].shape or self.priors.by_field.shape != (len(layout.fields),):
            raise Failure("the snapshot's average rows or priors do not fit its model")
        if self.history:
            of_clicks = self.rows, self.evidence, self.priors, self._width
            self.history = self.history.with_delta(snapshot.parts[HISTORY], *of_clicks)
        self._shared, self.priors = self.rows.shared[: self._fields], self.priors.of_first(self._fields)
        self.magnitudes, self.dense = np.array(dense["magnitudes"]), dense
        if layout.is_fusable:
            self._level, self._product_share = np.float32(dense["level"][0]), float(dense["product_share"][0])
            self._layers = served_layers(layout, dense, self._precision)
        else:
            from onnstream.model.serving.with_torch import PlainNetwork

            self._network = PlainNetwork(layout, dense, in_bfloat16=self._precision == "bfloat16")

    def _checked(self, rows: Arrays) -> Arrays:
        """The kernels read rows by address, so a wrong shape must never reach them."""
        width = self.layout.width
        if rows["shared"].shape != (len(self.layout.fields), width) or rows["weights"].shape != (
            len(rows["keys"]),
            width,
        ):
            raise Failure("the snapshot's rows do not fit its model")
        return rows

    def score(self, batch: Batch, shared: SharedBags | None, cuts: Sequence[int], spread: bool) -> OutputScores:
        """A shared bag is pooled only once."""
        pieces = [
            OutputScores(kernels.probabilities(self._logits(each.cells, bounds), MAX_LOGIT), *each[2:])
            for bounds, each in self._embedded_pieces(batch, shared, cuts, spread)
        ]
        if len(pieces) == 1:
            return pieces[0]
        counts, variances = np.zeros(self._fields, np.int64), np.empty((0, self._fields + 1), np.float32)
        of_no_rows = OutputScores(np.empty(0, np.float32), counts, counts, variances)
        scores, unknown, missing, shares = zip(of_no_rows, *pieces, strict=True)
        totals = np.sum(unknown, axis=0), np.sum(missing, axis=0)
        return OutputScores(np.concatenate(scores), *totals, np.vstack(shares) if spread else None)

    def warm_up(self) -> None:
        """Has the kernels loaded that only rows which differ need."""
        self._logits(np.stack([self.rows.shared, addresses_of(self._average)], axis=1))

    def shares(self, batch: Batch, shared: SharedBags | None) -> Shares:
        average = addresses_of(self._average)
        pieces = [shares_of(each.cells, average, self._logits) for _, each in self._embedded_pieces(batch, shared)]
        return Shares(pieces[0].baseline, np.concatenate([piece.fields for piece in pieces]))

    def unknown_cells(self, batch: Batch, shared: SharedBags | None) -> np.ndarray:
        return cells_with(
            lambda keys: (self.rows.find(keys) <= REMOVED) & ~np.isin(keys, self._missing_keys), batch, shared
        )

    def _embedded_pieces(
        self, batch: Batch, shared: SharedBags | None, cuts: Sequence[int] = (), spread: bool = False
    ) -> Iterator[tuple[list[int], _Embedded]]:
        """Each comes with the bounds of its passes."""
        contexts = self._pool_shared(shared, spread) if shared else None
        for start, bounds in _pieces(len(batch), cuts):
            rows = slice(start, start + bounds[-1])
            piece = batch if bounds[-1] == len(batch) else batch[rows]
            own = self._embed(own_terms_of(piece, self.magnitudes), spread)
            if shared and contexts:
                bags, is_shared = slice(-len(contexts.cells), None), piece.bag_sizes.T == 0
                context_of = shared.context_of[rows]
                np.copyto(own.cells[bags], contexts.cells[:, context_of], where=is_shared)
                own.unknown[bags] += (contexts.unknown[:, context_of] * is_shared).sum(axis=1)
                own.missing[bags] += (contexts.missing[:, context_of] * is_shared).sum(axis=1)
                if own.variances is not None and contexts.variances is not None:
                    np.copyto(own.variances.T[:-1][bags], contexts.variances[:, context_of], where=is_shared)
            yield bounds, self._with_history(own, piece, self.history) if self.history else own

    def _with_history(self, own: _Embedded, batch: Batch, history: ServedHistory) -> _Embedded:
        buckets = history.buckets_of(batch.keys)
        cells, means = history.embed(buckets, own.cells)
        if own.variances is not None:  # a bucket is no ID to try out, so its share is no one field's
            own.variances[:, -1] += history.variances(buckets)
        return _Embedded(cells, (own.pooled, means), own.unknown, own.missing, own.variances)

    def _pool_shared(self, shared: SharedBags, spread: bool) -> _Embedded:
        """Each of its arrays is [multi-valued fields, contexts]."""
        contexts, bags = shared.sizes.shape
        sizes, fields = shared.sizes.ravel(), np.tile(np.arange(-bags, 0), contexts)
        addresses = self.rows.find(shared.keys)
        starts, weights, variances = np.r_[0, sizes.cumsum()], (1 / sizes).astype(np.float32).repeat(sizes), None
        if spread:
            priors, _, events = self.priors
            of_terms = doubt.term_variances(self.evidence.of(addresses), starts, priors[fields], events)
            variances = doubt.pooled(of_terms, weights, sizes).reshape(contexts, bags).T
        unknown, missing = _settle_unknown(
            addresses, shared.keys, starts, self._shared[fields], self._missing_keys[fields]
        )
        cells, pooled = np.empty(len(sizes), np.uint64), np.empty((len(sizes), self.layout.width), np.float32)
        kernels.pool(addresses, weights, sizes, pooled, cells)
        by_bag = [each.reshape(contexts, bags).T for each in (cells, unknown, missing)]
        return _Embedded(by_bag[0], pooled, by_bag[1], by_bag[2], variances)

    def _embed(self, terms: Terms, spread: bool) -> _Embedded:
        addresses = self.rows.find(terms.keys)
        variances = doubt.variances_of(terms, self.evidence.of(addresses), self.priors) if spread else None
        unknown, missing = _settle_unknown(addresses, terms.keys, terms.field_starts, self._shared, self._missing_keys)
        if not terms.counts.size:
            return _Embedded(addresses.reshape(-1, terms.events), None, unknown, missing, variances)
        plain = terms.plain_fields * terms.events
        cells = np.concatenate([addresses[:plain], np.empty(terms.counts.size, np.uint64)])
        pooled = np.empty((terms.counts.size, self.layout.width), np.float32)
        kernels.pool(addresses[plain:], terms.weights, terms.counts.ravel(), pooled, cells[plain:])
        return _Embedded(cells.reshape(-1, terms.events), pooled, unknown, missing, variances)

    def _logits(self, cells: np.ndarray, bounds: Sequence[int] = ()) -> np.ndarray:
        """What all rows of a pass share has its pairs, and its share of the first layer, worked out once."""
        bounds = bounds or (0, cells.shape[1])
        if not self.layout.is_fusable:
            rows = np.empty((cells.size, self._width), np.float32)
            kernels.gather(cells.T.ravel(), rows)
            rows = rows.reshape(*cells.T.shape, self._width)
            return np.concatenate([self._network.logits(rows[start:end]) for start, end in pairwise(bounds)])
        inputs, shortcut = self._extract(cells, bounds)
        return shortcut + self._level + self._layers.logits(inputs)

    def _extract(self, cells: np.ndarray, bounds: Sequence[int]) -> tuple[LayerInputs, np.ndarray]:
        (fields, events), count, size = cells.shape, len(bounds) - 1, self.layout.input_size
        is_context, passes = np.empty((count, fields), np.bool_), np.empty((count, 4), np.int64)
        widest = kernels.plan_passes(cells, np.array(bounds), self.layout.vector_size, is_context, passes)
        contexts, places = np.zeros((count + 1, size), np.float32), np.empty((count + 2, size), np.int64)
        others, shortcut = np.empty((events, widest), np.float32), np.empty(events, np.float32)
        scratch = np.empty((fields, self._width), np.float32), np.empty((2, fields * (fields + 1) // 2, 2), np.uint32)
        kernels.extract_apart(
            self._vector, cells, is_context, contexts, passes, places, others, *scratch, self._product_share, shortcut
        )
        return LayerInputs(contexts[:count], passes, places, others), shortcut


def _settle_unknown(
    addresses: np.ndarray, keys: np.ndarray, starts: np.ndarray, shared: np.ndarray, missing_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts = np.empty((2, len(shared)), np.int64)
    kernels.settle_unknown(addresses, keys, starts, shared, missing_keys, counts)
    return counts[0], counts[1]


def _pieces(events: int, cuts: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Each piece's first event, and its passes' bounds from there. A pass is cut up the same wherever it begins."""
    start, bounds = 0, [0]
    for end in (*cuts, events):
        while end - start > PIECE_EVENTS:
            if len(bounds) == 1:
                bounds.append(PIECE_EVENTS)
            yield start, bounds
            start, bounds = start + bounds[-1], [0]
        if end - start > bounds[-1]:
            bounds.append(end - start)
    if len(bounds) > 1:
        yield start, bounds


def cells_with(test: Callable[[np.ndarray], np.ndarray], batch: Batch, shared: SharedBags | None) -> np.ndarray:
    """bool [events, fields]: where the key, or any in a list, passes the test."""

    def in_bags(keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        bag_of_key = np.arange(sizes.size).repeat(sizes.ravel())
        return np.bincount(bag_of_key[test(keys)], minlength=sizes.size).reshape(sizes.shape) > 0

    cells: np.ndarray = test(batch.keys.ravel()).reshape(batch.keys.shape)
    bags = in_bags(batch.bag_keys, batch.bag_sizes)
    if shared:
        bags = np.where(batch.bag_sizes == 0, in_bags(shared.keys, shared.sizes)[shared.context_of], bags)
    cells[:, cells.shape[1] - bags.shape[1] :] = bags
    return cells
