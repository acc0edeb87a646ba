"""Reads the topic of conversions in step with the events, so that what a batch is told depends on no timing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from model.batch import Batch
from model.state import Arrays
from stream.kafka.ordering.merge import Run, next_run
from stream.kafka.ordering.queues import PartitionQueue
from stream.source import ConversionNews, id_keys

_AT_ONCE, _MOST_FOR_A_BATCH = 1024, 1 << 16
_KEYS, _TIMES = "conversion_keys", "conversion_times"


class ConversionFeed:
    """Events and conversions both carry the event's ID last."""

    def __init__(self, saved: Arrays) -> None:
        self._keys = [saved.get(_KEYS, np.empty(0, np.uint64)).copy()]
        self._times = [saved.get(_TIMES, np.empty(0)).copy()]
        self._ids = np.empty(0, object)

    @property
    def has_news(self) -> bool:
        return any(map(len, self._keys))

    def gather(self, events: Run, queues: Sequence[PartitionQueue], now: float) -> Run:
        """Reads those dated up to these events, or with none all there are. A blocked partition delays no event."""
        if events.starved:
            return events
        until = events.clock[-1] if len(events) else np.inf
        while (room := min(_AT_ONCE, _MOST_FOR_A_BATCH - sum(map(len, self._keys)))) > 0:
            conversions = next_run(queues, room, now)
            if needed := int(np.searchsorted(conversions.clock, until, "right")):
                self._keys.append(id_keys(conversions.first(needed).take().carried[:, -1]))
                self._times.append(conversions.times[:needed])
            if needed == len(conversions) and conversions.starved:
                return replace(events, starved=True)
            if needed < room:
                break
        return events

    def without_ids(self, events: Batch) -> Batch:
        self._ids = events.carried[:, -1]
        return replace(events, carried=events.carried[:, :-1])

    def news(self, *, is_due: bool) -> ConversionNews:
        """What was read for a batch that is not whole yet stays until that comes."""
        if not is_due:
            return ConversionNews(self._ids[:0], self._keys[0][:0], self._times[0][:0])
        news = ConversionNews(self._ids, np.concatenate(self._keys), np.concatenate(self._times))
        self._ids, self._keys, self._times = self._ids[:0], [news.keys[:0]], [news.times[:0]]
        return news

    def state(self) -> Arrays:
        return {_KEYS: np.concatenate(self._keys), _TIMES: np.concatenate(self._times)}
