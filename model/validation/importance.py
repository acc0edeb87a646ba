"""Which fields and pairs a model relies on, found by giving events the values of others from the whole stream."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch, runs
from onnstream.model.validation.stretches import Interval, StretchSums, interval_of_ratio

PAIRED_FIELDS = 12
_SAMPLE_EVENTS = 4096  # at most, and at least about half as many
_ALWAYS_TRIED = 2000  # of each label. The nth after those is tried with a chance of this over n
_STRETCHES = 32  # long ones, so that an interval allows for drift
_ROWS_AT_ONCE = 8192
_EPSILON = 1e-7


class Importance(NamedTuple):
    rise: float  # of the logloss, as a share of it, when the field takes another event's value
    interval: Interval | None


class FieldSurvey:
    """Tries some events before they are learned, with the model of that moment. So no ID scores for being memorised.

    No draw depends on later events, so a longer stream only adds to the findings of its start.
    """

    def __init__(self, fields: Sequence[str], score: Callable[[Batch], np.ndarray]) -> None:
        self._fields, self._score = tuple(fields), score
        self._random, self._sample = np.random.default_rng(0), _EvenSample()
        self._labels = np.zeros(2)  # how many of each have come
        self._losses = StretchSums(1 + len(fields))  # the loss, and its rise for each field

    def keep(self, batch: Batch) -> None:
        """For the sample alone, which takes no scoring."""
        self._sample.add(batch)

    def try_out(self, batch: Batch) -> None:
        self.keep(batch)
        is_click = batch.labels > 0
        counts = np.cumsum([~is_click, is_click], axis=1) + self._labels[:, None]
        self._labels = counts[:, -1]
        chances = np.minimum(1, _ALWAYS_TRIED / np.where(is_click, counts[1], counts[0]))
        places = np.flatnonzero(self._random.random(len(batch)) < chances)
        losses = np.empty((1 + len(self._fields), 0))
        if len(places):
            events, others = batch[places].without_text(), self._sample.events(is_exact=False)
            logits = self._logits(events, others[self._random.integers(len(others), size=len(places))], self._singles)
            losses = _rises(logits, events.labels) * events.weights / chances[places]
        self._losses.add(len(batch), losses, places)

    @property
    def has_events(self) -> bool:
        return len(self._sample) > 0

    @property
    def has_tried(self) -> bool:
        return self._losses.events > 0

    def fields(self) -> dict[str, Importance]:
        """The most important first. If no event was tried, the present model's scores stand in for the labels."""
        losses = self._losses
        if not self.has_tried:
            events, logits = self._sample_with(self._singles)
            losses = StretchSums(len(logits))
            losses.add(len(events), _rises(logits, 1 / (1 + np.exp(-logits[0]))) * events.weights)
        loss, *rises = losses.merged(_STRETCHES)[1]
        found = (Importance(float(rise.sum() / loss.sum()), interval_of_ratio(rise, loss)) for rise in rises)
        return dict(sorted(zip(self._fields, found, strict=True), key=lambda item: -item[1].rise))

    def pairs(self, among: Sequence[str]) -> dict[tuple[str, str], float]:
        """The part of the present model's move for two fields that neither explains alone, largest first.

        Each is a root mean square, in log odds.
        """
        places = sorted(map(self._fields.index, among))
        pairs = list(combinations(places, 2))
        swaps = [(), *((place,) for place in places), *pairs]
        of = dict(zip(swaps, self._sample_with(swaps)[1], strict=True))
        sizes = {
            (self._fields[i], self._fields[j]): float(np.sqrt(np.mean((of[i, j] - of[i,] - of[j,] + of[()]) ** 2)))
            for i, j in pairs
        }
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))

    @property
    def _singles(self) -> list[tuple[int, ...]]:
        return [(), *((place,) for place in range(len(self._fields)))]

    def _sample_with(self, swaps: Sequence[tuple[int, ...]]) -> tuple[Batch, np.ndarray]:
        events = self._sample.events(is_exact=True)
        return events, self._logits(events, events[np.random.default_rng(0).permutation(len(events))], swaps)

    def _logits(self, events: Batch, donors: Batch, swaps: Sequence[tuple[int, ...]]) -> np.ndarray:
        """[swaps, events], where each swap names the fields whose values are the donor's."""
        is_swapped = np.zeros((len(swaps), 1, len(self._fields)), bool)
        for row, swap in zip(is_swapped, swaps, strict=True):
            row[0, list(swap)] = True
        both, step, scores = Batch.concat([events, donors]), max(1, _ROWS_AT_ONCE // len(swaps)), []
        for own in np.split(np.arange(len(events)), range(step, len(events), step)):
            sources = (own[:, None] + len(events) * is_swapped).reshape(-1, len(self._fields))
            scores.append(self._score(_put_together(both, sources)).reshape(len(swaps), -1))
        ctr = np.hstack(scores).astype(np.float64).clip(_EPSILON, 1 - _EPSILON)
        return np.log(ctr / (1 - ctr))


class _EvenSample:
    """Each event of the stream is in it with the same chance, which halves whenever it is full."""

    def __init__(self) -> None:
        self._random, self._chance = np.random.default_rng(1), 1.0
        self._pieces: list[Batch] = []
        self._draws = np.empty(0)

    def __len__(self) -> int:
        return len(self._draws)

    def add(self, batch: Batch) -> None:
        draws = self._random.random(len(batch))
        if len(places := np.flatnonzero(draws < self._chance)):
            self._pieces.append(batch[places].without_text())
            self._draws = np.append(self._draws, draws[places])
        while len(self._draws) > _SAMPLE_EVENTS:
            self._chance /= 2
            stays = self._draws < self._chance
            self._pieces, self._draws = [Batch.concat(self._pieces)[stays]], self._draws[stays]

    def events(self, *, is_exact: bool) -> Batch:
        """Unless `is_exact`, the last few may be missing, which spares a copy for each batch."""
        if is_exact or len(self._draws) > 1.02 * len(self._pieces[0]):
            self._pieces = [Batch.concat(self._pieces)]
        return self._pieces[0]


def _rises(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The loss of the first row, and how far that of each other lies above it."""
    losses = np.logaddexp(0, logits) - labels * logits
    losses[1:] -= losses[0]
    return losses


def _put_together(batch: Batch, sources: np.ndarray) -> Batch:
    """New events. `sources` is [events, inputs], and names the event of the batch that gives each value."""
    sources, of_history = np.hsplit(sources, [batch.keys.shape[1]])
    first_bag = batch.keys.shape[1] - batch.bag_sizes.shape[1]
    of_bags, of_scales = sources[:, first_bag:], sources[:, first_bag - batch.scales.shape[1] : first_bag]
    starts = (batch.bag_sizes.cumsum() - batch.bag_sizes.ravel()).reshape(batch.bag_sizes.shape)
    sizes, history = np.take_along_axis(batch.bag_sizes, of_bags, 0), batch.history_keys
    return replace(
        batch[sources[:, 0]],
        keys=np.take_along_axis(batch.keys, sources, 0),
        scales=np.take_along_axis(batch.scales, of_scales, 0),
        bag_sizes=sizes,
        bag_keys=batch.bag_keys[runs(np.take_along_axis(starts, of_bags, 0).ravel(), sizes.ravel())],
        history_keys=None if history is None else history[of_history, np.arange(history.shape[1])],
    )
