"""Splits a score into each field's share of it.

The baseline is the score of a row in which every field has its average embedding, over a sample of recent events. Its
fields are given their real values one at a time, and each is credited with the move of the logit that follows. So the
shares add up exactly. They are averaged over a few orders, each also taken backwards, which estimates Shapley's values
and gives them exactly for the effects of single fields and of pairs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_ORDERS = 4


class Shares(NamedTuple):
    """All in logits."""

    baseline: float
    fields: np.ndarray  # [rows, fields]


def passes_for(fields: int) -> int:
    """How many rows are scored to explain one."""
    return _ORDERS * (fields + 1)


def shares_of(cells: np.ndarray, average: np.ndarray, logits_of: Callable[[np.ndarray], np.ndarray]) -> Shares:
    """`cells` is [fields, rows] and `average` is [fields]: the addresses of embeddings, as `logits_of` takes them."""
    fields, rows = cells.shape
    random = np.random.default_rng(0)
    turns = [random.permutation(fields) for _ in range(_ORDERS // 2)]  # when each field gets its value
    turns += [fields - 1 - turn for turn in turns]
    has_value = np.concatenate([turn[:, None] < np.arange(fields + 1) for turn in turns], axis=1)
    shares, baseline = np.zeros((rows, fields)), float(logits_of(average[:, None].copy())[0])
    for row in range(rows):
        logits = logits_of(np.where(has_value, cells[:, row, None], average[:, None])).astype(np.float64)
        moves = np.diff(logits.reshape(_ORDERS, fields + 1))
        shares[row] = np.take_along_axis(moves, np.array(turns), axis=1).mean(axis=0)
    return Shares(baseline, shares)
