"""Which fields and pairs move a model's scores, found by shuffling them among the events."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch, runs

SAMPLE_EVENTS = 2048
PAIRED_FIELDS = 12


class Importance(NamedTuple):
    """Each is a root mean square, in logits."""

    fields: dict[str, float]  # how far a score moves when the field takes another event's value
    pairs: dict[tuple[str, str], float]  # the part of the move for two fields that neither explains alone


def importance_of(fields: Sequence[str], batch: Batch, score: Callable[[Batch], np.ndarray]) -> Importance:
    """Pairs are tried among the dozen fields that matter most."""
    batch = batch[-SAMPLE_EVENTS:]
    donors = np.random.default_rng(0).permutation(len(batch))

    def logits(shuffled: tuple[int, ...]) -> np.ndarray:
        ctr = score(_with_values_of(batch, donors, list(shuffled))).astype(np.float64)
        return np.log(ctr / (1 - ctr))

    def size(move: np.ndarray) -> float:
        return float(np.sqrt(np.mean(move**2)))

    base = logits(())
    moves = [logits((field,)) - base for field in range(len(fields))]
    leading = sorted(np.argsort([-size(move) for move in moves])[:PAIRED_FIELDS].tolist())
    return Importance(
        {name: size(move) for name, move in zip(fields, moves, strict=True)},
        {
            (fields[i], fields[j]): size(logits((i, j)) - base - moves[i] - moves[j])
            for i, j in combinations(leading, 2)
        },
    )


def _with_values_of(batch: Batch, donors: np.ndarray, fields: list[int]) -> Batch:
    entries = 0 if batch.history_keys is None else batch.history_keys.shape[1]
    sources = np.arange(len(batch))[:, None].repeat(batch.keys.shape[1] + entries, axis=1)
    sources[:, fields] = donors[:, None]
    sources, of_history = np.hsplit(sources, [batch.keys.shape[1]])
    first_bag = batch.keys.shape[1] - batch.bag_sizes.shape[1]
    of_bags, of_scales = sources[:, first_bag:], sources[:, first_bag - batch.scales.shape[1] : first_bag]
    starts = (batch.bag_sizes.cumsum() - batch.bag_sizes.ravel()).reshape(batch.bag_sizes.shape)
    sizes = np.take_along_axis(batch.bag_sizes, of_bags, 0)
    return replace(
        batch,
        keys=np.take_along_axis(batch.keys, sources, 0),
        scales=np.take_along_axis(batch.scales, of_scales, 0),
        bag_sizes=sizes,
        bag_keys=batch.bag_keys[runs(np.take_along_axis(starts, of_bags, 0).ravel(), sizes.ravel())],
        history_keys=None if batch.history_keys is None else batch.history_keys[of_history, np.arange(entries)],
    )
