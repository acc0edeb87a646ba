"""Scores batches from a snapshot, on a CPU."""

import copy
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
from model.serving.rows import ServedRows, addresses_of
from model.snapshot.definition import read_definition
from model.state import Arrays, ModelSnapshot
from model.table.terms import terms_of

PIECE_EVENTS = 1024  # bounds the memory of a large request


class Scored(NamedTuple):
    ctr: np.ndarray
    unknown: np.ndarray  # for each field, its values that have no row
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

    def score(self, batch: Batch) -> Scored:
        if not len(batch):
            return Scored(np.empty(0, np.float32), *np.zeros((2, len(self._layout.fields)), np.int64))
        if len(batch) <= PIECE_EVENTS:
            return self._score(batch)
        pieces = [self._score(batch[start : start + PIECE_EVENTS]) for start in range(0, len(batch), PIECE_EVENTS)]
        ctr, unknown, missing = zip(*pieces, strict=True)
        return Scored(np.concatenate(ctr), np.sum(unknown, axis=0), np.sum(missing, axis=0))

    def _score(self, batch: Batch) -> Scored:
        terms, width = terms_of(batch, self._magnitudes), self._layout.width
        addresses = self._rows.find(terms.keys)
        counts = kernels.settle_unknown(
            addresses, terms.keys, terms.field_starts, self._rows.shared, self._missing_keys
        )
        if len(terms.weights):
            plain = terms.field_starts[terms.plain_fields]
            pooled = kernels.pool(addresses[plain:], terms.weights, terms.counts.ravel(), width)
            addresses = np.concatenate([addresses[:plain], addresses_of(pooled)])
        cells = addresses.reshape(-1, len(batch))
        logits = self._fused_logits(cells) if self._layout.is_fusable else self._plain_logits(cells)
        return Scored(1 / (1 + np.exp(-logits.clip(-MAX_LOGIT, MAX_LOGIT))), *counts)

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
        layout, ones = self._layout, np.ones(cells.size, np.int32)
        rows = kernels.pool(cells.T.ravel(), ones.astype(np.float32), ones, layout.width)
        features = self._network.operations(torch.from_numpy(rows).view(cells.shape[1], -1, layout.width))
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return self._network(features).numpy()
