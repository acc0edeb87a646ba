"""The public logs as encoded batches, for benchmarks that leave reading out."""

import csv
import gzip
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, count

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from tests.support.logs import LOGS

FREQUENT = 10  # sightings in the file
LAP = "@@"


def records_of(name: str) -> list[dict[str, str]]:
    log = LOGS[name]
    with gzip.open(log.path, "rt") as file:
        return list(csv.DictReader(file, log.columns or None, delimiter=log.separator))


def batch_of(name: str) -> Batch:
    return Encoder(LOGS[name].features).encode_records(records_of(name)).batch


def is_frequent(keys: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse].reshape(keys.shape) >= FREQUENT


def endless(log: Batch, size: int) -> Iterator[Batch]:
    """The log over and over. Its rare IDs are renamed each time, so that new ones keep coming as in real traffic."""
    return _laps(log, (~is_frequent(log.keys)).astype(np.uint64), size)


def _laps(log: Batch, is_rare: np.ndarray, size: int) -> Iterator[Batch]:
    for lap in count():
        salt = np.uint64(lap * 0x9E3779B97F4A7C15 % 2**64)
        for start in range(0, len(log) - size + 1, size):
            piece = log[start : start + size]
            yield replace(piece, keys=piece.keys ^ (is_rare[start : start + size] * salt))


def pieces(batch: Batch, size: int) -> list[Batch]:
    return [batch[start : start + size] for start in range(0, len(batch) - size + 1, size)]


def as_event(row: dict[str, str]) -> dict[str, str | int]:
    """A Criteo row as an ad server would send it: numbers as numbers, and no key for a missing value."""
    return {name: text if name.startswith("C") else int(text) for name, text in row.items() if text}


def renamed_rows() -> list[dict[str, str]]:
    """Criteo's rows, in which each rare code ends in LAP. Replacing that brings new IDs, as `endless` does."""
    rows, features = records_of("criteo"), LOGS["criteo"].features
    is_rare = ~is_frequent(Encoder(features).encode_records(rows).batch.keys)
    for place, field in enumerate(features.categorical):
        for row in compress(rows, is_rare[:, place].tolist()):
            row[field] = row[field][: -len(LAP)] + LAP
    return rows


def in_lap(text: bytes, lap: int) -> bytes:
    return text.replace(LAP.encode(), b"%02x" % lap)
