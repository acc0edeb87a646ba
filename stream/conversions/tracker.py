"""Matches conversions to their clicks, and teaches the model each span of a click's window once it has closed.

No label is ever wrong, so none needs correcting. All goes by event time and counts, so a resume changes nothing.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import get_args

import numpy as np

from model.batch import Batch, runs
from model.conversions.learner import SPANS, ConversionLearner, Lessons, span_ends
from model.conversions.slots import Slots, slots_of
from model.state import State, Stateful, gather, scatter
from stream.clock import EventClock
from stream.conversions.measures import Measures
from stream.conversions.outages import Outages
from stream.conversions.waiting import NOT_CONVERTED, ClickBlock, WaitingClicks, is_sampled
from stream.ids import id_keys
from stream.settings import GuardSettings, TrackingSettings
from stream.source import ConversionNews
from stream.status import ConversionOutcome, ConversionStatus, ConversionTotals
from stream.warnings import Warnings

log = logging.getLogger(__name__)

# A turn has a fixed cost, so it waits for one of these: so many new clicks, and so many first spans of event time.
_TURNS = ((256, 0), (32, 0.5), (0, 4))
_EARLY_SECONDS = 3600.0  # how long after its own time a conversion waits for its click
_MOST_UNMATCHED = 1 << 18
_LESSONS_AT_ONCE = 4096
_LATEST = 0.9  # the quantile of a batch's times that moves the clock, since a few may be strays


class ConversionTracker:
    def __init__(
        self,
        learner: ConversionLearner,
        settings: TrackingSettings,
        guard: GuardSettings,
        clock: EventClock,
        warnings: Warnings,
    ) -> None:
        memory_mb, silence_seconds = settings.memory_mb, settings.silence_seconds
        self.learner = learner
        # Gets the clicks whose window has closed: their times, outcomes and weights, and their scores at the click.
        self.on_matured: list[Callable[[Batch, np.ndarray], None]] = []
        self.window = learner.settings.window_seconds
        self._bounds = np.r_[0, span_ends(self.window), np.inf]
        self._waiting, self._measures = WaitingClicks(memory_mb), Measures()
        self._outages = Outages(silence_seconds, self.window)
        self._outcomes: Counter[str] = Counter(dict.fromkeys(get_args(ConversionOutcome), 0))
        self._clock = self._last_turn = 0.0
        self._rows_read = 0  # from files, whose rows are known by their numbers
        self._has_ids: bool | None = None
        # Since the last turn: the clicks' times, and the conversions. A file's stay here until their time has come.
        self._new: dict[str, list[np.ndarray]] = {"clicks": [np.empty(0)], "keys": [_NO_KEYS], "times": [np.empty(0)]}
        self._new_clicks = 0
        self._unmatched = _NO_KEYS, np.empty(0)

    def follow(self, batch: Batch, news: ConversionNews | None, is_trusted: np.ndarray, events_read: int) -> None:
        """Takes in the batch's trusted clicks with their scores, and then learns what has become known by its time."""
        self._note_source(has_ids=news is not None)
        if news:
            keys, times = news.conversions.keys, news.conversions.times
        else:
            assert batch.converted_at is not None
            rows = np.flatnonzero(~np.isnan(batch.converted_at))
            keys, times = _numbered(self._rows_read + rows), batch.converted_at[rows]
        if len(keys):
            self._new["keys"].append(keys)
            self._new["times"].append(times)
        if len(batch):
            self._take_clicks(batch, is_trusted)
            self._rows_read += len(batch) * (news is None)
        passed = (self._clock - self._last_turn) / self._bounds[1]
        is_due = any(self._new_clicks >= clicks and passed >= spans for clicks, spans in _TURNS)
        if is_due or (len(keys) and not len(batch)):  # or the events have paused, and conversions go on
            self.take_turn()

    def finish(self) -> None:
        self.take_turn()

    def objection(self) -> str | None:
        """Why `cvr` is not fit to bid on, if so."""
        return None if self._measures.so_far()[1] >= 100 else "it has learned too few conversions"

    def take_turn(self) -> None:
        clicks, keys, times = map(np.concatenate, self._new.values())
        has_come = times <= (math.inf if self._has_ids else self._clock)
        self._new = {"clicks": [clicks[:0]], "keys": [keys[~has_come]], "times": [times[~has_come]]}
        self._new_clicks, self._last_turn = 0, self._clock
        self._outages.note(clicks, times[has_come], self._clock)
        self._match(keys[has_come], times[has_come], len(clicks))
        if (heard := self._outages.heard_until) is not None:
            until = min(self._clock, heard)
            for block in list(self._waiting.due(until)):
                self._close_spans(block, until)
            self._outages.forget_before(until)

    def totals(self) -> ConversionTotals:
        expected, observed, _ = self._measures.so_far()
        return ConversionTotals(dict(self._outcomes), self._measures.matured()[0], expected, observed)

    def status(self) -> ConversionStatus:
        return ConversionStatus(
            window_seconds=self.window,
            waiting_clicks=self._waiting.count(),
            waiting_bytes=self._waiting.bytes,
            waiting_conversions=len(self._unmatched[0]) + sum(map(len, self._new["keys"])) * bool(self._has_ids),
            sampled_share=self._waiting.lowest_share,
            is_silent=self._outages.is_silent,
            unfit_because=self.objection(),
            recent=self._measures.matured()[1],
            calibration_so_far=self._measures.so_far()[2],
            rates_by_delay=list(zip(self._bounds[1:].tolist(), self._measures.rates_by_delay(), strict=False)),
        )

    def state(self) -> State:
        values = {name: getattr(self, f"_{name}") for name in _VALUES} | {"outcomes": dict(self._outcomes)}
        arrays = {name: np.concatenate(pieces) for name, pieces in self._new.items()}
        arrays |= dict(zip(("unmatched_keys", "unmatched_times"), self._unmatched, strict=True))
        return gather({"own": State(values, arrays)} | {name: part.state() for name, part in self._parts().items()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        for name, part in self._parts().items():
            part.restore(saved[name])
        values, arrays = saved["own"].values, saved["own"].arrays
        vars(self).update({f"_{name}": values[name] for name in _VALUES})
        self._outcomes = Counter(values["outcomes"])
        self._new = {name: [arrays[name].copy()] for name in self._new}
        self._unmatched = arrays["unmatched_keys"].copy(), arrays["unmatched_times"].copy()

    def _parts(self) -> dict[str, Stateful]:
        return {"waiting": self._waiting, "outages": self._outages, "measures": self._measures}

    def _note_source(self, *, has_ids: bool) -> None:
        """A topic's conversions can't name a file's rows, nor the other way round. They would all seem to be lost."""
        if self._has_ids is not None and self._has_ids != has_ids:
            log.info(
                "The %s clicks that waited are let go, as this source can't name them", f"{self._waiting.count():,}"
            )
            self._waiting.clear()
            self._new = {name: [pieces[0][:0]] for name, pieces in self._new.items()}
            self._outages.start_anew()
        self._has_ids = has_ids

    def _take_clicks(self, batch: Batch, is_trusted: np.ndarray) -> None:
        if len(known := np.sort(batch.times[~np.isnan(batch.times)])):
            self._clock = max(self._clock, float(known[int(_LATEST * len(known))]))
        if not len(
            rows := np.flatnonzero(is_trusted & (batch.labels > 0) & (batch.times <= self._clock + self.window))
        ):
            return
        if batch.conversion_ids is not None:
            rows = rows[batch.conversion_ids[rows] != ""]
        clicks = batch[rows]
        ids = _numbered(self._rows_read + rows) if batch.conversion_ids is None else id_keys(batch.conversion_ids[rows])
        slots = slots_of(clicks)
        self._waiting.add(slots, ids=ids, times=clicks.times, weights=clicks.weights, cvr=self.learner.score(slots))
        self._new["clicks"].append(clicks.times)
        self._new_clicks += len(rows)

    def _match(self, keys: np.ndarray, times: np.ndarray, new_clicks: int) -> None:
        """New conversions are looked for among all the clicks, and those that found none before among the new."""
        older = self._unmatched
        for block in reversed(self._waiting.blocks):
            if block.count and len(keys):
                keys, times = self._match_in(block, keys, times)
            if block.count and len(older[0]) and new_clicks > 0:
                older = self._match_in(block, *older)
            new_clicks -= block.count
        keys, times = np.concatenate([older[0], keys]), np.concatenate([older[1], times])
        stays = times >= self._clock - _EARLY_SECONDS
        stays[:-_MOST_UNMATCHED] = False
        sampled = np.count_nonzero(is_sampled(keys[~stays], self._waiting.lowest_share))
        self._outcomes.update(unmatched=int(sampled), sampled_out=int(np.count_nonzero(~stays) - sampled))
        self._unmatched = keys[stays], times[stays]

    def _match_in(self, block: ClickBlock, keys: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns those that are not its own."""
        found, places = block.find(keys)
        if not len(found):
            return keys, times
        places, firsts = np.unique(places, return_index=True)
        is_first = block.converted_in[places] == NOT_CONVERTED
        places, delays = places[is_first], times[found[firsts[is_first]]] - block.times[places[is_first]]
        # One that is delivered after its span has closed counts in the open one, so that the total stays right.
        spans = np.maximum(np.searchsorted(self._bounds[1:], delays), block.closed[places])
        block.converted_in[places] = spans
        late, early = int((spans == SPANS).sum()), int(((delays < 0) & (spans < SPANS)).sum())
        counts = {
            "matched": len(places) - late - early,
            "early": early,
            "late": late,
            "repeated": len(found) - len(places),
        }
        self._outcomes.update(counts)
        return np.delete(keys, found), np.delete(times, found)

    def _close_spans(self, block: ClickBlock, until: float) -> None:
        times, closed = block.times[: block.count], block.closed[: block.count]
        moved = np.flatnonzero(times + self._bounds[1:][closed] <= until)
        before = closed[moved].astype(np.int64)
        after = np.count_nonzero(times[moved, None] + self._bounds[1:] <= until, axis=1)
        closed[moved] = after
        block.next_due = float((times + self._bounds[1:][closed]).min())

        counts = np.maximum(np.minimum(after, block.converted_in[moved].astype(np.int64) + 1) - before, 0)
        clicks, spans = moved.repeat(counts), runs(before, counts)
        is_lost = self._outages.overlaps(times[clicks] + self._bounds[spans], times[clicks] + self._bounds[spans + 1])
        # Mixed, or a feed that comes in bursts would have the model end on the first spans of the newest clicks.
        kept = np.random.default_rng(len(clicks)).permutation(np.flatnonzero(~is_lost))
        clicks, spans = clicks[kept], spans[kept]
        for start in range(0, len(clicks), _LESSONS_AT_ONCE):
            self._teach(block, clicks[start : start + _LESSONS_AT_ONCE], spans[start : start + _LESSONS_AT_ONCE])

        if len(matured := moved[after == SPANS]):
            # Also those that converted before an outage are left out, or the rate would seem higher than it is.
            matured = matured[~self._outages.overlaps(times[matured], times[matured] + self.window)]
            outcomes = block.cvr[matured], block.converted_in[matured] < SPANS, block.weights[matured] / block.share
            self._measures.note_matured(*outcomes)
            for listener in self.on_matured if len(matured) else ():
                listener(Batch.of_outcomes(times[matured], *outcomes[1:]), outcomes[0])
        if block.next_due == math.inf:
            self._waiting.finish(block)

    def _teach(self, block: ClickBlock, clicks: np.ndarray, spans: np.ndarray) -> None:
        converted, weights = block.converted_in[clicks] == spans, block.weights[clicks]
        chances = self.learner.learn(Lessons(Slots(block.keys[clicks], block.plain), spans, converted, weights))
        self._measures.note_spans(spans, converted, chances, weights / block.share)


_NO_KEYS = np.empty(0, np.uint64)
_VALUES = ("clock", "last_turn", "rows_read", "has_ids", "new_clicks")


def _numbered(rows: np.ndarray) -> np.ndarray:
    """Keys for rows' numbers: all different, and spread evenly."""
    mixed = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
