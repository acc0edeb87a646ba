"""The warning `rate_shift`. Two watches find shifts; this tells a new one from the way back, and sees the recovery."""

import math
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import NamedTuple

import msgspec

from onnstream.model.state import State
from onnstream.stream.guard.odds import EVENTS, Counts, added, log_odds, percent, rate_of
from onnstream.stream.warnings import Moment, Warnings

LEAST_SHIFT = 0.56  # in log odds. Losing half the clicks moves them by 0.69 or more
_LOOK_CLICKS, _LOOKS = 50, 3  # a recovery from a fourfold shift shows in so many; a smaller one needs longer looks
_REMEMBERED_CLICKS = 10_000
_BACK = 0.45  # of the shift may be left once it has recovered


class _Move(NamedTuple):
    """Of the log odds."""

    old: float
    new: float
    until: int  # events read, after which it is forgotten


@dataclass
class _Shift:
    home: float  # the log odds before it
    size: float  # the sum of its sudden moves
    now: float  # the log odds after it
    raised_at: int
    largest: float  # that its size has been
    ended_at: int | None = None
    other_home: float | None = None  # where the mix has changed since: what this traffic would have without the fault
    looks: list[list[float]] = field(default_factory=lambda: [[0.0] * 4])  # the latest counts; the last is in hand

    @property
    def tolerance(self) -> float:
        return min(max(_BACK * self.largest, 0.3), 0.5)

    def distance(self, level: float) -> float:
        return min(abs(level - home) for home in (self.home, self.other_home) if home is not None)


class Shifts:
    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings
        self._shift: _Shift | None = None  # the latest, which is remembered past its end
        self._unnamed: _Move | None = None  # the latest move away from a rate, for which no warning stands

    @property
    def size(self) -> float:
        """Of the shift that stands, in log odds."""
        return self._shift.size if self._shift and self._shift.ended_at is None else 0.0

    def found_since(self, events: int) -> bool:
        return self._shift is not None and self._shift.raised_at > events

    def ended_since(self, events: int) -> bool:
        return self._shift is not None and (self._shift.ended_at or 0) > events

    def report(
        self, before: Counts, after: Counts, size: float, began: Moment, now: Moment, rate: float | None = None
    ) -> bool:
        """Takes the counts on either side of a move. Says whether it is news, and not the end of the last shift.

        `rate` is the click rate since the move, where `after` reaches back before it.
        """
        old, new, shift = log_odds(before), log_odds(after), self._shift
        if shift and shift.ended_at is None:
            if began.events <= shift.raised_at and size * (shift.now - shift.home) > 0:  # the other watch was first
                shift.size, shift.now = max(shift.size, size, key=abs), new
                shift.largest = abs(shift.size)
                return True
            shift.size, shift.raised_at = shift.size + size, now.events
            shift.other_home = new - shift.size
            if min(abs(shift.size), abs(new - shift.home)) < LEAST_SHIFT:
                return False
            old, size = shift.home, shift.size
        elif self._is_the_way_back(old, new, now):
            self._unnamed = None
            return False
        rates = [percent(old), f"{100 * (rate_of(after) if rate is None else rate):.3g}%"]
        what = f"The same traffic clicks much {'more' if size > 0 else 'less'}: {rates[1]}, against {rates[0]} before"
        self._warnings.add("rate_shift", what, began, now, old, renew=True)
        self._shift = _Shift(old, size, new, now.events, abs(size))
        return True

    def note_unnamed(self, before: Counts, after: Counts, now: Moment) -> None:
        """A move that was not sure enough for a warning. If it was a fault, its end must not be taken for one."""
        if not self.size:
            self._remember(log_odds(before), log_odds(after), now)

    def note_expected(self, level: float) -> None:
        """The log odds that a model from before the shift gives the present traffic."""
        if self._shift and self._shift.ended_at is None:
            self._shift.other_home = level

    def add(self, counts: Counts, now: Moment) -> None:
        """Those of each batch that is read."""
        for standing in self._warnings.of("rate_shift"):
            if not standing.calm and (self._shift is None or self._shift.ended_at is not None):
                # A warning that did not come through `report`, as that of a sorted log.
                self._shift = _Shift(standing.before, LEAST_SHIFT, standing.before, standing.raised.events, 0.0)
            if standing.calm or self._has_recovered(counts, now):
                self._warnings.note(standing, now, recovered=True, calm_looks=1)

    def forget(self) -> None:
        self._shift = self._unnamed = None

    def state(self) -> State:
        return State({"shift": self._shift and asdict(self._shift), "unnamed": self._unnamed})

    def restore(self, state: State) -> None:
        self._shift = msgspec.convert(state.values["shift"], _Shift | None)
        self._unnamed = msgspec.convert(state.values["unnamed"], _Move | None)

    def _remember(self, old: float, new: float, now: Moment) -> None:
        self._unnamed = _Move(old, new, now.events + int(_REMEMBERED_CLICKS * (1 + math.exp(abs(old)))))

    def _is_the_way_back(self, old: float, new: float, now: Moment) -> bool:
        move = self._unnamed
        if move is None or now.events > move.until:
            return False
        return abs(new - move.old) < LEAST_SHIFT and abs(old - move.new) < abs(new - move.new)

    def _has_recovered(self, counts: Counts, now: Moment) -> bool:
        shift = self._shift
        assert shift
        shift.looks[-1] = in_hand = added(counts, shift.looks[-1])
        expected = in_hand[EVENTS] / (1 + math.exp(abs(shift.home)))
        if expected < _LOOK_CLICKS * (0.5 / shift.tolerance) ** 2:
            return False
        looks = shift.looks[-_LOOKS:]
        shift.looks = [*looks[1 - _LOOKS :], [0.0] * 4]
        pairs = [log_odds(added(*pair)) for pair in pairwise(looks)]
        if len(looks) == _LOOKS and all(shift.distance(level) < shift.tolerance for level in pairs):
            shift.ended_at = now.events
            self._remember(pairs[-1], shift.now, now)  # a watch may have yet to see the way back
        return shift.ended_at is not None
