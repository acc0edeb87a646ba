"""Notices one ID on many clicks, such as a macro that was never filled in. No conversion can say which was meant."""

import json

import msgspec
import numpy as np
from msgspec import Struct

from onnstream.model.state import State
from onnstream.stream.conversions.guard.concern import Concern
from onnstream.stream.warnings import Moment

_MANY, _LEAST_SHARE = 20, 0.002
_MOST_SUSPECTS = 64
_CALM_CLICKS = 5000  # after which an ID that has not come again is forgotten
_SHOWN_CHARACTERS = 48


class _Repeats(Struct):
    clicks: int = 0
    suspects: list[tuple[int, ...]] = []  # each one's key, its repeats, and the clicks by its last and first
    named: list[int] = []


class ReuseWatch:
    since = None  # those clicks are never learned, so there is no spell to leave out

    def __init__(self, concern: Concern) -> None:
        self.concern = concern
        self._repeats = _Repeats()

    def count_clicks(self, clicks: int) -> None:
        self._repeats.clicks += clicks

    def name_reused(self, ids: list[str], keys: np.ndarray, now: Moment) -> None:
        """As clicks or conversions come, since only then is their text at hand."""
        repeats = self._repeats
        for key, count, _, first in repeats.suspects:
            is_many = count >= max(_MANY, _LEAST_SHARE * (repeats.clicks - first))
            if is_many and key not in repeats.named and len(places := np.flatnonzero(keys == key)):
                text = ids[places[0]][:_SHOWN_CHARACTERS]
                repeats.named.append(key)
                if self.concern.course == "accepted":  # that was another ID
                    self.concern.end(now)
                what = f"The ID {json.dumps(text)} stands on {count:,} clicks or conversions, which teach `cvr` nothing"
                self.concern.warn(what, now.time or 0.0, now, value=text)

    def add_repeated(self, keys: np.ndarray, now: Moment) -> None:
        repeats = self._repeats
        suspects = {key: tuple(rest) for key, *rest in repeats.suspects if repeats.clicks - rest[1] < _CALM_CLICKS}
        for key, count in zip(*(each.tolist() for each in np.unique(keys, return_counts=True)), strict=True):
            before, _, first = suspects.get(key, (0, 0, repeats.clicks))
            suspects[key] = before + count, repeats.clicks, first
        likeliest = sorted(suspects, key=suspects.__getitem__)[-_MOST_SUSPECTS:]
        repeats.suspects = [(key, *suspects[key]) for key in likeliest]
        if self.concern.course == "raised" and not suspects.keys() & repeats.named:
            repeats.named = []
            self.concern.end(now)

    def state(self) -> State:
        return State(msgspec.to_builtins(self._repeats))

    def restore(self, state: State) -> None:
        self._repeats = msgspec.convert(state.values, _Repeats)
