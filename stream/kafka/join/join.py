"""Labels impressions from the click topic. An impression stays in Kafka until its window has closed."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from model.batch import Batch
from model.state import State
from stream.ids import id_keys
from stream.kafka.join.clicks import Clicks
from stream.kafka.ordering.clock import LEAP_SECONDS
from stream.kafka.ordering.merge import Run, next_run
from stream.kafka.ordering.queues import PartitionQueue
from stream.kafka.settings import JoinSettings
from stream.source import JoinStats

log = logging.getLogger(__name__)

_CLICKS_AT_ONCE = 512
_LEAST_SLACK_SECONDS = 300.0
_CLICK_LEAP_SECONDS = 300.0  # doubting a click's time only keeps windows open longer, so it is doubted sooner


class Join:
    def __init__(self, settings: JoinSettings, saved: State | None = None) -> None:
        self.settings = settings
        self._clicks = Clicks(settings.window_seconds, saved)
        # Clicks are read this much past a window and kept this much behind it, for events that are out of order.
        self._slack = max(settings.window_seconds, _LEAST_SLACK_SECONDS)
        self._click_time: float = saved.values["click_time"] if saved else 0.0
        self._heard_at = time.monotonic()
        self._silent = False

    def closed(self, impressions: Run, click_queues: Sequence[PartitionQueue], now: float) -> Run:
        """Reads the clicks that these impressions could have, and gives the first ones whose windows have closed."""
        if impressions.starved:
            return impressions
        self._listen(any(len(queue) or not queue.at_end or queue.blocked for queue in click_queues))
        if not len(impressions):
            return impressions
        for queue in click_queues:
            if queue.time is None:  # or a lone first click would be believed, whatever its time
                queue.time = float(impressions.clock[0])

        closing_times = impressions.clock + self.settings.window_seconds
        while True:
            clicks = next_run(click_queues, _CLICKS_AT_ONCE, now, _CLICK_LEAP_SECONDS)
            needed = int(np.searchsorted(clicks.clock, closing_times[-1] + self._slack, "right"))
            if needed:
                self._hold(clicks.first(needed))
            if needed < len(clicks):
                return impressions
            if clicks.starved:
                return replace(impressions, starved=True)
            if needed < _CLICKS_AT_ONCE:
                break
        passed = max(self._click_time, now) if self._silent and np.isfinite(now) else self._click_time
        return impressions.first(int(np.searchsorted(closing_times, passed)))

    def label(self, impressions: Run) -> Batch:
        events = impressions.take()
        labels = self._clicks.label(_keys(events), events.times, impressions.times)
        self._clicks.expire(float(np.median(impressions.times)) - self._slack)
        return replace(events, labels=labels)

    def stats(self) -> JoinStats:
        return self._clicks.stats(self._silent)

    def state(self) -> State:
        clicks = self._clicks.state()
        return State(clicks.values | {"click_time": self._click_time}, clicks.arrays)

    def _hold(self, clicks: Run) -> None:
        events = clicks.take()
        self._clicks.add(_keys(events), events.times, np.minimum(events.times, clicks.times + LEAP_SECONDS))
        self._click_time = max(self._click_time, float(clicks.clock[-1]))

    def _listen(self, heard: bool) -> None:
        if heard:
            self._heard_at = time.monotonic()
        silent = time.monotonic() - self._heard_at > self.settings.silence_seconds
        if silent and not self._silent:
            log.warning(
                'No click on "%s" for %g s ([join] silence_seconds). Windows now close by the wall clock',
                self.settings.clicks_topic,
                self.settings.silence_seconds,
            )
        elif self._silent and not silent:
            log.info('Clicks are arriving on "%s" again', self.settings.clicks_topic)
        self._silent = silent


def _keys(events: Batch) -> np.ndarray:
    assert events.join_ids is not None
    return id_keys(events.join_ids)
