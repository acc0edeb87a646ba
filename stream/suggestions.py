"""Each field's commonest values, for a person to try the model with.

They come from a small sample of the recent events, and reach the status alone: no snapshot holds them, and nothing that
is learned depends on them. A value that few events have, or that came in one burst, may be a person's, and is left out.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding import spans
from onnstream.model.encoding.columns import Column, field_columns
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.encoding.naming import name_of, number_in_bucket
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.status import Suggested

_PIECES, _PIECE_EVENTS, _PIECE_BAG_KEYS = 8, 512, 1 << 15  # a piece is a run of events
_SHARE_BETWEEN_PIECES, _MOST_BETWEEN_PIECES = 1 / 16, 100_000  # of all the events so far
_MOST_VALUES, _LONGEST_VALUE = 6, 64
_LEAST_EVENTS, _LEAST_SHARE, _LEAST_EIGHTHS = 20, 0.01, 4
# A passing value comes in only one eighth of the sample. The more of a field's do, the likelier it is to name people.
_OFTEN_PASSING, _LEAST_SHARE_AMONG_PASSING, _MOSTLY_PASSING = 0.05, 0.03, 0.5


class _Cells(NamedTuple):
    """One field's values in the sample. A list has a cell for each member."""

    keys: np.ndarray
    events: np.ndarray


class Suggestions:
    def __init__(self, features: FeatureSettings) -> None:
        self._columns, self._missing_keys = field_columns(features), missing_keys(features.fields)
        self._pieces: deque[Batch] = deque(maxlen=_PIECES)
        self._in_hand: list[Batch] = []
        self._events = self._next_piece_at = self._events_in_hand = self._keys_in_hand = 0
        self._spelt: dict[int, str] = {}  # by key, of those that were found last
        self._found: Suggested | None = {}  # None once the sample has changed
        self._inherited: Suggested = {}

    def add(self, batch: Batch) -> None:
        self._events += len(batch)
        if self._events <= self._next_piece_at or not len(batch):
            return
        keys_by_then = self._keys_in_hand + batch.bag_sizes[: _PIECE_EVENTS - self._events_in_hand].sum(axis=1).cumsum()
        taken = _alike(batch[np.flatnonzero(keys_by_then <= _PIECE_BAG_KEYS)])  # a view would keep all of the batch
        self._in_hand += [taken] * bool(len(taken))
        self._events_in_hand += len(taken)
        self._keys_in_hand += len(taken.bag_keys)
        self._found = None
        if self._in_hand and (self._events_in_hand == _PIECE_EVENTS or len(taken) < len(batch)):
            self._pieces.append(Batch.concat(self._in_hand))
            self._in_hand, self._events_in_hand, self._keys_in_hand = [], 0, 0
            if len(self._pieces) == _PIECES:
                self._inherited = {}
                self._next_piece_at = self._events + int(
                    min(_SHARE_BETWEEN_PIECES * self._events, _MOST_BETWEEN_PIECES)
                )

    def inherit(self, suggested: Suggested) -> None:
        """Those of the learner before this one. They stand in until the sample is full."""
        fields = {column.name for column in self._columns} if len(self._pieces) < _PIECES else ()
        self._inherited = {field: values for field, values in suggested.items() if field in fields}

    def forget(self, values: ForgottenValues) -> None:
        self._pieces = deque(map(values.taken_from, self._pieces), _PIECES)
        self._in_hand = [*map(values.taken_from, self._in_hand)]
        self._inherited, self._found = without_values(self._inherited, values), None

    def by_field(self) -> Suggested:
        """It takes some milliseconds where the sample has changed."""
        if self._found is None:
            batches = [*self._pieces, *self._in_hand]
            self._found = self._find(Batch.concat(batches)) if batches else {}
        return self._found | {
            field: values for field, values in self._inherited.items() if len(values) > len(self._found.get(field, ()))
        }

    def _find(self, sample: Batch) -> Suggested:
        found, known, self._spelt = {}, self._spelt, {}
        scales = iter(sample.scales.T)
        for place, column in enumerate(self._columns):
            if column.kind == spans.SCALED:
                found[column.name] = _usual_numbers(next(scales))
                continue
            cells, texts = _cells_of(sample, place), []
            for key, events in _common(cells, int(self._missing_keys[place]), len(sample)):
                if text := known.get(key) or _text_of(column, key, sample[events]):
                    self._spelt[key] = text
                    texts.append(text)
            found[column.name] = tuple(texts)
        return {field: values for field, values in found.items() if values}


def without_values(suggested: Suggested, values: ForgottenValues) -> Suggested:
    left = {field: [text for text in texts if not values.has_text(field, text)] for field, texts in suggested.items()}
    return {field: tuple(texts) for field, texts in left.items() if texts}


def _alike(events: Batch) -> Batch:
    """Events that have waited in a checkpoint have no text, and may carry other columns."""
    text = np.empty(len(events), object) if events.sampled_text is None else events.sampled_text
    return replace(events, carried=np.empty((len(events), 0), object), sampled_text=text)


def _cells_of(sample: Batch, place: int) -> _Cells:
    lists = sample.bag_sizes.shape[1]
    if (bag := place - (sample.keys.shape[1] - lists)) < 0:
        return _Cells(sample.keys[:, place], np.arange(len(sample)))
    events, bags = np.divmod(np.arange(sample.bag_sizes.size).repeat(sample.bag_sizes.ravel()), lists)
    return _Cells(sample.bag_keys[bags == bag], events[bags == bag])


def _common(cells: _Cells, missing_key: int, events: int) -> list[tuple[int, np.ndarray]]:
    """Each one's key and its events, the commonest first."""
    has_value = cells.keys != missing_key
    # A key's last three bits give way to the eighth of the sample that its event lies in, so that one sort counts both.
    stems, eighths = cells.keys >> np.uint64(3), (8 * cells.events // events).astype(np.uint64)
    pairs, pair_counts = np.unique((stems << np.uint64(3) | eighths)[has_value], return_counts=True)
    values, firsts, spreads = np.unique(pairs >> np.uint64(3), return_index=True, return_counts=True)
    counts = np.add.reduceat(pair_counts, firsts)
    passing = counts[spreads == 1].sum() / max(counts.sum(), 1)
    if passing > _MOSTLY_PASSING:
        return []
    least = max(_LEAST_EVENTS, events * (_LEAST_SHARE_AMONG_PASSING if passing > _OFTEN_PASSING else _LEAST_SHARE))
    fit = np.flatnonzero((counts >= least) & (spreads >= _LEAST_EIGHTHS))
    commonest = values[fit[np.argsort(-counts[fit], kind="stable")[:_MOST_VALUES]]]
    return [
        (int(cells.keys[own[0]]), cells.events[own]) for own in (np.flatnonzero(stems == stem) for stem in commonest)
    ]


def _text_of(column: Column, key: int, events: Batch) -> str | None:
    """None where it is unknown, or would not fit a form's box."""
    if column.kind == spans.BUCKETED:
        return None if (number := number_in_bucket(column, key)) is None else f"{number:.15g}"
    text = name_of(column, key, events)
    is_typable = text and len(text) <= _LONGEST_VALUE and text.isprintable()
    return text if text and is_typable and not (column.kind == spans.BAG and "|" in text) else None


def _usual_numbers(numbers: np.ndarray) -> tuple[str, ...]:
    """The median, a high one and a low one, rounded so that none is an event's own."""
    known = numbers[~np.isnan(numbers)]
    quantiles = np.quantile(known, [0.5, 0.9, 0.1]).tolist() if len(known) >= _LEAST_EVENTS else []
    return tuple(dict.fromkeys(f"{float(f'{each:.2g}'):.15g}" for each in quantiles))
