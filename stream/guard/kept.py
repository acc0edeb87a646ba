"""Events that the guard keeps, in bounded memory and in a form that a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from model.batch import Batch
from model.encoding.examples import text_of_key
from model.encoding.settings import FeatureSettings
from model.state import Arrays, State
from stream.guard.stretches import KEPT

_FEWEST, _MOST = 160, 1024  # events kept of a stretch
_STRETCH_BYTES = 2 << 20
_MAX_SPELLING = 200
_GOLDEN = 0.6180339887498949  # its multiples fall evenly, whatever period the traffic has
_NUMBERS = [column.name for column in fields(Batch) if column.name not in ("carried", "examples")]

Value = tuple[int, int]  # a field's place, and a key


class KeptEvents:
    """A sample of each of the latest stretches, and how their common values are spelt."""

    def __init__(self, features: FeatureSettings) -> None:
        self._features = features
        first = len(features.categorical)
        self._of_numbers = range(first, first + len(features.numeric) + len(features.scaled))
        self._stretches: list[Batch] = []
        self._in_hand: list[Batch] = []
        self._spellings: dict[Value, str] = {}

    def add(self, batch: Batch, events_with_these: int, stretch_events: int) -> None:
        share = min(max(stretch_events / 12, _FEWEST), _MOST) / stretch_events
        picked = np.flatnonzero(np.arange(events_with_these - len(batch), events_with_these) * _GOLDEN % 1 < share)
        ends = 8 * np.cumsum(batch.keys.shape[1] + batch.bag_sizes[picked].sum(axis=1))
        room = _STRETCH_BYTES - sum(piece.keys.nbytes + piece.bag_keys.nbytes for piece in self._in_hand)
        picked = picked[ends <= room][: 2 * _MOST - sum(map(len, self._in_hand))]
        if len(picked) or not self._in_hand:
            self._in_hand.append(numbers_of(batch[picked]))

    def end_stretch(self, latest: Batch, common: Sequence[Value]) -> None:
        """Some of the `latest` events carry their text. A common value that none has is looked for the next time."""
        self._stretches, self._in_hand = [*self._stretches[1 - KEPT :], Batch.concat(self._in_hand)], []
        self._spellings = {value: self._spellings[value] for value in common if value in self._spellings}
        if unspelt := [value for value in common if value not in self._spellings and value[0] not in self._of_numbers]:
            latest = latest[latest.examples.astype(bool)]
            for value in unspelt:
                examples = latest.examples[has_value(latest, *value)][:4]
                text = text_of_key(self._features, examples, *value) if len(examples) else None
                if text is not None:
                    self._spellings[value] = text[:_MAX_SPELLING]

    def events(self, stretches: slice) -> Batch:
        return Batch.concat(self._stretches[stretches])

    def spelling(self, field: int, key: int) -> str | None:
        """A bucket, an hour, a default and the missing value need no example."""
        if (field, key) in self._spellings:
            return self._spellings[field, key]
        return text_of_key(self._features, (), field, key)

    def keep_latest(self, stretches: int) -> None:
        self._stretches = self._stretches[len(self._stretches) - stretches :]

    def state(self) -> State:
        values = {
            "sizes": [len(stretch) for stretch in self._stretches],
            "spellings": [[*value, text] for value, text in self._spellings.items()],
        }
        return State(values, arrays_of([*self._stretches, *self._in_hand]))

    def restore(self, state: State) -> None:
        self._spellings = {(field, key): text for field, key, text in state.values["spellings"]}
        for events in batches_from(state.arrays):
            ends = np.cumsum([0, *state.values["sizes"]]).tolist()
            *self._stretches, rest = (events[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True))
            self._in_hand = [rest]


def has_value(batch: Batch, field: int, key: int) -> np.ndarray:
    bags = batch.bag_sizes.shape[1]
    if (bag := field - batch.keys.shape[1] + bags) < 0:
        return batch.keys[:, field] == np.uint64(key)
    cells = np.arange(batch.bag_sizes.size).repeat(batch.bag_sizes.ravel())[batch.bag_keys == np.uint64(key)]
    return np.bincount(cells[cells % bags == bag] // bags, minlength=len(batch)) > 0


def numbers_of(batch: Batch) -> Batch:
    """Without its text, which no checkpoint holds."""
    return replace(batch, carried=batch.carried[:, :0], examples=np.full(len(batch), None))


def bytes_of(batch: Batch) -> int:
    return sum(getattr(batch, name).nbytes for name in _NUMBERS)


def arrays_of(batches: Sequence[Batch]) -> Arrays:
    return {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in _NUMBERS} if batches else {}


def batches_from(arrays: Arrays) -> list[Batch]:
    """One batch, or none where `arrays_of` got none."""
    if "keys" not in arrays:
        return []
    count, columns = len(arrays["keys"]), {name: arrays[name].copy() for name in _NUMBERS}
    return [Batch(carried=np.empty((count, 0), object), examples=np.full(count, None), **columns)]
