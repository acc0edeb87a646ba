"""The entries of `[features] history`: the key under which each counts an event, and the keys of its buckets."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from onnstream.model.encoding import keys
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.history.records import BUCKETS, MISSING, MOST_INPUTS
from onnstream.model.kernels.compiling import kernel

NO_KEY = 0  # of an event that lacks one of an entry's fields
MIXER = 0x9E3779B97F4A7C15


class Combining(NamedTuple):
    columns: np.ndarray  # int64 [entries, fields of the longest]: among a batch's keys, and then -1
    seeds: np.ndarray
    missing_keys: np.ndarray  # by column


class Entries:
    def __init__(self, features: FeatureSettings) -> None:
        entries = features.history_entries
        self.names = tuple(entries)
        columns = np.full((len(entries), max(map(len, entries.values()))), -1)
        for own, fields in zip(columns, entries.values(), strict=True):
            own[: len(fields)] = [features.fields.index(field) for field in fields]
        seeds = [keys.field_seed(name) for name in self.names]
        self.combining = Combining(columns, np.array(seeds, np.uint64), missing_keys(features.fields))
        self.bucket_keys = np.array([[keys.bucket_key(n, seed) for n in range(BUCKETS)] for seed in seeds], np.uint64)
        self.bucket_keys[:, MISSING] = missing_keys(self.names)

    def missing_inputs(self, events: int) -> np.ndarray:
        inputs = np.zeros((events, len(self.names), MOST_INPUTS), np.uint64)
        inputs[:, :, 0] = self.bucket_keys[:, MISSING]
        return inputs


@kernel
def combine(field_keys: np.ndarray, combining: Combining) -> np.ndarray:
    """uint64 [events, entries]. The fields' keys are hashes already, so a product and a sum mix them well enough."""
    columns, seeds, missing = combining
    combined = np.empty((len(field_keys), len(columns)), np.uint64)
    for event in range(len(field_keys)):
        for entry in range(len(columns)):
            key, is_whole = seeds[entry], True
            for at in range(columns.shape[1]):
                column = columns[entry, at]
                if column >= 0:
                    key = key * uint64(MIXER) + field_keys[event, column]
                    is_whole &= field_keys[event, column] != missing[column]
            combined[event, entry] = key if is_whole else uint64(NO_KEY)
    return combined
