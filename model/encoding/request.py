"""Encodes contexts and their candidates, each of which is laid over its context field by field."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from onnstream.model.batch import Batch, Candidates, SharedBags, runs
from onnstream.model.encoding import spans
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.reader import Cells
from onnstream.model.encoding.spans import Spans
from onnstream.model.encoding.values import BadValue

_SCORED_APART = (
    16  # from so many candidates on, working their context out once saves more than a pass of their own costs
)


@dataclass(frozen=True)
class Requests:
    """How a run of events divides into requests. Each is a context and then its candidates."""

    starts: Sequence[int]  # of each, and then the end of the last
    has_candidates: Sequence[bool]  # one that has no such list has its context scored
    is_batch: bool = False

    def rows(self) -> list[int]:
        """How many scores each gets."""
        spans = zip(pairwise(self.starts), self.has_candidates, strict=True)
        return [end - start - has_candidates for (start, end), has_candidates in spans]

    def place_of(self, event: int) -> str:
        number = bisect_right(self.starts, event) - 1
        within = event - self.starts[number]
        return f"requests[{number}]." * self.is_batch + (f"candidates[{within - 1}]" if within else "features")


def encode_request(
    encoder: Encoder, context: dict[str, Any], candidates: list[dict[str, Any]] | None, now: float = math.nan
) -> Batch:
    """The plain twin of `read_requests`, from objects. Each row holds all its values."""
    rows = encoder.reader.pick([context])
    cells = encoder.reader.read_values(rows + encoder.reader.pick(candidates or (), rows[0]))
    _refuse_faults(cells, Requests([0, len(cells.keys)], [candidates is not None]))
    return encoder.batch_of(cells, now)[slice(0 if candidates is None else 1, None)]


def read_requests(
    encoder: Encoder, json: bytes, events: np.ndarray, found: Spans, now: float, requests: Requests
) -> Candidates:
    """From the spans of the events in `json`. A context's values are read once."""
    reader = encoder.reader
    cells = reader.read_spans(found, reader.json_values(json, events, found))
    _refuse_faults(cells, requests)
    if not any(requests.has_candidates):
        return Candidates(encoder.batch_of(cells, now))

    counts = requests.rows()
    own: slice | np.ndarray = slice(1, None)
    contexts: int | np.ndarray = 0
    cuts: list[int] = []
    if len(counts) > 1:
        starts, sizes = np.array(requests.starts[:-1]), np.array(counts)
        own, contexts = runs(starts + requests.has_candidates, sizes), starts.repeat(sizes)
        ends, is_apart = sizes.cumsum(), sizes >= _SCORED_APART
        cuts = np.union1d(ends[is_apart], (ends - sizes)[is_apart]).tolist()
    is_shared = found.forms.reshape(cells.keys.shape)[own] == spans.NOWHERE
    keys, numbers = (np.where(is_shared, column[contexts], column[own]) for column in (cells.keys, cells.numbers))
    bag_sizes, bag_keys, shared = cells.bag_sizes[own], cells.bag_keys, None
    if len(reader.bags):
        firsts = (cells.bag_sizes.cumsum() - cells.bag_sizes.ravel()).reshape(cells.bag_sizes.shape)
        of_contexts = cells.bag_sizes[requests.starts[:-1]]
        shared_keys = bag_keys[runs(firsts[requests.starts[:-1]].ravel(), of_contexts.ravel())]
        shared = SharedBags(shared_keys, of_contexts, np.arange(len(counts)).repeat(counts))
        bag_sizes = bag_sizes * ~is_shared[:, reader.bags]
        bag_keys = bag_keys[runs(firsts[own].ravel(), bag_sizes.ravel())]
    rows = Cells(keys, numbers, bag_sizes, bag_keys, cells.carried[own], found, {})
    return Candidates(encoder.batch_of(rows, now), shared, cuts)


def _refuse_faults(cells: Cells, requests: Requests) -> None:
    for row, bad in cells.faults.items():
        raise BadValue(bad.reason, f"{requests.place_of(row)}.{bad.detail}")
