"""Encodes one context and its candidates, each of which is laid over the context field by field."""

import math
from typing import Any

import numpy as np

from model.batch import Batch, Candidates
from model.encoding import spans
from model.encoding.encoder import Encoder
from model.encoding.reader import Cells
from model.encoding.spans import Spans
from model.encoding.values import BadValue


def encode_request(
    encoder: Encoder, context: dict[str, Any], candidates: list[dict[str, Any]] | None, now: float = math.nan
) -> Batch:
    """The plain twin of `read_request`, from objects. Each row holds all its values."""
    rows = encoder.reader.pick([context])
    cells = encoder.reader.read_values(rows + encoder.reader.pick(candidates or (), rows[0]))
    _refuse_faults(cells)
    return encoder.batch_of(cells, now)[slice(0 if candidates is None else 1, None)]


def read_request(
    encoder: Encoder, json: bytes, events: np.ndarray, found: Spans, now: float, *, has_candidates: bool
) -> Candidates:
    """From the spans of the events in `json`, of which the first is the context. Its values are read once."""
    reader = encoder.reader
    cells = reader.read_spans(found, reader.json_values(json, events, found))
    _refuse_faults(cells)
    if not has_candidates:
        return Candidates(encoder.batch_of(cells, now))

    is_shared = found.forms.reshape(cells.keys.shape)[1:] == spans.NOWHERE
    keys, numbers = (np.where(is_shared, column[0], column[1:]) for column in (cells.keys, cells.numbers))
    sizes, bag_keys, shared_bags = cells.bag_sizes[1:], cells.bag_keys, []
    if len(reader.bags):
        *shared_bags, bag_keys = np.split(bag_keys, cells.bag_sizes[0].cumsum())
        is_own = ~is_shared[:, reader.bags]
        bag_keys, sizes = bag_keys[is_own.ravel().repeat(sizes.ravel())], sizes * is_own
    rows = Cells(keys, numbers, sizes, bag_keys, cells.carried[1:], cells.examples, {})
    return Candidates(encoder.batch_of(rows, now), shared_bags)


def _refuse_faults(cells: Cells) -> None:
    for row, bad in cells.faults.items():
        raise BadValue(bad.reason, f"{place_of(row)}.{bad.detail}")


def place_of(event: int) -> str:
    return f"candidates[{event - 1}]" if event else "features"
