"""Encodes contexts and their candidates, where a candidate's key replaces all that its context has under it."""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from onnstream.model.batch import Batch, Candidates, SharedBags, runs
from onnstream.model.encoding import paths, spans
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.reader import Cells
from onnstream.model.encoding.values import BadValue

# From so many candidates on, working their context out once saves more than a pass of their own costs.
_SCORED_APART = 16


@dataclass(frozen=True)
class Requests:
    """How a run of events divides into requests. Each is a context and then its candidates."""

    starts: Sequence[int]  # of each, and then the end of the last
    has_candidates: Sequence[bool]  # one that has no such list has its context scored
    is_batch: bool = False
    numbers: Sequence[int] = ()  # where these are only some of a batch's requests: the place of each

    def rows(self, failed: Collection[int] = ()) -> list[int]:
        """How many scores each gets."""
        spans = zip(pairwise(self.starts), self.has_candidates, strict=True)
        counts = [end - start - has_candidates for (start, end), has_candidates in spans]
        for number in failed:
            counts[number] = 0
        return counts

    def number_of(self, event: int) -> int:
        return bisect_right(self.starts, event) - 1

    def place_of(self, event: int) -> str:
        number = self.number_of(event)
        within = event - self.starts[number]
        request = f"requests[{self.numbers[number] if self.numbers else number}]." * self.is_batch
        return request + (f"candidates[{within - 1}]" if within else "features")


def encode_request(
    encoder: Encoder, context: dict[str, Any], candidates: list[dict[str, Any]] | None, now: float = math.nan
) -> Batch:
    """The plain twin of a scan and `lay_over_contexts`, from objects. Each row holds all its values."""
    is_bag = {column.name: column.kind == spans.BAG for column in encoder.reader.columns}

    def value_of(name: str, candidate: dict[str, Any]) -> object:
        value = paths.lookup(candidate, name)
        if value is paths.ABSENT and candidate.keys().isdisjoint(paths.keys_over(name, is_bag)):
            value = paths.lookup(context, name)
        return None if value is paths.ABSENT else value

    events: list[dict[str, Any]] = [{}, *(candidates or ())]  # the first is the context alone
    rows = [[value_of(name, event) for name in encoder.reader.names] for event in events]
    cells, requests = encoder.reader.read_values(rows), Requests([0, len(rows)], [candidates is not None])
    for row, bad in cells.faults.items():
        raise BadValue(bad.reason, f"{requests.place_of(row)}.{bad.detail}")
    return encoder.batch_of(cells, now)[slice(0 if candidates is None else 1, None)]


def lay_over_contexts(
    encoder: Encoder, cells: Cells, replaced: np.ndarray, now: float, requests: Requests, failed: Collection[int]
) -> Candidates:
    """From the cells of all the events, so a context's values are read once. The `failed` requests get no rows."""
    if not (failed or any(requests.has_candidates)):
        return Candidates(encoder.batch_of(cells, now))

    reader, found, counts = encoder.reader, cells.found, requests.rows(failed)
    own: slice | np.ndarray = slice(1, None)
    contexts: int | np.ndarray = 0
    cuts: list[int] = []
    if len(counts) > 1 or failed:
        starts, sizes = np.array(requests.starts[:-1]), np.array(counts)
        own, contexts = runs(starts + requests.has_candidates, sizes), starts.repeat(sizes)
        ends, is_apart = sizes.cumsum(), sizes >= _SCORED_APART
        cuts = np.union1d(ends[is_apart], (ends - sizes)[is_apart]).tolist()
    is_shared = found.forms.reshape(cells.keys.shape)[own] == spans.NOWHERE
    if len(replaced):
        is_shared &= ~replaced.reshape(cells.keys.shape)[own]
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
