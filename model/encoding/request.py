"""Encodes contexts and their candidates, where a candidate's key replaces all that its context has under it."""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.batch import Batch, Candidates, SharedBags, runs
from onnstream.model.encoding import paths, spans
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.reader import Cells
from onnstream.model.encoding.values import BadValue
from onnstream.model.kernels.compiling import kernel

# From so many candidates on, working their context out once saves more than a pass of their own costs.
_SCORED_APART = 16


class Requests(NamedTuple):
    """How a run of events divides into requests. Each is a context and then its candidates."""

    starts: Sequence[int]  # of each, and then the end of the last
    has_candidates: Sequence[bool]  # one that has no such list has its context scored
    is_batch: bool = False
    numbers: Sequence[int] = ()  # where these are only some of a batch's requests: the place of each
    are_apart: bool = False  # each came by itself, and must get the very scores that it would get alone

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
        return Candidates(encoder.batch_of(cells, now), None, requests.starts if requests.are_apart else ())

    reader, found, counts = encoder.reader, cells.found, requests.rows(failed)
    bounds = [*accumulate(counts, initial=0)]
    shape = bounds[-1], cells.keys.shape[1]
    keys, numbers, is_shared = np.empty(shape, np.uint64), np.empty(shape), np.empty(shape, np.bool_)
    own, events = np.empty(bounds[-1], np.int64), np.array([requests.starts, bounds])
    _lay_over(events, found.forms, replaced, cells.keys, cells.numbers, own, is_shared, keys, numbers)
    bag_sizes, bag_keys, shared = cells.bag_sizes[own], cells.bag_keys, None
    if len(reader.bags):
        firsts = (cells.bag_sizes.cumsum() - cells.bag_sizes.ravel()).reshape(cells.bag_sizes.shape)
        of_contexts = cells.bag_sizes[requests.starts[:-1]]
        shared_keys = bag_keys[runs(firsts[requests.starts[:-1]].ravel(), of_contexts.ravel())]
        shared = SharedBags(shared_keys, of_contexts, np.arange(len(counts)).repeat(counts))
        bag_sizes = bag_sizes * ~is_shared[:, reader.bags]
        bag_keys = bag_keys[runs(firsts[own].ravel(), bag_sizes.ravel())]
    rows = Cells(keys, numbers, bag_sizes, bag_keys, cells.carried[own], found, {})
    if not requests.are_apart:
        bounds = [cut for start, end in pairwise(bounds) if end - start >= _SCORED_APART for cut in (start, end)]
    return Candidates(encoder.batch_of(rows, now), shared, bounds)


@kernel
def _lay_over(
    bounds: np.ndarray,
    forms: np.ndarray,
    replaced: np.ndarray,
    event_keys: np.ndarray,
    event_numbers: np.ndarray,
    own: np.ndarray,
    is_shared: np.ndarray,
    keys: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """Takes the requests' bounds among the events, and then among the rows. `own` gets each row's event."""
    width = keys.shape[1]
    for request in range(bounds.shape[1] - 1):
        context, end = np.uint64(bounds[0, request]), bounds[1, request + 1]
        for row in range(np.uint64(bounds[1, request]), np.uint64(end)):
            event = own[row] = np.uint64(bounds[0, request + 1] - end) + row
            for column in range(np.uint64(width)):
                cell = event * np.uint64(width) + column
                inherits = forms[cell] == spans.NOWHERE and not (len(replaced) and replaced[cell])
                source, is_shared[row, column] = context if inherits else event, inherits
                keys[row, column], numbers[row, column] = event_keys[source, column], event_numbers[source, column]
