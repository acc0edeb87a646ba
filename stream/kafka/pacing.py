"""Hands a feed's conversions on as the events reach their own times.

A feed may deliver in any order. So a backlog is read far ahead of the events, by count alone.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State, gather, restore_parts, scatter
from onnstream.stream.clock import WITNESSES, EventClock, believed
from onnstream.stream.ids import id_keys, is_macro, keys_as_written
from onnstream.stream.source import ConversionNews, Conversions

_MOST_FOR_A_BATCH, _MOST_AHEAD = 1 << 16, 1 << 19
_MOST_MACROS = 16
_FARTHEST_SECONDS = 400 * 86400.0  # one that is dated further ahead takes up no room while it waits for its time


class Pacing:
    def __init__(self, read: Callable[[int], Iterable[Batch]]) -> None:
        """`read` gives so many of the feed's next messages, or all that it has."""
        self._read, self._clock = read, EventClock()
        self._reached = self._events_time = -math.inf  # by the feed, and by the events
        self._ahead = Conversions.none()  # in the order of their times
        self._due: list[Conversions] = []
        self._has_paused = False
        self._macros: dict[int, str] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._due)

    def follow(self, events: Batch) -> None:
        """Makes those due that are dated up to these events. With no events, since they have paused, all are."""
        self._has_paused = not len(events)
        if len(events):
            self._events_time = believed(np.sort(events.times))
        room = min(_MOST_FOR_A_BATCH, _MOST_AHEAD - len(self._ahead.keys))
        # Merging has a cost for all that wait, so a long backlog is read in large steps.
        if 8 * room >= _MOST_FOR_A_BATCH and (read := [self._dated(messages) for messages in self._read(room)]):
            self._keep(Conversions.concat([self._ahead, *read]))
        until = math.inf if self._has_paused else self._events_time
        first, last = np.searchsorted(self._ahead.times, [until, until + _FARTHEST_SECONDS], "right").tolist()
        self._due += [part for part in map(self._ahead.pick, (slice(first), slice(last, None))) if len(part.keys)]
        self._ahead = self._ahead.pick(slice(first, last))

    def news(self) -> ConversionNews:
        given_until = math.inf if self._has_paused else self._events_time
        due, self._due, self._has_paused = Conversions.concat(self._due), [], False
        return ConversionNews(due, self._reached, given_until, self._macros)

    def state(self) -> State:
        waiting = Conversions.concat([*self._due, self._ahead])
        own = State(
            {"reached": self._reached, "events_time": self._events_time, "macros": [*self._macros.items()]},
            waiting._asdict(),
        )
        return gather({"own": own, "clock": self._clock.state()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        self._reached, self._events_time = saved["own"].values["reached"], saved["own"].values["events_time"]
        self._macros = dict(saved["own"].values["macros"])
        restore_parts({"clock": self._clock}, saved)
        self._keep(Conversions(**saved["own"].arrays))

    def _keep(self, conversions: Conversions) -> None:
        self._ahead = conversions.pick(np.argsort(conversions.times, kind="stable"))

    def _dated(self, messages: Batch) -> Conversions:
        """Each was delivered no sooner than the latest time before it in the feed."""
        assert messages.join_ids is not None
        delivered = np.empty(len(messages))
        for start in range(0, len(messages), WITNESSES // 2):
            piece = slice(start, start + WITNESSES // 2)
            self._clock.add(times := messages.times[piece])
            highest = self._clock.highest
            assert highest is not None
            before, self._reached = min(self._reached, highest), highest
            delivered[piece] = np.maximum.accumulate(np.where(times <= highest, times, -np.inf).clip(before))
        keys = id_keys(ids := messages.join_ids)
        for key, text in zip(keys.tolist(), ids.tolist(), strict=True):
            if len(self._macros) < _MOST_MACROS and is_macro(text):
                self._macros[key] = text
        return Conversions(keys, keys_as_written(ids), messages.times, delivered)
