"""Events that the guard keeps, in bounded memory and in a form that a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnstream.model.batch import NUMBER_COLUMNS, Batch
from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays, State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.odds import CLICK_WEIGHT, CLICKS, EVENTS, WEIGHT, Counts

_STRETCH_BYTES, _STRETCH_EVENTS = 2 << 20, 2048
_KEPT_COLUMNS = (*NUMBER_COLUMNS, "history_keys")  # as they were: later counts hold the events themselves
_GOLDEN = 0.6180339887498949  # its multiples fall evenly, whatever period the traffic has


Shares = tuple[float, float]  # of the clicks, and of the other events


@dataclass
class _KeptStretch:
    """Its sample is drawn as late as may be, since most are never looked at. It doesn't depend on when that is."""

    kept: list[Batch] = field(default_factory=list)
    kept_events: int = 0
    picked_bytes: int = 0  # with those that found no room
    offered: list[tuple[Batch, int, Shares]] = field(default_factory=list)  # with the events read before each
    offered_events: int = 0
    offered_keys: int = 0

    def add(self, batch: Batch, events_before: int, shares: Shares) -> None:
        self.offered.append((batch, events_before, shares))
        self.offered_events += len(batch.keys)
        self.offered_keys += batch.keys.size + len(batch.bag_keys)
        if self.offered_events > _STRETCH_EVENTS or 8 * self.offered_keys >= _STRETCH_BYTES:
            self._draw()

    def sample(self) -> Batch:
        """After at least one `add`."""
        self._draw()
        self.kept = [Batch.concat(self.kept)]
        return self.kept[0]

    def _draw(self) -> None:
        if not self.offered:
            return
        batches, firsts, shares = zip(*self.offered, strict=True)
        self.offered, self.offered_events, self.offered_keys = [], 0, 0
        events = batches[0].without_text() if len(batches) == 1 else _batch_of(arrays_of(batches))
        sizes = np.array([len(batch.keys) for batch in batches])
        picked = _pick(events.labels, np.array(firsts), sizes, np.array(shares))
        ends = self.picked_bytes + 8 * np.cumsum(events.keys.shape[1] + events.bag_sizes[picked].sum(axis=1))
        picked = picked[ends <= _STRETCH_BYTES][: _STRETCH_EVENTS - self.kept_events]
        self.kept_events += len(picked)
        self.picked_bytes = int(ends[-1]) if len(ends) else self.picked_bytes
        if len(picked) or not self.kept:
            self.kept.append(events[picked])


@kernel
def _pick(labels: np.ndarray, firsts: np.ndarray, sizes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Of some batches, end to end. An event's draw follows from its place in the stream."""
    picked, count, event = np.empty(len(labels), np.int64), 0, 0
    for batch in range(len(sizes)):
        for place in range(firsts[batch], firsts[batch] + sizes[batch]):
            picked[count] = event
            count += place * _GOLDEN - np.floor(place * _GOLDEN) < shares[batch, int(labels[event] == 0)]
            event += 1
    return picked[:count]


class KeptEvents:
    """A sample of each of the latest stretches of the stream, and of the one in hand.

    Each label is sampled by itself, or rare clicks would be missing from it.
    """

    def __init__(self) -> None:
        self._stretches: list[_KeptStretch] = []
        self._in_hand = _KeptStretch()

    def add(self, batch: Batch, events_before: int, shares: Shares) -> None:
        self._in_hand.add(batch, events_before, shares)

    def end_stretch(self) -> None:
        """After at least one `add`."""
        if self._in_hand.kept:  # the last few batches of a long one would hold on to a whole block of their source
            self._in_hand.sample()
        self._stretches.append(self._in_hand)
        self.drop_in_hand()

    def keep(self, stretches: slice) -> None:
        self._stretches = self._stretches[stretches]

    def drop_in_hand(self) -> None:
        self._in_hand = _KeptStretch()

    def forget(self, values: ForgottenValues) -> None:
        for stretch in self._begun():
            stretch.kept = [values.taken_from(stretch.sample())]

    def events(self, stretches: slice, totals: Sequence[Counts] | np.ndarray) -> Batch:
        """Weighted to stand for all. `totals` has each stretch's counts, and may end with those in hand."""
        chosen = list(zip(self._begun(), totals, strict=False))[stretches]
        weighted = [_weighted(stretch.sample(), counts) for stretch, counts in chosen]
        return Batch.concat(weighted) if weighted else Batch.none()

    def state(self) -> State:
        samples, ended = [stretch.sample() for stretch in self._begun()], len(self._stretches)
        values = {"sizes": [len(sample) for sample in samples[:ended]], "has_more": len(samples) > ended}
        return State(values | {"offered_bytes": self._in_hand.picked_bytes}, arrays_of(samples))

    def restore(self, state: State) -> None:
        self._stretches = []
        self.drop_in_hand()
        for events in batches_from(state.arrays):
            ends = np.cumsum([0, *state.values["sizes"]]).tolist()
            *ended, rest = (events[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True))
            self._stretches = [_KeptStretch([sample]) for sample in ended]
            if state.values["has_more"]:
                self._in_hand = _KeptStretch([rest], len(rest), state.values["offered_bytes"])

    def _begun(self) -> list[_KeptStretch]:
        return [*self._stretches, self._in_hand] if self._in_hand.kept or self._in_hand.offered else self._stretches


def shares_to_keep(counts: Counts, stretch_events: float, clicks: int, others: int) -> Shares:
    """The shares of each label that leave about so many of a stretch, where the traffic is like that of `counts`."""
    rate = (counts[CLICKS] + 0.5) / (counts[EVENTS] + 1)
    return clicks / (rate * stretch_events), others / ((1 - rate) * stretch_events)


def _weighted(sample: Batch, counts: Counts) -> Batch:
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


def bytes_of(batch: Batch) -> int:
    return sum(column.nbytes for column in _numbers_in(batch).values())


def arrays_of(batches: Sequence[Batch]) -> Arrays:
    names = _numbers_in(batches[0]) if batches else ()
    return {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names}


def batches_from(arrays: Arrays) -> list[Batch]:
    """One batch, or none where `arrays_of` got none."""
    if "keys" not in arrays:
        return []
    return [_batch_of({name: np.array(arrays[name]) for name in _KEPT_COLUMNS if name in arrays})]


def _batch_of(columns: Arrays) -> Batch:
    return Batch(carried=np.empty((len(columns["keys"]), 0), object), **columns)
