"""Encodes one context and its candidates, reading the context's values once."""

from functools import lru_cache
from typing import Any

import numpy as np

from model.batch import Batch
from model.encoding.columns import Cells, ColumnReader
from model.encoding.encoder import Encoder
from model.encoding.values import BadValue


def encode_request(encoder: Encoder, context: dict[str, Any], candidates: list[dict[str, Any]] | None) -> Batch:
    """One row for each candidate, laid over the context field by field. The values come from JSON."""
    context_values = encoder.reader.pick([context])
    shared = encoder.reader.read_values(context_values, from_json=True)
    if shared.faults:
        raise BadValue(shared.faults[0].reason, f"features.{shared.faults[0].detail}")
    if candidates is None:
        return encoder.batch_of(shared)

    count = len(candidates)
    keys, numbers = shared.keys.repeat(count, axis=0), shared.numbers.repeat(count, axis=0)
    objects = {place: column * count for place, column in shared.objects.items()}
    named = set().union(*candidates)
    places = tuple(sorted({place for key in named for place in _places_by_key(encoder).get(key, ())}))
    if places:
        reader = _reader_of(encoder, places)
        own = reader.read_values(reader.pick(candidates, [context_values[place] for place in places]), from_json=True)
        for row, bad in own.faults.items():
            raise BadValue(bad.reason, f"candidates[{row}].{bad.detail}")
        index = np.array(places)
        keys[:, index], numbers[:, index] = own.keys, own.numbers
        objects |= {places[place]: column for place, column in own.objects.items()}
    return encoder.batch_of(Cells(keys, numbers, objects, {}))


@lru_cache(maxsize=8)
def _places_by_key(encoder: Encoder) -> dict[str, list[int]]:
    """The columns that a top-level key can set: its own, and those whose dotted path starts with it."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(encoder.reader.names):
        steps = name.split(".")
        for length in range(1, len(steps) + 1):
            places.setdefault(".".join(steps[:length]), []).append(place)
    return places


@lru_cache(maxsize=64)
def _reader_of(encoder: Encoder, places: tuple[int, ...]) -> ColumnReader:
    return ColumnReader([encoder.reader.columns[place] for place in places])
