"""Scores batches from a snapshot, on a CPU."""

import copy
from typing import Literal, NamedTuple

import numpy as np
import torch

from model.batch import Batch
from model.definition import read_definition
from model.encoder import missing_keys
from model.errors import Failure
from model.kernels import serving, simd
from model.network import probabilities, seeded_network
from model.operations import Features
from model.served_rows import ServedRows, addresses_of
from model.state import Arrays, ModelSnapshot
from model.terms import terms_of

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
        self._bfloat16 = precision == "bfloat16"
        self._missing_keys = missing_keys(self.features.fields)
        self._vector = simd.vector_of(self._layout.vector_size)
        self._network = seeded_network(self._layout).requires_grad_(False)
        self._load_dense(snapshot.parts["dense"])
        self._rows = ServedRows.of(self._checked(snapshot.parts["rows"]))

    @property
    def ids(self) -> int:
        return self._rows.count

    def with_delta(self, delta: ModelSnapshot) -> "Scorer":
        newer = copy.copy(self)
        newer._network = copy.deepcopy(self._network)
        newer._load_dense(delta.parts["dense"])
        newer._rows = self._rows.with_delta(self._checked(delta.parts["rows"]))
        return newer

    def _load_dense(self, dense: Arrays) -> None:
        self._network.load_state_dict({name: torch.tensor(array) for name, array in dense.items()})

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
        terms, width = terms_of(batch), self._layout.width
        addresses = self._rows.find(terms.keys)
        counts = serving.settle_unknown(
            addresses, terms.keys, terms.field_starts, self._rows.shared, self._missing_keys
        )
        if len(terms.weights):
            plain = terms.field_starts[terms.plain_fields]
            pooled = serving.pool(addresses[plain:], terms.weights, terms.counts.ravel(), width)
            addresses = np.concatenate([addresses[:plain], addresses_of(pooled)])
        cells = addresses.reshape(-1, len(batch))
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16):
            if self._layout.is_fusable:
                context, places, others, linear = serving.extract_apart(self._vector, cells, width)
                inputs = np.tile(context, (len(batch), 1))
                inputs[:, places] = others
                features = Features(torch.from_numpy(inputs), torch.from_numpy(linear))
            else:
                rows = serving.pool(
                    cells.T.ravel(), np.ones(cells.size, np.float32), np.ones(cells.size, np.int32), width
                )
                features = self._network.operations(torch.from_numpy(rows).view(len(batch), -1, width))
            return Scored(probabilities(self._network(features)).numpy(), *counts)
