"""Rows of totals. Each is scored and measured once, and learned as the clicks and non-clicks that it counts."""

from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch

# These bound the work for a row, whatever it counts. They did best on simulated reports, from sparse to huge.
_CLICKS_FOR_A_ROW = 8  # on average over a batch
_OTHERS_FOR_A_CLICK = 16
_LEAST_OF_EXPECTED = 0.2  # a sample is sized for at least this share of the clicks that the scores expect
_MOST_ROWS, _EVENTS_FOR_ANOTHER_ROW = 256, 32


def rows_in_a_batch(events_so_far: int) -> int:
    """A row may outweigh thousands of events, so few are scored before the model knows the click rate."""
    return min(_MOST_ROWS, 1 + events_so_far // _EVENTS_FOR_ANOTHER_ROW)


def as_measured(rows: Batch) -> Batch:
    """Each row weighs as much as its impressions."""
    if rows.impressions is None:
        return rows
    return replace(rows, weights=(rows.weights * rows.impressions).astype(np.float32))


def events_of(rows: Batch, ctr: np.ndarray, seed: int) -> tuple[Batch, np.ndarray]:
    """A sample of the rows' events whose weights keep every proportion exact, and the row of each.

    A click weighs 1 at most, since the step and the guard take weights for evidence. The order is random: any rule
    would make an ID's first event likelier to have one label, and teach that to the row that unknown IDs share.
    """
    assert rows.impressions is not None
    clicks = np.round(rows.labels * rows.impressions, 3)
    amounts = np.array([rows.impressions - clicks, clicks])  # [label, row]
    totals = amounts.sum(axis=1).clip(1)
    # Rows that have lost their clicks would otherwise make too few events for the guard to notice.
    expected = rows.impressions @ ctr.astype(np.float64)
    rarer = np.fmax(totals.min(), _LEAST_OF_EXPECTED * min(expected, rows.impressions.sum() - expected))
    share = min(1.0, _CLICKS_FOR_A_ROW * len(rows) / rarer)
    kept = np.minimum(1.0, _OTHERS_FOR_A_CLICK * rarer / totals)
    amounts, counts = share * amounts.ravel(), np.ceil(share * kept[:, None] * amounts).astype(np.int64).ravel()
    drawn = np.random.default_rng(seed).permutation(np.arange(len(counts)).repeat(counts))
    labels, row_of = np.divmod(drawn, max(1, len(rows)))
    events = rows[row_of]
    weights = (events.weights * amounts[drawn] / counts[drawn]).astype(np.float32)
    return replace(events, labels=labels.astype(np.float32), weights=weights, impressions=None), row_of
