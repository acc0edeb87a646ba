"""Scores batches from a snapshot, on a CPU."""

import copy
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from model.batch import Batch
from model.encoding.encoder import missing_keys
from model.errors import Failure
from model.kernels import simd
from model.network.network import MAX_LOGIT, stored_network
from model.serving import kernels
from model.serving.layers import ServedLayers
from model.serving.rows import REMOVED, ServedRows
from model.snapshot.definition import read_definition
from model.state import Arrays, ModelSnapshot
from model.table.terms import Terms, terms_of

PIECE_EVENTS = 1024  # bounds the memory of a large request


class Scored(NamedTuple):
    ctr: np.ndarray
    unknown: np.ndarray  # for each field, its values that have no row
    missing: np.ndarray


class _Embedded(NamedTuple):
    cells: np.ndarray  # uint64 [fields, events]: the address of each embedding
    pooled: np.ndarray | None  # keeps alive those that are sums of rows
    unknown: np.ndarray
    missing: np.ndarray


class Scorer:
    """One version of a model. It never changes, and neither copies nor writes the snapshot's rows."""

    def __init__(self, snapshot: ModelSnapshot, precision: Literal["float32", "bfloat16"] = "float32") -> None:
        self.features, self._layout = read_definition(snapshot.definition)
        self.settings = self._layout.settings
        self._dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self._missing_keys = missing_keys(self.features.fields)
        self._vector = simd.vector_of(self._layout.vector_size)
        self._load_dense(snapshot.parts["dense"])
        self._rows = ServedRows.of(self._checked(snapshot.parts["rows"]))

    @property
    def ids(self) -> int:
        return self._rows.count

    def with_delta(self, delta: ModelSnapshot) -> "Scorer":
        newer = copy.copy(self)
        newer._load_dense(delta.parts["dense"])
        newer._rows = self._rows.with_delta(self._checked(delta.parts["rows"]))
        return newer

    def _load_dense(self, dense: Arrays) -> None:
        layout = self._layout
        self._magnitudes = np.array(dense["magnitudes"])
        if layout.is_fusable:
            self._level, self._product_share = dense["level"][0], dense["product_share"][0]
            self._layers = ServedLayers(layout, dense, self._dtype)
        else:
            self._network = stored_network(layout, dense)

    def _checked(self, rows: Arrays) -> Arrays:
        """The kernels read rows by address, so a wrong shape must never reach them."""
        width = self._layout.width
        if rows["shared"].shape != (len(self._layout.fields), width) or rows["weights"].shape != (
            len(rows["keys"]),
            width,
        ):
            raise Failure("the snapshot's rows do not fit its model")
        return rows

    def score(self, batch: Batch, shared_bags: Sequence[np.ndarray] = ()) -> Scored:
        """`shared_bags` are those of a request's Candidates. Each is looked up and pooled once."""
        fields = len(self._layout.fields)
        if not len(batch):
            return Scored(np.empty(0, np.float32), *np.zeros((2, fields), np.int64))
        shared = self._pool_shared(shared_bags) if len(shared_bags) else None
        if len(batch) <= PIECE_EVENTS:
            return self._score(batch, shared)
        starts = range(0, len(batch), PIECE_EVENTS)
        ctr, unknown, missing = zip(*(self._score(batch[at : at + PIECE_EVENTS], shared) for at in starts), strict=True)
        return Scored(np.concatenate(ctr), np.sum(unknown, axis=0), np.sum(missing, axis=0))

    def unknown_cells(self, batch: Batch, shared_bags: Sequence[np.ndarray] = ()) -> np.ndarray:
        """bool [events, fields]: where a value, or a member of a list, has no row. A missing value is not unknown."""

        def lacks_row(keys: np.ndarray) -> np.ndarray:
            return (self._rows.find(keys) <= REMOVED) & ~np.isin(keys, self._missing_keys)

        unknown: np.ndarray = lacks_row(batch.keys.ravel()).reshape(batch.keys.shape)
        sizes = batch.bag_sizes
        bags = unknown[:, unknown.shape[1] - sizes.shape[1] :]
        bag_of_key = np.arange(sizes.size).repeat(sizes.ravel())
        bags[:] = np.bincount(bag_of_key[lacks_row(batch.bag_keys)], minlength=sizes.size).reshape(sizes.shape)
        for bag, keys in enumerate(shared_bags):
            bags[sizes[:, bag] == 0, bag] = lacks_row(keys).any()
        return unknown

    def _pool_shared(self, bags: Sequence[np.ndarray]) -> _Embedded:
        sizes = np.array([len(bag) for bag in bags], np.int32)
        starts = np.zeros(len(self._layout.fields) + 1, np.int64)
        starts[-len(bags) :] = sizes.cumsum()
        return self._embed(
            Terms(1, 0, np.concatenate(bags), starts, (1 / sizes).astype(np.float32).repeat(sizes), sizes)
        )

    def _embed(self, terms: Terms) -> _Embedded:
        addresses = self._rows.find(terms.keys)
        counts = kernels.settle_unknown(
            addresses, terms.keys, terms.field_starts, self._rows.shared, self._missing_keys
        )
        if not terms.counts.size:
            return _Embedded(addresses.reshape(-1, terms.events), None, *counts)
        plain = terms.plain_fields * terms.events
        cells = np.concatenate([addresses[:plain], np.empty(terms.counts.size, np.uint64)])
        pooled = np.empty((terms.counts.size, self._layout.width), np.float32)
        kernels.pool(addresses[plain:], terms.weights, terms.counts.ravel(), pooled, cells[plain:])
        return _Embedded(cells.reshape(-1, terms.events), pooled, *counts)

    def _score(self, batch: Batch, shared: _Embedded | None) -> Scored:
        with np.errstate(divide="ignore"):  # an empty bag has no terms to take its weight
            own = self._embed(terms_of(batch, self._magnitudes))
        if shared:
            bags, is_shared = slice(-len(shared.cells), None), batch.bag_sizes.T == 0
            np.copyto(own.cells[bags], shared.cells, where=is_shared)
            takers = is_shared.sum(axis=1)
            own.unknown[bags] += takers * shared.unknown[bags]
            own.missing[bags] += takers * shared.missing[bags]
        logits = self._fused_logits(own.cells) if self._layout.is_fusable else self._plain_logits(own.cells)
        return Scored(1 / (1 + np.exp(-logits.clip(-MAX_LOGIT, MAX_LOGIT))), own.unknown, own.missing)

    def _fused_logits(self, cells: np.ndarray) -> np.ndarray:
        """The fields that all rows share have their pairs, and their share of the first layer, worked out once."""
        context, places, others, shortcut = kernels.extract_apart(
            self._vector, cells, self._layout.width, self._product_share
        )
        x = self._layers.first(torch.from_numpy(context))
        if len(places):
            x = self._layers.add_to_first(x, torch.from_numpy(places), torch.from_numpy(others))
        return self._level + (shortcut + self._layers.rest(x))

    def _plain_logits(self, cells: np.ndarray) -> np.ndarray:
        layout = self._layout
        rows = np.empty((cells.size, layout.width), np.float32)
        kernels.gather(cells.T.ravel(), rows)
        features = self._network.operations(torch.from_numpy(rows).view(cells.shape[1], -1, layout.width))
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return self._network(features).numpy()
