"""Finds the IDs that stand on many clicks and name no impression, as an unfilled macro does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from onnstream.model.state import State

# Copies of a click share a time, and a robot's burst has few. Times are told apart by a bit for each tick, in a ring.
_TICK_SECONDS, _RING, _MANY_TIMES = 4.0, 61, 20
_MOST_KEYS, _KEPT_CHARACTERS = 1024, 64


class PlaceholderIds:
    def __init__(self, window_seconds: float) -> None:
        self._window = window_seconds
        self._ticks: dict[int, int] = {}
        self._names: dict[int, tuple[str, float]] = {}  # of those with many times, and the latest that was counted
        self._left_out: dict[int, tuple[int, float]] = {}  # impressions that no click has used up, and their last time
        self._found = Counter[str]()

    def note_repeat(self, key: int, name: str, time: float) -> None:
        """Of a click whose ID an earlier one had, and no impression so far."""
        if key not in self._names:
            ticks = self._ticks.get(key, 0) | 1 << int(time // _TICK_SECONDS) % _RING
            _keep(self._ticks, key, ticks)
            if ticks.bit_count() < _MANY_TIMES:
                return
        _keep(self._names, key, self._names.get(key, (name[:_KEPT_CHARACTERS], 0.0)))

    def note_left_out(self, keys: Sequence[int], until: float) -> None:
        """Impressions with a reused ID have a warning of their own, which covers a click for each."""
        for key, count in Counter(keys).items():
            _keep(self._left_out, key, (count + self._covered(key, until), until))

    def count(self, unmatched: Sequence[tuple[int, float]], times: Sequence[float]) -> None:
        """Takes the keys and times of clicks that named no impression, and the times of those that did."""
        copies = Counter(click for click in unmatched if click[0] in self._names)
        # Where times are coarse, other clicks share them too. Any further copies are of a replayed message.
        others = Counter(times if copies else ())
        for (key, time), count in sorted(copies.items()):
            name, counted_until = self._names[key]
            if time > counted_until:
                self._names[key], count = (name, time), min(count, 1 + others[time])
                if covered := self._covered(key, time):
                    self._left_out[key] = max(covered - count, 0), self._left_out[key][1]
                if count > covered:
                    self._found[name] += count - covered

    def suspects(self, now: float) -> list[int]:
        """The keys of clicks at many times, without those of impressions that are left out."""
        return [key for key in self._names if key not in self._left_out or now > self._left_out[key][1] + self._window]

    def take_found(self) -> Counter[str]:
        found, self._found = self._found, Counter()
        return found

    def state(self) -> State:
        return State({name: list(table.items()) for name, table in self._tables().items()})

    def restore(self, state: State) -> None:
        for name, table in self._tables().items():
            table.update(state.values[name])

    def _tables(self) -> dict[str, dict[int, Any]]:
        return {"ticks": self._ticks, "names": self._names, "left_out": self._left_out}

    def _covered(self, key: int, time: float) -> int:
        count, until = self._left_out.get(key, (0, time))
        return count if time <= until + 2 * self._window else 0


def _keep(table: dict[int, Any], key: int, value: object) -> None:
    """A full table forgets the key that was used longest ago."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _MOST_KEYS:
        del table[next(iter(table))]
