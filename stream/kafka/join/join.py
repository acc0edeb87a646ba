"""Labels impressions from the click topic. An impression stays in Kafka until its window has closed."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State, Stateful, gather, restore_parts, scatter
from onnstream.stream.clock import EventClock, believed
from onnstream.stream.ids import id_keys, keys_as_written
from onnstream.stream.kafka.join.clicks import Clicks
from onnstream.stream.kafka.join.delivery import ClickDelivery
from onnstream.stream.kafka.join.lateness import DeliveryLag
from onnstream.stream.kafka.join.reuse import ReusedIds
from onnstream.stream.kafka.ordering.clock import FAR_SECONDS, LONG_LEAP_SECONDS, WITNESSES
from onnstream.stream.kafka.ordering.merge import Run, next_run
from onnstream.stream.kafka.ordering.queues import PartitionQueue
from onnstream.stream.kafka.settings import JoinSettings
from onnstream.stream.source import JoinNews, JoinStats, Verdicts
from onnstream.stream.status import spell_time

log = logging.getLogger(__name__)

_CLICKS_AT_ONCE = 1024
_LEAST_WAITING, _MOST_HELD = 1 << 16, 1 << 21  # clicks, in a backlog
_MOST_UNCLICKED = 1 << 15  # impressions in a row. Then the clicks that wait may be junk, and more are read
_LEAST_SLACK_SECONDS = 300.0
_FEW_IMPRESSIONS = 32
_YOUNG_CLICKS, _NEXT_CLICKS = 100, 16
_LATE_IMPRESSIONS = 0.05  # so many may come after their clicks have expired, and are labelled from the traces
_OVERDUE_GAPS = 20  # between clicks. So long a silence is no chance


class _JoinMemory(msgspec.Struct):
    told_from: float = math.inf  # earlier clicks have been told, or may name impressions from before the first
    clicks_begin: float | None = None  # where the click topic does not reach as far back as the impressions
    reached: float = -math.inf  # by the impressions that were labelled
    needed_until: float = math.inf  # later clicks are only read ahead
    unclicked: int = 0
    reused_impressions: int = 0
    as_written_until: float = -math.inf  # clicks up to this time may wait under their keys as written


class Join:
    def __init__(self, settings: JoinSettings, saved: State | None = None, *, stop_at_end: bool = False) -> None:
        self.settings, self._stop_at_end = settings, stop_at_end
        self._clicks, self._delivery, self._ids = Clicks(settings.window_seconds), ClickDelivery(), ReusedIds()
        self._clock, self._disorder = EventClock(), DeliveryLag(_LATE_IMPRESSIONS)  # of the impressions
        # Clicks are read this much past a window and kept this much behind it, for events that are out of order.
        self._slack = max(settings.window_seconds, _LEAST_SLACK_SECONDS)
        self._memory = _JoinMemory()
        self._reused: Counter[str] = Counter()
        self._foreseen: tuple[Verdicts, float | None] = Verdicts(), None
        self._heard_at = time.monotonic()
        self._silent = self._is_overdue = False
        if saved:
            parts = scatter(saved)
            self._memory = msgspec.convert(parts["own"].values, _JoinMemory)
            restore_parts(self._parts(), parts)

    def closed(self, impressions: Run, click_queues: Sequence[PartitionQueue]) -> Run:
        """Reads the clicks that these impressions could have, and gives the first ones whose windows have closed."""
        if impressions.starved:
            return impressions
        self._listen(click_queues)
        if not len(impressions):
            return impressions
        if not self._ids.look_past(impressions):
            return replace(impressions, starved=True)
        clock = np.maximum(impressions.clock, self._memory.reached)
        start = clock.item(np.searchsorted(clock, clock[(len(clock) - 1) // 2] - FAR_SECONDS))
        closing = clock + self.settings.window_seconds
        self._memory.needed_until = closing.item(-1) + self._slack

        while not self._has_read_past(self._memory.needed_until):
            if not any(len(queue) or not queue.at_end for queue in click_queues):
                break
            if (clicks := next_run(click_queues, _CLICKS_AT_ONCE)).starved:
                return replace(impressions, starved=True)
            if not len(clicks):
                break
            self._hold(clicks, impressions, start)
        else:
            self._is_overdue = False
            return impressions
        if self._delivery.highest == -math.inf:
            self._delivery.add(np.empty(0), np.empty(0, np.int64), len(click_queues), start)
        if (passed := self._delivery.reached - self._lateness) <= closing[-1]:
            passed = max(passed, self._last_word(impressions, start))
        count = int(np.searchsorted(closing, passed))
        self._is_overdue = count < len(impressions) and self._are_clicks_overdue(impressions, start)
        self._listen(click_queues)
        if not count and self._clicks.outcomes.counts["matched"] < _YOUNG_CLICKS:
            self._foreseen = self._clicks.foresee(*self._ids.waiting())
        return impressions.first(count)

    def label(self, run: Run, events: Batch) -> Batch:
        """The events that were taken for a closed run, without those whose outcome cannot be known."""
        assert events.join_ids is not None
        memory, keys = self._memory, self._ids.take_keys(run)
        if memory.clicks_begin is None:
            memory.clicks_begin = self._late_begin(np.sort(run.times).item((len(run) - 1) // 2))
        places = np.where(run.times < memory.reached - FAR_SECONDS, memory.reached, run.times)
        is_reused = self._ids.are_reused(keys)
        if places[0] <= memory.as_written_until + self._slack:
            keys = self._with_keys_as_written(keys, events.join_ids)
        if is_reused.any():
            self._reused.update(events.join_ids[is_reused].tolist())
            memory.reused_impressions += int(is_reused.sum())
            self._clicks.placeholders.note_left_out(keys[is_reused].tolist(), float(places[is_reused].max()))
            events, keys = events[~is_reused], keys[~is_reused]
        labels = self._clicks.label(keys, events.times, places[~is_reused], self._delivery.highest)
        memory.unclicked = 0 if labels.any() else memory.unclicked + len(run)
        self._move_on(run)
        if sum(self._clicks.outcomes.counts.values()) < _YOUNG_CLICKS:
            self._foreseen = self._clicks.foresee(*self._ids.waiting(), _NEXT_CLICKS)
        events, is_known = replace(events, labels=labels), places[~is_reused] >= memory.clicks_begin
        if len(events) and is_known.all():  # from now on, even if older ones come
            memory.clicks_begin = -math.inf
        return events if is_known.all() else events[is_known]

    def finish(self) -> None:
        """At the end of a finite log, a short one is judged on the clicks that its impressions have reached."""
        memory = self._memory
        if (until := memory.reached - self._disorder.seconds) > memory.told_from:
            self._clicks.tell(memory.told_from, until)
            memory.told_from = until

    def news(self) -> JoinNews:
        outcomes, (foreseen, offset), reused = self._clicks.outcomes, self._foreseen, self._reused
        self._foreseen, self._reused = (Verdicts(), None), Counter()
        lag = self.settings.window_seconds + self._slack + self._disorder.seconds
        offset = offset if foreseen.faulty else outcomes.offset_seconds
        placeholders = self._clicks.placeholders.take_found(), self._clicks.placeholder_share(self._memory.reached)
        verdicts = outcomes.take_verdicts()
        return JoinNews(self.settings.id, *verdicts, lag, foreseen, offset, reused, *placeholders, self._lateness)

    def stats(self) -> JoinStats:
        return replace(
            self._clicks.outcomes.stats(),
            waiting_clicks=self._clicks.waiting_until(self._memory.needed_until),
            clicks_silent=self._silent,
            reused_impressions=self._memory.reused_impressions,
            lateness_seconds=self._lateness,
        )

    def state(self) -> State:
        parts = {name: part.state() for name, part in self._parts().items()}
        return gather({"own": State(msgspec.structs.asdict(self._memory))} | parts)

    @property
    def _lateness(self) -> float:
        """Disorder shows at once, while a few late clicks count only when they prove to be no junk.

        A short wait costs little, so a single click is reason enough for it, above all in a young feed.
        """
        window, delivery, proven = self.settings.window_seconds, self._delivery, self._clicks.lateness
        short = max(min(4 * delivery.early_disorder, window), min(2 * proven.furthest, window / 2))
        return max(delivery.disorder.seconds, proven.seconds, short)

    def _parts(self) -> dict[str, Stateful]:
        return {
            "clicks": self._clicks,
            "delivery": self._delivery,
            "ids": self._ids,
            "clock": self._clock,
            "disorder": self._disorder,
        }

    def _has_read_past(self, until: float) -> bool:
        """A feed may turn out later than it has been so far, so a backlog is also read ahead by count."""
        if len(self._clicks) >= _MOST_HELD:
            return self._delivery.highest >= until and self._memory.unclicked < _MOST_UNCLICKED
        is_far_ahead = self._clicks.waiting >= _LEAST_WAITING and self._memory.unclicked < _MOST_UNCLICKED
        return is_far_ahead and self._delivery.reached - self._lateness >= until

    def _hold(self, run: Run, impressions: Run, start: float) -> None:
        clicks = run.take()
        assert clicks.join_ids is not None
        if len(self._clicks) >= _MOST_HELD and self._memory.unclicked >= _MOST_UNCLICKED:
            self._clicks.drop_after(start + FAR_SECONDS)
        if len(self._clicks) >= _MOST_HELD // 4 and max(map(len, impressions.queues)) > WITNESSES:
            self._clicks.expire(start - self._slack - self._disorder.seconds, math.inf)  # the topic begins long before
        behind = self._delivery.add(clicks.times, run.owners, len(run.queues), start)
        self._clicks.add(clicks.join_ids, clicks.times, behind, self._delivery.highest)
        self._memory.unclicked = 0

    def _last_word(self, impressions: Run, start: float) -> float:
        """A lone last click is all that a topic with next to no traffic has to go by.

        On any other, it is a closing word if it names no impression and lies past all their windows.
        """
        delivery, is_quiet = self._delivery, sum(map(len, impressions.queues)) < _FEW_IMPRESSIONS
        is_prompt = not (delivery.disorder.seconds or self._clicks.lateness.seconds or delivery.missed)
        if self._stop_at_end:
            leap, is_enough = FAR_SECONDS, is_quiet or delivery.is_sparse
        else:
            leap, is_enough = (LONG_LEAP_SECONDS, True) if is_quiet and is_prompt else (0.0, False)
        if (word := delivery.last_word(start, leap)) == -math.inf or is_enough:
            return word
        keys, times = self._ids.waiting()
        last = believed(np.sort(times)[-4 * WITNESSES :]) if len(times) else -math.inf
        is_closing = word > last + self.settings.window_seconds and self._clicks.is_nameless(word, keys)
        return word if is_closing else -math.inf

    def _late_begin(self, start: float) -> float:
        """The time of the first click, if that comes long after the first impressions, and not by a wrong clock."""
        window = self.settings.window_seconds
        times = self._clicks.first_times(WITNESSES, start - window)
        if len(times) < WITNESSES or times[0] - start <= window + _OVERDUE_GAPS * (times[-1] - times[0]) / WITNESSES:
            return -math.inf
        if self._clicks.foresee(*self._ids.waiting(), _YOUNG_CLICKS)[0].faulty:
            return -math.inf
        topic, begin = self.settings.clicks_topic, spell_time(times[0])
        log.warning('The clicks on "%s" begin only at %s. Earlier impressions are not learned', topic, begin)
        return times[0]

    def _move_on(self, run: Run) -> None:
        """Lets go of the clicks that the impressions have left behind."""
        memory, times = self._memory, run.times
        behind = memory.reached - times[times < memory.reached - self._slack / 2]
        self._disorder.add(behind, len(times), memory.reached)
        if (blocks := self._clock.add(times)) or len(times) < WITNESSES:
            now = self._clock.now
            assert now is not None
            memory.reached = min(now, np.sort(times).item((len(times) - 1) // 2))
            if blocks and memory.told_from == math.inf:
                memory.told_from = _all_begun(run.queues, memory.reached) + self.settings.window_seconds
            if self._clicks.earliest < (before := memory.reached - self._slack - self._disorder.seconds):
                self._clicks.expire(before, memory.told_from)

    def _with_keys_as_written(self, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
        upper = np.array([text.upper() for text in ids.tolist()], object)
        for spelling in (ids, upper):
            written = keys_as_written(spelling)
            is_held = self._clicks.knows(written) & ~self._clicks.knows(keys) & (id_keys(spelling) == keys)
            keys = np.where(is_held, written, keys)
        return keys

    def _are_clicks_overdue(self, impressions: Run, start: float) -> bool:
        latest = believed(np.sort(np.concatenate([queue.events.times[-WITNESSES:] for queue in impressions.queues])))
        usual = max(self.settings.silence_seconds, _OVERDUE_GAPS * self._delivery.pace) + self._lateness
        return latest > max(self._delivery.reached, start) + usual

    def _listen(self, queues: Sequence[PartitionQueue]) -> None:
        """Only the log and the status depend on this."""
        topic, missed = self.settings.clicks_topic, self._delivery.missed
        awaited = [queue for number, queue in enumerate(queues) if number in missed or not missed]
        if any(len(queue) or not queue.at_end or queue.blocked for queue in awaited):
            self._heard_at = time.monotonic()
        is_overdue = self._is_overdue and not any(queue.blocked for queue in awaited)
        silent = is_overdue or time.monotonic() - self._heard_at > self.settings.silence_seconds
        if silent and not self._silent:
            log.warning(
                'No click on %s"%s" for %g s ([join] silence_seconds). Impressions wait until clicks come',
                f"partition {', '.join(map(str, missed))} of " if missed else "",
                topic,
                self.settings.silence_seconds,
            )
        elif self._silent and not silent:
            log.info('Clicks are arriving on "%s" again', topic)
        self._silent = silent


def _all_begun(queues: Sequence[PartitionQueue], start: float) -> float:
    """When the last partition begins. Retention cuts each at a time of its own."""
    heads = [np.sort(queue.events.times[:WITNESSES]) for queue in queues if len(queue) >= WITNESSES]
    firsts = [head.item(WITNESSES // 4) for head in heads]
    return max([start, *(first for first in firsts if first < start + FAR_SECONDS)])
