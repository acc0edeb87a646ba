"""Events that the guard keeps, in bounded memory and in a form that a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnstream.model.batch import NUMBER_COLUMNS, Batch, runs
from onnstream.model.state import Arrays, State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.odds import CLICK_WEIGHT, CLICKS, EVENTS, WEIGHT

_STRETCH_BYTES, _STRETCH_EVENTS = 2 << 20, 2048
_KEPT_COLUMNS = (*NUMBER_COLUMNS, "history_keys")  # as they were: later counts hold the events themselves
_GOLDEN = 0.6180339887498949  # its multiples fall evenly, whatever period the traffic has


class KeptEvents:
    """A sample of each of the latest stretches of the stream, and of the one in hand.

    Each label is sampled by itself, or rare clicks would be missing from it.
    """

    def __init__(self) -> None:
        self._stretches: list[Batch] = []
        self._in_hand: list[Batch] = []
        self._in_hand_events = self._in_hand_bytes = 0
        self._offered: list[tuple[Batch, int, float, float]] = []  # sampled together, since each time has a fixed cost
        self._offered_events = self._offered_keys = 0

    def add(self, batch: Batch, events_with_these: int, click_share: float, other_share: float) -> None:
        self._offered.append((batch, events_with_these - len(batch), click_share, other_share))
        self._offered_events += len(batch)
        self._offered_keys += len(batch.bag_keys)
        if self._offered_events >= _STRETCH_EVENTS or 8 * self._offered_keys >= _STRETCH_BYTES:
            self._sample()

    def end_stretch(self) -> None:
        """After at least one `add`."""
        self._sample()
        self._stretches.append(Batch.concat(self._in_hand))
        self.drop_in_hand()

    def keep(self, stretches: slice) -> None:
        self._stretches = self._stretches[stretches]

    def drop_in_hand(self) -> None:
        self._in_hand, self._in_hand_events, self._in_hand_bytes = [], 0, 0
        self._offered, self._offered_events, self._offered_keys = [], 0, 0

    def forget(self, values: ForgottenValues) -> None:
        self._sample()
        self._stretches, self._in_hand = ([*map(values.taken_from, each)] for each in (self._stretches, self._in_hand))

    def events(self, stretches: slice, totals: Sequence[np.ndarray] | np.ndarray) -> Batch:
        """Weighted to stand for all. `totals` has each stretch's counts, and may end with those in hand."""
        self._sample()
        kept = [*self._stretches, *([Batch.concat(self._in_hand)] if self._in_hand else [])]
        weighted = [_weighted(*pair) for pair in list(zip(kept, totals, strict=False))[stretches]]
        return Batch.concat(weighted) if weighted else Batch.none()

    def state(self) -> State:
        self._sample()
        values = {"sizes": [len(stretch) for stretch in self._stretches], "has_more": bool(self._in_hand)}
        return State(values | {"offered_bytes": self._in_hand_bytes}, arrays_of([*self._stretches, *self._in_hand]))

    def restore(self, state: State) -> None:
        self._stretches = []
        self.drop_in_hand()
        for events in batches_from(state.arrays):
            ends = np.cumsum([0, *state.values["sizes"]]).tolist()
            *self._stretches, rest = (events[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True))
            if state.values["has_more"]:
                self._in_hand, self._in_hand_events = [rest], len(rest)
                self._in_hand_bytes = state.values["offered_bytes"]

    def _sample(self) -> None:
        """What is kept doesn't depend on when this is called."""
        if not self._offered:
            return
        batches, firsts, *shares = zip(*self._offered, strict=True)
        self._offered, self._offered_events, self._offered_keys = [], 0, 0
        events, sizes = Batch.concat([*map(numbers_of, batches)]), np.array([len(batch) for batch in batches])
        draws = runs(np.array(firsts), sizes) * _GOLDEN % 1
        picked = np.flatnonzero(draws < np.where(events.labels, *np.repeat(shares, sizes, axis=1)))
        ends = self._in_hand_bytes + 8 * np.cumsum(events.keys.shape[1] + events.bag_sizes[picked].sum(axis=1))
        picked = picked[ends <= _STRETCH_BYTES][: _STRETCH_EVENTS - self._in_hand_events]
        self._in_hand_events += len(picked)
        self._in_hand_bytes = int(ends.max(initial=self._in_hand_bytes))
        if len(picked) or not self._in_hand:
            self._in_hand.append(events[picked])


def shares_to_keep(counts: np.ndarray, stretch_events: float, clicks: int, others: int) -> tuple[float, float]:
    """The shares of each label that leave about so many of a stretch, where the traffic is like that of `counts`."""
    rate = float(counts[CLICKS] + 0.5) / float(counts[EVENTS] + 1)
    return clicks / (rate * stretch_events), others / ((1 - rate) * stretch_events)


def _weighted(sample: Batch, counts: np.ndarray) -> Batch:
    is_click, weights = sample.labels > 0, sample.weights.astype(np.float64)
    for mask, whole in ((is_click, counts[CLICK_WEIGHT]), (~is_click, counts[WEIGHT] - counts[CLICK_WEIGHT])):
        weights[mask] *= max(whole, 1e-30) / max(weights[mask].sum(), 1e-30)
    return replace(sample, weights=weights.astype(np.float32))


def has_value(batch: Batch, field: int, key: int) -> np.ndarray:
    bags = batch.bag_sizes.shape[1]
    if (bag := field - batch.keys.shape[1] + bags) < 0:
        return batch.keys[:, field] == np.uint64(key)
    cells = np.arange(batch.bag_sizes.size).repeat(batch.bag_sizes.ravel())[batch.bag_keys == np.uint64(key)]
    return np.bincount(cells[cells % bags == bag] // bags, minlength=len(batch)) > 0


def _numbers_in(batch: Batch) -> Arrays:
    return {name: column for name in _KEPT_COLUMNS if (column := getattr(batch, name)) is not None}


def numbers_of(batch: Batch) -> Batch:
    """Without its text, which no checkpoint holds."""
    return Batch(carried=batch.carried[:, :0], **_numbers_in(batch))


def bytes_of(batch: Batch) -> int:
    return sum(column.nbytes for column in _numbers_in(batch).values())


def arrays_of(batches: Sequence[Batch]) -> Arrays:
    names = _numbers_in(batches[0]) if batches else ()
    return {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names}


def batches_from(arrays: Arrays) -> list[Batch]:
    """One batch, or none where `arrays_of` got none."""
    if "keys" not in arrays:
        return []
    columns = {name: np.array(arrays[name]) for name in _KEPT_COLUMNS if name in arrays}
    return [Batch(carried=np.empty((len(arrays["keys"]), 0), object), **columns)]
