"""Encoded events, held by column."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Protocol

import numpy as np


def runs(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions in each run, one run after another."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


@dataclass(frozen=True)
class Batch:
    keys: np.ndarray  # uint64 [events, fields]; a multi-valued field's keys are in bag_keys instead
    scales: np.ndarray  # float32 [events, scaled fields]; NaN where missing
    bag_sizes: np.ndarray  # int32 [events, multi-valued fields], each at least 1 but in a request's Candidates
    bag_keys: np.ndarray  # uint64 [sum of bag_sizes], event by event and then field by field
    labels: np.ndarray  # float32 [events], 0 or 1; 0 where the encoder reads no label
    weights: np.ndarray  # float32 [events]: how many events of the real traffic each stands for
    times: np.ndarray  # float64 [events], seconds since 1970; NaN where unknown
    logged_ctr: np.ndarray  # float32 [events]; NaN where absent
    carried: np.ndarray  # object [events, carried names]: each value as category text, "" where missing
    # What ties an event to its feedback, where the source has it. An ID is category text, and "" where missing.
    join_ids: np.ndarray | None = None  # object [events]: by which its clicks name it
    conversion_ids: np.ndarray | None = None  # object [events]: by which its conversions do
    converted_at: np.ndarray | None = None  # float64 [events]: the time of its conversion; NaN for none
    impressions: np.ndarray | None = None  # float64 [events]: of rows of totals, whose labels are the share clicked
    kept: np.ndarray | None = None  # object [events, names]: a file's own text, to be written beside the scores
    history_keys: np.ndarray | None = None  # uint64 [events, entries, 4]: of its counts' buckets, and then zeros
    sampled_text: np.ndarray | None = None  # object [events]: None for most. See encoding/naming.py

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, events: slice | np.ndarray) -> "Batch":
        """The events that a slice, a mask or an array of positions picks."""
        picked = object.__new__(Batch)  # a frozen class's constructor takes longer than slicing does
        columns = vars(picked)
        for name, column in vars(self).items():
            columns[name] = column if column is None or name == "bag_keys" else column[events]
        if len(self.bag_keys):
            columns["bag_keys"] = _bag_keys_of(self.bag_keys, self.bag_sizes, events)
        return picked

    def without_text(self) -> "Batch":
        """All that a model is given, and so all that a checkpoint or a sample may hold."""
        numbers = {name: getattr(self, name) for name in NUMBER_COLUMNS}
        return Batch(carried=np.empty((len(self), 0), object), history_keys=self.history_keys, **numbers)

    @staticmethod
    def none() -> "Batch":
        """No events, and no fields either."""
        return Batch(*(np.empty(0) for _ in _COLUMNS))

    @staticmethod
    def of_outcomes(times: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> "Batch":
        """Events whose fields are gone."""
        none, unknown = np.empty((len(times), 0)), np.full(len(times), np.nan, np.float32)
        return Batch(none, none, none, np.empty(0), labels.astype(np.float32), weights, times, unknown, none)

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        return Batch(**{name: _joined(batches, name) for name in _names_in(batches)})

    @staticmethod
    def woven(batches: Sequence["Batch"], places: np.ndarray) -> "Batch":
        """As `concat`, with each event then moved to its place. The keys are most of the bytes, and move only once."""
        keys, done = np.empty((len(places), batches[0].keys.shape[1]), np.uint64), 0
        row = np.dtype((np.void, keys.itemsize * keys.shape[1]))  # NumPy moves a row quickest as one item
        for batch in batches if keys.size else ():  # clicks have no fields
            keys.view(row)[:, 0][places[done : done + len(batch)]] = batch.keys.view(row)[:, 0]
            done += len(batch)
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
        columns = {name: _joined(batches, name) for name in _names_in(batches) if name != "keys"}
        bag_keys = columns.pop("bag_keys")
        return Batch(
            keys=keys,
            bag_keys=_bag_keys_of(bag_keys, columns["bag_sizes"], order) if len(bag_keys) else bag_keys,
            **{name: column.take(order, axis=0) for name, column in columns.items()},
        )


def _names_in(batches: Sequence[Batch]) -> list[str]:
    """Of the columns that all have."""
    return [*_COLUMNS, *(name for name in _OPTIONAL if all(getattr(batch, name) is not None for batch in batches))]


def _joined(batches: Sequence[Batch], name: str) -> np.ndarray:
    return np.concatenate([getattr(batch, name) for batch in batches])


def _bag_keys_of(keys: np.ndarray, bag_sizes: np.ndarray, events: slice | np.ndarray) -> np.ndarray:
    if isinstance(events, slice) and events.step is None:
        first = bag_sizes[: events.start or 0].sum()
        return keys[first : first + bag_sizes[events].sum()]
    sizes = bag_sizes.sum(axis=1)
    return keys[runs((np.cumsum(sizes) - sizes)[events], sizes[events])]


_OPTIONAL = tuple(column.name for column in fields(Batch) if column.default is None)
_COLUMNS = tuple(column.name for column in fields(Batch) if column.name not in _OPTIONAL)
NUMBER_COLUMNS = tuple(name for name in _COLUMNS if name != "carried")  # all that a model learns from


class SharedBags(NamedTuple):
    """The lists of some requests' contexts, each held only once."""

    keys: np.ndarray  # as a batch's bag_keys
    sizes: np.ndarray  # int32 [contexts, multi-valued fields]
    context_of: np.ndarray  # for each row


class Candidates(NamedTuple):
    """The rows of one or more requests. A row whose bag has a size of 0 takes that of its context."""

    batch: Batch
    shared: SharedBags | None = None
    cuts: Sequence[int] = ()  # the rows at which it pays to start a new pass, since another context begins


class ScoresToCome(Protocol):
    """A batch's scores. Looking at them may take work or a wait."""

    @property
    def ctr(self) -> np.ndarray: ...
