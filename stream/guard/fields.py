"""Warns when a field goes empty, or its values turn into ones never seen."""

import json
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays, State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.counting import (
    BIRTHS,
    CELLS,
    CHANGES,
    FIELD_COUNTS,
    KNOWN,
    MISSING,
    MIXED,
    RETURNS,
    SAMPLED,
    SEEN_VALUES,
    TURNOVERS,
    blocks_of,
    count_known,
    forget_known,
)
from onnstream.stream.guard.mix import FieldRoles
from onnstream.stream.guard.stretches import CALM_LOOKS, FIRST_LOOK, RECENT, REFERENCE, Swings, onset, pushed
from onnstream.stream.settings import WarningKind
from onnstream.stream.warnings import Moment, Warnings

_LONGEST = 10_000  # events in a stretch
_EVENTS_FOR_A_FIRST_VALUE = 10_000
_SAMPLED_FIELDS = 8  # the values of about so many fields are looked up for each event
_NEW_STRETCHES = 6  # a value counts as never seen for so many after its first sighting
_LEAST_FALL = math.log(3)
_OVER_SWINGS = 1.5
_ENOUGH_VALUES = 50  # that the recent stretches should have had
_ENOUGH_RUNS = 8  # in each stretch of the reference
_INTERLEAVED = 0.01  # of a field's values differ from the one before
# New ads win much of the traffic, but they come a few at a time. A new spelling brings all the values at once.
_TURNOVER, _FEWEST_BIRTHS, _FEWEST_BIRTHS_WITH_TURNOVER = 0.05, 2, 24
_REFERENCE_END, _RECENT_START = REFERENCE.stop, RECENT.start
_KINDS: tuple[WarningKind, WarningKind] = ("field_missing", "field_unknown")


class FieldWatch:
    def __init__(self, fields: Sequence[str], warnings: Warnings) -> None:
        self._fields, self._warnings = tuple(fields), warnings
        self._missing_keys = missing_keys(fields)
        self._stride = min(max(1, len(fields) // _SAMPLED_FIELDS), 8)
        self._seen = np.zeros((len(fields), SEEN_VALUES, 3), np.int32)
        self._counts = np.zeros((len(fields), FIELD_COUNTS), np.int64)  # of the stretch in hand
        self._lifetime = self._counts.copy()  # of all before it
        self._history = self._counts[None][:0]
        self._bounds: list[Moment] = []
        self._stretch = 0
        self._swings = Swings(2 * len(fields))

    @property
    def is_young(self) -> bool:
        return len(self._history) < FIRST_LOOK

    def roles(self) -> FieldRoles:
        broken = [each.warning.field for kind in _KINDS for each in self._warnings.of(kind) if not each.calm]
        is_clock = (self._lifetime[:, MIXED] == 0) & (self._lifetime[:, SAMPLED] > 0)
        return FieldRoles(is_clock, np.array([field in broken for field in self._fields]))

    def missing_values(self, unseen: Sequence[Batch]) -> np.ndarray:
        """`unseen` are events that `add` has yet to get."""
        return (self._lifetime + self._counts + self._plain_counts(unseen))[:, MISSING]

    def lacks_every_field(self, unseen: Sequence[Batch]) -> bool:
        """In the last stretch and since."""
        counts = (self._history[-1:].sum(0) + self._counts + self._plain_counts(unseen)).sum(0)
        return bool(0 < counts[CELLS] == counts[MISSING])

    def add(self, batch: Batch, before: Moment, now: Moment, stretch_events: int) -> None:
        self._bounds = self._bounds or [before]
        known_by = np.full(len(self._fields), self._stretch - _NEW_STRETCHES)
        is_frozen = np.zeros(len(self._fields), bool)
        for standing in self._warnings.of("field_unknown"):  # the old values are kept, to see them come back
            place = self._fields.index(standing.warning.field)
            known_by[place], is_frozen[place] = standing.key, not standing.calm
        for fields, keys, _ in blocks_of(batch):
            rules = self._missing_keys[fields], self._stretch, known_by[fields], is_frozen[fields]
            count_known(keys, self._stride, *rules, self._seen[fields], self._counts[fields])
        if now.events - self._bounds[-1].events + len(batch) / 2 >= min(stretch_events, _LONGEST):
            self._note_habits()
            self._history, self._lifetime = pushed(self._history, self._counts), self._lifetime + self._counts
            self._bounds = [*self._bounds[-len(self._history) :], now]
            self._counts, self._stretch = np.zeros(self._counts.shape, np.int64), self._stretch + 1
            self.look_for_empty_fields(now, _EVENTS_FOR_A_FIRST_VALUE)
            self._look_for_recoveries(now)
            if not self.is_young:
                self._look_for_falls(now)

    def look_for_empty_fields(self, now: Moment, least_events: int) -> None:
        counts = self._lifetime + self._counts
        cells = counts[:, CELLS]
        for place in (cells == counts[:, MISSING]).nonzero()[0]:
            if cells[place] < least_events or counts[place, KNOWN]:
                continue
            field = self._fields[place]
            what = f"The field {json.dumps(field)} has had no value in any of {cells[place]:,} events: check its name"
            self._warnings.add("field_missing", what, Moment(now.events - int(cells[place])), now, 0.0, field=field)

    def accept(self, kind: WarningKind, field: str) -> None:
        """What the field was before is forgotten, so that the same change raises no second warning."""
        place = self._fields.index(field)
        self._history[:, place] = 0
        self._lifetime[place, KNOWN] += 1  # as if it had had a value
        if kind == "field_unknown":
            self._seen[place] = 0

    def forget(self, values: ForgottenValues) -> None:
        for field in values.fields.intersection(self._fields):
            forget_known(self._seen[self._fields.index(field)], values.keys)

    def excuse(self, is_emptied: np.ndarray) -> None:
        """A mask [events, fields] of cells that `add` is yet to get. They had a value, and it was forgotten."""
        self._counts[:, MISSING] -= is_emptied.sum(axis=0)

    def state(self) -> State:
        arrays: Arrays = {
            "seen": self._seen,
            "counts": self._counts,
            "lifetime": self._lifetime,
            "history": self._history,
        }
        values = {"fields": self._fields, "stretch": self._stretch, "bounds": msgspec.to_builtins(self._bounds)}
        return State(values, {name: array.copy() for name, array in (arrays | {"swings": self._swings.moves}).items()})

    def restore(self, state: State) -> None:
        """Fields may have been added or retired since."""
        self._stretch, self._bounds = state.values["stretch"], msgspec.convert(state.values["bounds"], list[Moment])
        old, arrays = list(state.values["fields"]), state.arrays
        self._history = np.zeros((len(arrays["history"]), *self._counts.shape), np.int64)
        for place, field in enumerate(self._fields):
            if field in old:
                was = old.index(field)
                self._seen[place], self._history[:, place] = arrays["seen"][was], arrays["history"][:, was]
                self._counts[place], self._lifetime[place] = arrays["counts"][was], arrays["lifetime"][was]
                self._swings.moves[:, place :: len(self._fields)] = arrays["swings"][:, was :: len(old)]

    def _plain_counts(self, batches: Sequence[Batch]) -> np.ndarray:
        counts = np.zeros_like(self._counts)
        for fields, keys, _ in (block for batch in batches for block in blocks_of(batch)):
            counts[fields, CELLS] += len(keys)
            counts[fields, MISSING] += (keys[:, : fields.stop - fields.start] == self._missing_keys[fields]).sum(0)
        return counts

    def _note_habits(self) -> None:
        """Turnover is counted as a stretch joins the reference, by when a fault in it would have had its warning."""
        counts = self._counts
        counts[:, MIXED] = counts[:, CHANGES] > _ENOUGH_RUNS + _INTERLEAVED * counts[:, SAMPLED]
        if self._stretch >= _NEW_STRETCHES + (age := -REFERENCE.stop) and len(self._history) >= age:
            earlier = self._history[-age]
            counts[:, TURNOVERS] = earlier[:, KNOWN] < (1 - _TURNOVER) * earlier[:, SAMPLED]
            for standing in self._warnings.of("field_unknown"):
                counts[self._fields.index(standing.warning.field), TURNOVERS] = 0

    def _look_for_recoveries(self, now: Moment) -> None:
        for kind, name in enumerate(_KINDS):
            for standing in self._warnings.of(name):
                found, size = _fractions(self._history[-1, self._fields.index(standing.warning.field)])
                recovered = bool(found[kind] > size[kind] * standing.before / 2)
                calm_looks = CALM_LOOKS if standing.before else 1
                if recovered:  # a relapse may have begun in this very stretch
                    standing.began = self._bounds[-2].events
                self._warnings.note(standing, now, recovered=recovered, calm_looks=calm_looks)

    def _look_for_falls(self, now: Moment) -> None:
        falls, largest = find_falls(self._history, self._lifetime), self._swings.largest
        for number in (falls > _LEAST_FALL).nonzero()[0].tolist():
            if falls[number] > _OVER_SWINGS * largest[number]:
                kind, place = divmod(number, len(self._fields))
                self._warn(kind, place, now)
        self._swings.add(falls)
        for kind, name in enumerate(_KINDS):
            for standing in self._warnings.of(name):
                self._swings.forget_latest(kind * len(self._fields) + self._fields.index(standing.warning.field))

    def _warn(self, kind: int, place: int, now: Moment) -> None:
        found, sizes = _fractions(self._history[:, place])
        levels = found[kind] / np.maximum(sizes[kind], 1)
        field, before, after = self._fields[place], float(np.median(levels[REFERENCE])), float(levels[-1])
        standing = [each for each in self._warnings.of(_KINDS[kind]) if each.warning.field == field]
        what = (
            f"The values of the field {json.dumps(field)} have turned into ones never seen: {after:.0%} are known, "
            f"against {before:.0%} before. Check how the producer spells them"
            if kind
            else f"The field {json.dumps(field)} has gone empty: it has a value in {after:.0%} of the events, "
            f"against {before:.0%} before"
        )
        known_by = standing[0].key if standing else self._stretch - _NEW_STRETCHES
        began = onset(self._bounds, levels, before, after)
        self._warnings.add(_KINDS[kind], what, began, now, before, field=field, key=known_by if kind else 0)


def _fractions(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Parts and wholes. Of the cells, those with a value; and of the sampled values, those that are known."""
    parts = np.array([counts[..., CELLS] - counts[..., MISSING], counts[..., KNOWN]])
    return parts, np.array([counts[..., CELLS], counts[..., SAMPLED]])


@kernel
def find_falls(history: np.ndarray, lifetime: np.ndarray) -> np.ndarray:
    """For each kind, and in it each field: the log of how far the recent fraction lies under the reference's lowest."""
    stretches, fields = history.shape[:2]
    falls = np.zeros(2 * fields)
    for field in range(fields):
        filled = known = returns = changes = np.inf  # the lowest of each
        for stretch in range(stretches + _REFERENCE_END):
            cells = history[stretch, field, CELLS]
            filled = min(filled, (cells - history[stretch, field, MISSING]) / max(cells, 1))
            known = min(known, history[stretch, field, KNOWN] / max(history[stretch, field, SAMPLED], 1))
            returns = min(returns, float(history[stretch, field, RETURNS]))
            changes = min(changes, float(history[stretch, field, CHANGES]))
        births = cells = missing = sampled = found = 0
        for stretch in range(stretches + _REFERENCE_END - 1, stretches):
            births += history[stretch, field, BIRTHS]
        for stretch in range(stretches + _RECENT_START, stretches):
            cells, missing = cells + history[stretch, field, CELLS], missing + history[stretch, field, MISSING]
            sampled, found = sampled + history[stretch, field, SAMPLED], found + history[stretch, field, KNOWN]
        # Values come in runs, such as one user's events, and a few runs prove nothing. The day is one long run.
        if (filled > 0.5 or returns >= 2 * _ENOUGH_RUNS) and filled * cells >= _ENOUGH_VALUES:
            falls[field] = math.log((filled * cells + 1) / (cells - missing + 1))
        are_new = births >= (_FEWEST_BIRTHS_WITH_TURNOVER if lifetime[field, TURNOVERS] else _FEWEST_BIRTHS)
        if are_new and known * changes >= _ENOUGH_RUNS and known * sampled >= _ENOUGH_VALUES:
            falls[fields + field] = math.log((known * sampled + 1) / (found + 1))
    return falls
