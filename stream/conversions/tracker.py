"""Follows the clicks and their conversions in turns: matches them, has the feed watched, and teaches what is known.

All goes by event time and counts, so a resume changes nothing.
"""

import logging
import math

import msgspec
import numpy as np
from msgspec import Struct

from onnstream.model.batch import Batch
from onnstream.model.conversions.learner import ConversionLearner
from onnstream.model.conversions.slots import slots_of
from onnstream.model.conversions.weights import SPANS, span_ends
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State, Stateful, gather, restore_parts, scatter
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.validation.slices import Slices
from onnstream.stream.clock import WITNESSES, EventClock
from onnstream.stream.conversions.guard.gate import ConversionGate
from onnstream.stream.conversions.guard.watch import FeedWatch
from onnstream.stream.conversions.lateness import LONGEST_SECONDS, Lateness
from onnstream.stream.conversions.matching import (
    EARLY,
    EARLY_SECONDS,
    IMPOSSIBLE,
    REPEATED,
    SAMPLED_OUT,
    WAIT_SECONDS,
    Matcher,
    Settled,
)
from onnstream.stream.conversions.outages import Outages
from onnstream.stream.conversions.teaching import Teacher
from onnstream.stream.conversions.timeline import Timeline
from onnstream.stream.conversions.waiting import FRESH, ClickBlock, WaitingClicks, is_sampled
from onnstream.stream.ids import id_keys
from onnstream.stream.settings import GuardSettings, TrackingSettings
from onnstream.stream.source import ConversionNews, Conversions
from onnstream.stream.status import ConversionStatus, ConversionTotals
from onnstream.stream.warnings import Moment, Warnings

log = logging.getLogger(__name__)

# A turn costs milliseconds however little is new, so it waits for so many clicks, or so many first spans of event time.
_TURN_CLICKS, _TURN_SPANS = 1024, 4
# A sorted backlog doesn't show whether its feed comes once a day. One that is read in so many steps does not.
_LIVE_MOVES, _DAILY_SECONDS = 50, 30 * 3600.0
_MISSED_SHARE = 0.05  # of the waiting clicks. Where more are removed, their conversions would seem to be lost


class _Standpoint(Struct):
    has_ids: bool | None = None  # or else the clicks are rows of files, which are known by their numbers
    rows_read: int = 0
    events_read: int = 0
    now: float | None = None  # by the events' clock
    began: float = math.inf
    feed_moves: int = 0  # how often the feed was read further
    feed_time: float = -math.inf  # these two as in the latest news
    given_until: float = math.inf
    last_turn: float = 0.0
    new_clicks: int = 0  # since then
    learned_until: float = -math.inf
    as_written_until: float = -math.inf  # up to then, conversions may wait that have only their keys as written


class ConversionTracker:
    def __init__(
        self,
        learner: ConversionLearner,
        features: FeatureSettings,
        settings: TrackingSettings,
        guard: GuardSettings,
        clock: EventClock,
        warnings: Warnings,
        slices: Slices,
    ) -> None:
        self.learner, self.window, self.slices = learner, learner.settings.window_seconds, slices
        self._clock, self._span_ends, self._at = clock, span_ends(self.window), _Standpoint()
        self._waiting, self._lateness = WaitingClicks(settings.memory_mb), Lateness()
        self._matcher = Matcher(self._waiting, self._span_ends)
        self._outages = Outages(settings.silence_seconds, self.window)
        self._click_times, self._conversion_times, self._outcomes = Timeline(), Timeline(), Timeline()
        self._watch = FeedWatch(learner, features, self._outages, warnings, guard.hold_on)
        self._teacher = Teacher(learner, self._span_ends, self._waiting, self._outages, slices)
        self._gate = ConversionGate(self._teacher.measures, guard.max_miscalibration)
        self._states_silence = "silence_seconds" in settings.model_fields_set
        self.on_matured = self._teacher.on_matured

    def follow(self, batch: Batch, news: ConversionNews | None, is_trusted: np.ndarray, events_read: int) -> None:
        """Takes in the batch's clicks with their scores, and then learns what has become known by its time."""
        at = self._at
        self._note_source(has_ids=news is not None)
        before, at.now, at.events_read = at.now, self._clock.now if len(batch) else at.now, events_read
        if news:
            self._take_news(news, before)
        if len(batch) and at.now is not None:
            self._watch.spell_suspect(batch)
            self._take_clicks(batch, is_trusted, at.now if before is None else min(before, at.now))
        passed = abs((at.now or 0.0) - at.last_turn) / self._span_ends[0]
        is_due = at.new_clicks >= _TURN_CLICKS or passed >= _TURN_SPANS
        is_due &= events_read >= WITNESSES  # the first few events may all be strays
        has_paused = news is not None and news.given_until == math.inf and bool(self._matcher.new or at.new_clicks)
        if is_due or has_paused or self._watch.is_just_accepted:
            self.take_turn()

    def finish(self) -> None:
        self.take_turn()

    def take_turn(self) -> None:
        at = self._at
        if (now := at.now) is None or (highest := self._clock.highest) is None:
            return
        at.new_clicks, at.last_turn, at.began = 0, now, min(at.began, now)
        at.as_written_until = min(at.as_written_until, now + 2 * WAIT_SECONDS)
        moment, strays_from = Moment(at.events_read, highest), highest + self.window + EARLY_SECONDS
        for block in self._waiting.blocks:
            if block.fresh:
                self._look_at_fresh(block, now, strays_from, moment)
        settled = self._matcher.match(now)
        for block in self._waiting.blocks:
            block.fresh = 0
        self._note_settled(settled, now, strays_from, moment)

        known_until = self._known_until(now)
        self._outages.forget_after(strays_from)
        may_be_daily = at.has_ids and at.feed_moves < _LIVE_MOVES and not self._states_silence
        self._outages.patience_seconds = _DAILY_SECONDS - self._lateness.seconds if may_be_daily else 0.0
        self._outages.note(
            *self._click_times.take(known_until), self._conversion_times.take(known_until)[0], known_until
        )
        # On a grid, so that the watch has seen each span before it is taught.
        heard, step = self._outages.heard_until, float(self._span_ends[0])
        until = -math.inf if heard is None else min(known_until, heard) // step * step
        outcomes = self._outcomes.take(min(now - WAIT_SECONDS, known_until if self._lateness.is_known else math.inf))
        self._watch.look(outcomes, until, self._waiting.lowest_share, moment)
        if (teachable := self._watch.teachable_until) == math.inf:
            for converted in settled.converted:
                self._teacher.teach_overdue(converted)
        if (until := min(until, teachable)) > -math.inf:
            self._teacher.close_spans(until, strays_from)
            self._outages.forget_before(until)
            at.learned_until = until if at.learned_until > strays_from else max(at.learned_until, until)
            self._gate.update()

    def forget(self, values: ForgottenValues) -> None:
        waiting = self._waiting.count()
        if self._waiting.remove_those_with(values) > _MISSED_SHARE * waiting:
            self._watch.start_anew()
        self._watch.forget(values)
        self.slices.forget(values)

    def objection(self) -> str | None:
        """Why `cvr` is not fit to bid on, if so. It is asked before each export."""
        self._gate.is_finite &= self.learner.is_finite()
        return self._gate.objection(self._matcher.outcomes, self._matcher.waiting)

    def totals(self) -> ConversionTotals:
        expected, observed, _ = self._teacher.measures.so_far()
        return ConversionTotals(dict(self._matcher.outcomes), self._teacher.measures.matured()[0], expected, observed)

    def status(self) -> ConversionStatus:
        at, measures = self._at, self._teacher.measures
        return ConversionStatus(
            window_seconds=self.window,
            waiting_clicks=self._waiting.count(),
            waiting_bytes=self._waiting.bytes,
            waiting_conversions=self._matcher.waiting if at.has_ids else 0,
            sampled_share=self._waiting.lowest_share,
            is_silent=self._outages.is_silent,
            recent=measures.matured()[1],
            calibration_so_far=measures.so_far()[2],
            rates_by_delay=list(zip(self._span_ends.tolist(), measures.rates_by_delay(), strict=False)),
            unfit_because=self._gate.objection(self._matcher.outcomes, self._matcher.waiting),
            held_by=self._watch.held_by(),
            lateness_seconds=self._lateness.seconds if at.has_ids else 0.0,
            learned_until=at.learned_until if at.learned_until > -math.inf else None,
        )

    def state(self) -> State:
        own = State(msgspec.to_builtins(self._at))
        return gather({"own": own} | {name: part.state() for name, part in self._parts().items()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        self._at = msgspec.convert(saved["own"].values, _Standpoint)
        restore_parts(self._parts(), saved)

    def _parts(self) -> dict[str, Stateful]:
        return {
            "waiting": self._waiting,
            "matcher": self._matcher,
            "lateness": self._lateness,
            "click_times": self._click_times,
            "conversion_times": self._conversion_times,
            "outcomes": self._outcomes,
            "outages": self._outages,
            "watch": self._watch,
            "measures": self._teacher.measures,
            "gate": self._gate,
            **self.slices.parts(),
        }

    def _note_source(self, *, has_ids: bool) -> None:
        """A topic's conversions can't name a file's rows, nor the other way round. They would all seem to be lost."""
        if self._at.has_ids is not None and self._at.has_ids != has_ids:
            log.info(
                "The %s clicks that waited are let go, as this source can't name them", f"{self._waiting.count():,}"
            )
            self._waiting.clear()
            self._matcher.clear()
            for timeline in (self._click_times, self._conversion_times, self._outcomes):
                timeline.take(math.inf)
            self._outages.start_anew()
            self._watch.start_anew()
        self._at.has_ids = has_ids

    def _take_news(self, news: ConversionNews, reached: float | None) -> None:
        """`reached` is the events' time before this batch. None of these was delivered any sooner."""
        at, conversions = self._at, news.conversions
        at.feed_moves += news.feed_time != at.feed_time
        at.feed_time, at.given_until = news.feed_time, news.given_until
        if news.macros and (is_macro := np.isin(conversions.keys, np.array([*news.macros], np.uint64))).any():
            keys, moment = conversions.keys[is_macro], Moment(at.events_read, at.now)
            self._watch.reuse.add_repeated(keys, moment)
            self._watch.reuse.name_reused([news.macros[key] for key in keys.tolist()], keys, moment)
        if len(conversions.keys):
            self._matcher.new.append(conversions._replace(delivered=conversions.delivered.clip(reached or 0.0)))

    def _take_clicks(self, batch: Batch, is_trusted: np.ndarray, reached: float) -> None:
        at, is_click = self._at, (batch.labels > 0) & ~np.isnan(batch.times)
        if batch.conversion_ids is not None:
            rows = np.flatnonzero(is_click & (batch.conversion_ids != ""))
            keys = id_keys(ids := batch.conversion_ids[rows])
            self._watch.reuse.count_clicks(len(keys))
            self._watch.reuse.name_reused(ids.tolist(), keys, Moment(at.events_read, at.now))
            if reached <= at.as_written_until:
                self._matcher.respell(ids, keys)
        else:
            assert batch.converted_at is not None
            rows, at.rows_read = np.flatnonzero(is_click), at.rows_read + len(batch)
            keys, times = _numbered(at.rows_read - len(batch) + rows), batch.converted_at[rows]
            if (has_one := ~np.isnan(times)).any():
                self._matcher.new.append(Conversions(keys, keys, times, times).pick(has_one))
        if len(rows):
            clicks, at.new_clicks = batch[rows], at.new_clicks + len(rows)
            # The conversions of one that is dated far back would all seem to come too late.
            is_learned = is_trusted[rows] & (clicks.times >= reached - self.window - EARLY_SECONDS)
            slots, columns = slots_of(clicks), {"ids": keys, "times": clicks.times, "weights": clicks.weights}
            tags = self.slices.tags_of(clicks.carried)
            self._waiting.add(slots, is_learned, tags, cvr=self.learner.score(slots), **columns)

    def _look_at_fresh(self, block: ClickBlock, now: float, strays_from: float, moment: Moment) -> None:
        """A conversion finds the first click that has its ID, so any other would be learned as one without."""
        fresh = np.arange(block.count - block.fresh, block.count)
        if self._at.has_ids:
            repeated = fresh[block.find(block.ids[fresh])[1] != fresh]
            self._watch.reuse.add_repeated(block.ids[repeated], moment)
            block.ignore(repeated)
        block.ignore(fresh[block.closed[fresh] == SPANS])
        if len(fresh := fresh[block.watched[fresh] == FRESH]):
            chances = self._watch.expect(block, fresh, now, self._at.learned_until)
            is_timely = (times := block.times[fresh]) <= strays_from
            self._click_times.add(times[is_timely], chances[is_timely] if self._gate.is_grown else 1.0)

    def _note_settled(self, settled: Settled, now: float, strays_from: float, moment: Moment) -> None:
        conversions, outcomes, clicked, converted = settled
        for each in converted:
            self._watch.observe(each)
        is_first = (outcomes != REPEATED) & ~np.isnan(clicked)
        delays = conversions.times - clicked
        self._watch.offsets.add(clicked[is_first], delays[is_first], outcomes[is_first] <= EARLY, moment)
        fitting = conversions.pick((outcomes <= EARLY) & (conversions.times <= strays_from + self.window))
        self._conversion_times.add(fitting.times)
        self._lateness.add(fitting.delivered - fitting.times, now)
        if self._at.has_ids:
            self._outages.note_delivered(fitting.times)
            is_judged = is_sampled(conversions.keys, self._waiting.lowest_share) & (outcomes != SAMPLED_OUT)
            is_judged &= ~np.isnan(clicked) | (conversions.times >= self._at.began)  # a topic may reach further back
            is_stray = (outcomes == IMPOSSIBLE) | (conversions.times < now - LONGEST_SECONDS)
            times = np.where(is_stray, now, np.minimum(conversions.times, now))
            self._outcomes.add(times[is_judged], outcomes[is_judged])

    def _known_until(self, now: float) -> float:
        """Up to when all conversions have been delivered. It passes the events' time only while they pause."""
        at = self._at
        if not at.has_ids:
            return now
        delivered = max(now, at.feed_time) - self._lateness.seconds
        return delivered if at.given_until == math.inf else min(delivered, now, at.given_until)


def _numbered(rows: np.ndarray) -> np.ndarray:
    """Keys for rows' numbers: all different, and spread evenly."""
    mixed = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
