"""Warns when the same traffic suddenly clicks much more or less: all of it, or one large value of a field.

It finds smaller shifts than `leaps.py`, from far more clicks. Counts raise a doubt when the odds of a click have moved
further than the stream's own swings. What the mix of the traffic doesn't explain of that move is the shift.
"""

import json

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.common import COMMON_VALUES, CommonValues
from onnstream.stream.guard.kept import KeptEvents, has_value, shares_to_keep
from onnstream.stream.guard.mix import Mix
from onnstream.stream.guard.moves import LARGE_SHARE, find_moves
from onnstream.stream.guard.odds import CLICKS, EVENTS, added, counts_of, log_odds, rarer, rate_of
from onnstream.stream.guard.shifts import LEAST_SHIFT, Shifts
from onnstream.stream.guard.spellings import Spellings, Value
from onnstream.stream.guard.stretches import (
    CALM_LOOKS,
    FIRST_LOOK,
    KEPT,
    RECENT,
    REFERENCE,
    Swings,
    onset,
    pushed,
    since_change,
)
from onnstream.stream.warnings import Moment, Standing, Warnings

# A young model's stretches are short, so that it is watched soon. They grow to a share of all that it has read.
_FIRST_CLICKS, _STRETCH_CLICKS, _SHARE_OF_LIFE = 80, 300, 1 / 12
_KEPT_CLICKS, _KEPT_OTHERS = 150, 400  # of a stretch
_LONGEST = 1_000_000  # events in a stretch
_LEAST_SEGMENT_SHIFT = 1.1  # in log odds
_OVER_SWINGS = 1.3
_OVER_RESTLESSNESS = 6.0  # where the whole stream's rate is restless, that of its parts is far more so
_STANDARD_ERRORS = 6.0
_VALUE_DEVIATIONS = 2.0  # at 1.5 a new ad that wins the traffic can raise a hold; at 2.5 lost clicks are missed


class RateWatch:
    def __init__(self, features: FeatureSettings, warnings: Warnings, shifts: Shifts, mix: Mix) -> None:
        self._fields, self._warnings, self._shifts, self._mix = features.fields, warnings, shifts, mix
        self._kept, self._spellings = KeptEvents(), Spellings(features)
        self._lifetime_clicks = 0.0
        self._swings = Swings(1 + len(self._fields))  # of all the traffic, and of each field's large values
        self._common = CommonValues(len(self._fields))
        self._total = [0.0] * 4  # of the stretch in hand
        self._take_totals(np.zeros((0, 4)))
        self._bounds: list[Moment] = []
        self._restlessness = 0.0  # the usual range of the log odds in a reference

    @property
    def stretch_events(self) -> int:
        """So many bring a stretch's clicks."""
        total = self._usual()
        return int(min(self._stretch_clicks * (total[EVENTS] + 2) / (rarer(total) + 1), _LONGEST))

    @property
    def _stretch_clicks(self) -> float:
        return min(max(_SHARE_OF_LIFE * self._lifetime_clicks, _FIRST_CLICKS), _STRETCH_CLICKS)

    @property
    def is_young(self) -> bool:
        return len(self._totals) < FIRST_LOOK

    def add(self, batch: Batch, before: Moment, now: Moment) -> None:
        # Neither the time before the first click nor a fault that has ended is a reference.
        if not self._usual()[CLICKS] or self._shifts.ended_since(self._bounds[0].events):
            self.start_anew()
        self._bounds = self._bounds or [before]
        self._common.add(batch)
        self._total = added(self._total, counts_of(batch))
        length = self.stretch_events
        shares = shares_to_keep(self._usual(), length, _KEPT_CLICKS, _KEPT_OTHERS)
        self._kept.add(batch, now.events - len(batch), shares)
        if self._total[EVENTS] + len(batch) / 2 >= length or rarer(self._total) >= 2 * self._stretch_clicks:
            large = self._end_stretch(batch, now)
            self._look_for_recoveries(now)
            if not self.is_young:
                self._look_for_shifts(large, now)

    def start_anew(self) -> None:
        """Forgets the traffic so far, so that an accepted change raises no second warning."""
        self._bounds, self._kept, self._lifetime_clicks, self._total = [], KeptEvents(), 0.0, [0.0] * 4
        self._take_totals(self._totals[:0])
        self._common.start_anew()

    def forget(self, values: ForgottenValues) -> None:
        self._common.forget(values.among(self._common.held))
        self._spellings.forget(values)
        self._kept.forget(values)

    def state(self) -> State:
        arrays = {"total": np.array(self._total), "totals": self._totals.copy(), "swings": self._swings.moves.copy()}
        kept = self._kept.state()
        values = {
            "bounds": msgspec.to_builtins(self._bounds),
            "restlessness": self._restlessness,
            "lifetime_clicks": self._lifetime_clicks,
            "spellings": [[*value, text] for value, text in self._spellings.known().items()],
        }
        return State(kept.values | values, self._common.arrays() | arrays | kept.arrays)

    def restore(self, state: State) -> None:
        self._common.restore(state.arrays)
        self._total, self._swings.moves = state.arrays["total"].tolist(), state.arrays["swings"].copy()
        self._take_totals(state.arrays["totals"].copy())
        self._bounds = msgspec.convert(state.values["bounds"], list[Moment])
        self._restlessness = state.values["restlessness"]
        self._lifetime_clicks = state.values["lifetime_clicks"]
        self._spellings.restore({(field, key): text for field, key, text in state.values["spellings"]})
        self._kept.restore(state)

    def _take_totals(self, totals: np.ndarray) -> None:
        self._totals = totals  # of the stretches that have ended
        self._all_ended: list[float] = totals.sum(0).tolist()

    def _usual(self) -> list[float]:
        return self._all_ended if len(self._totals) else self._total

    def _end_stretch(self, latest: Batch, now: Moment) -> np.ndarray:
        """Gives the places of its large values."""
        self._take_totals(pushed(self._totals, np.array(self._total)))
        self._bounds = [*self._bounds[-len(self._totals) :], now]
        large = self._common.end_stretch(LARGE_SHARE * 2 / 3 * self._total[EVENTS])
        self._spellings.look_for(large // COMMON_VALUES, self._common.held.take(large), latest)
        self._kept.end_stretch()
        self._kept.keep(slice(-KEPT, None))
        self._lifetime_clicks += rarer(self._total)
        self._total = [0.0] * 4
        return large

    def _look_for_recoveries(self, now: Moment) -> None:
        for standing in self._warnings.of("segment_shift"):
            own, total = self._recent_counts_of(standing), self._totals[RECENT].sum(0)
            shift = log_odds(own) - log_odds(total - own) - standing.before
            has_ended = own[EVENTS] < LARGE_SHARE / 6 * total[EVENTS]
            recovered = bool(has_ended or abs(shift) < 0.6 * _LEAST_SEGMENT_SHIFT)
            self._warnings.note(standing, now, recovered=recovered, calm_looks=CALM_LOOKS)

    def _recent_counts_of(self, standing: Standing) -> np.ndarray:
        return self._common.history_of(self._fields.index(standing.warning.field), standing.key)[RECENT].sum(0)

    def _look_for_shifts(self, large: np.ndarray, now: Moment) -> None:
        moves, usual, slots = np.zeros(1 + len(self._fields)), self._restlessness, np.array(self._common.slots)
        counts = self._common.counts.reshape(KEPT + 1, -1, 4)
        spread, shift, error, segments = find_moves(self._totals, counts, slots, large, moves)
        self._restlessness = usual + (min(spread, 1.5) - usual) / 64 if usual else min(spread, 1.5)
        is_explained = moves[1:].max() > _LEAST_SEGMENT_SHIFT and self._look_at_segments(large, segments, now)
        bound = max(LEAST_SHIFT, _OVER_SWINGS * self._swings.largest[0], _STANDARD_ERRORS * error)
        is_told = self._shifts.found_since(self._bounds[0].events)  # then the reference is from both sides of it
        if abs(shift) > bound and not (is_explained or is_told):
            left = abs(shift) - max(self._mix.excuses(*self._samples(), np.sign(shift), _VALUE_DEVIATIONS))
            if left > 0.8 * bound:
                before, after = self._totals[REFERENCE].sum(0), self._totals[RECENT].sum(0)
                began, rate = self._onset_and_rate(self._totals)
                is_told = self._shifts.report(before, after, shift, began, now, rate)
        self._swings.add(moves)
        told = self._warnings.of("segment_shift")
        if is_told or any(each.calm or each.raised.events > self._bounds[0].events for each in told):
            self._swings.forget_latest(slice(None))  # a fault and its end are no habit of the stream

    def _look_at_segments(self, large: np.ndarray, segments: np.ndarray, now: Moment) -> bool:
        """Says whether one value's shift is all that happened."""
        fields, keys = large // COMMON_VALUES, self._common.held.take(large)
        shift, rest_shift, apart, evidence = segments
        least = max(_LEAST_SEGMENT_SHIFT, _OVER_RESTLESSNESS * self._restlessness)
        bounds = np.maximum(_OVER_SWINGS * self._swings.largest[1 + fields], least)
        doubted = (apart > bounds) & (evidence > _STANDARD_ERRORS) & (abs(rest_shift) < np.minimum(abs(shift) / 3, 0.7))
        # Several values may describe the same events. The one with the most evidence is the cause.
        for value in sorted(np.flatnonzero(doubted), key=lambda value: -evidence[value])[:3]:
            field, key = int(fields[value]), int(keys[value])
            rivals = np.flatnonzero((apart > LEAST_SHIFT / 2) & (evidence > evidence[value]))
            causes = zip(fields[rivals].tolist(), keys[rivals].tolist(), strict=True)
            _, recent = samples = self._samples()
            # One that is part of a value with more evidence waits: the next look may show that this has moved too.
            is_part = any(_overlap(recent, (field, key), cause) > 0.9 for cause in causes)
            if not (is_part or self._is_told(field, key, recent)):
                mix = self._mix.foreseen(*(each[has_value(each, field, key)] for each in samples))
                if np.sign(shift[value]) * (shift[value] - mix) > 0.8 * bounds[value]:
                    self._warn_of_segment(field, key, now)
        return any(not each.calm for each in self._warnings.of("segment_shift")) and bool(
            (abs(rest_shift[doubted]) < LEAST_SHIFT / 2).any()
        )

    def _is_told(self, field: int, key: int, recent: Batch) -> bool:
        """Whether a warning stands for this value, or for one that has many of the same events."""
        for standing in self._warnings.of("segment_shift"):
            told = self._fields.index(standing.warning.field), standing.key
            is_same = told == (field, key)
            counts, total = self._recent_counts_of(standing), self._totals[RECENT].sum(0)
            has_relapsed = abs(log_odds(counts) - log_odds(total - counts) - standing.before) > _LEAST_SEGMENT_SHIFT
            if is_same and standing.calm and has_relapsed:
                return False
            if is_same or _overlap(recent, (field, key), told) > 0.4:
                return True
        return False

    def _warn_of_segment(self, field: int, key: int, now: Moment) -> None:
        name, value = self._fields[field], self._spellings.of(field, key)
        own = self._common.history_of(field, key)
        before = own[REFERENCE].sum(0)
        apart = log_odds(before) - log_odds(self._totals[REFERENCE].sum(0) - before)
        share = own[:, EVENTS].sum() / self._totals[:, EVENTS].sum()
        told = "one value" if value is None else json.dumps(value, ensure_ascii=False) if value else "no value"
        what, began = self._describe(
            f"Events with {told} in the field {json.dumps(name)} ({share:.0%} of all) click", own
        )
        self._warnings.add("segment_shift", what, began, now, apart, field=name, value=value, key=key)

    def _describe(self, subject: str, counts: np.ndarray) -> tuple[str, Moment]:
        before, (began, after) = rate_of(counts[REFERENCE].sum(0)), self._onset_and_rate(counts)
        way = "more" if after > before else "less"
        what = f"{subject} much {way}: {100 * after:.3g}%, against {100 * before:.3g}% before"
        return what, began

    def _onset_and_rate(self, counts: np.ndarray) -> tuple[Moment, float]:
        """When the change began, and the click rate since."""
        before, after = (rate_of(counts[part].sum(0)) for part in (REFERENCE, RECENT))
        levels = np.array([rate_of(stretch) for stretch in counts])
        since = counts[since_change(levels, before, after)].sum(0)
        return onset(self._bounds, levels, before, after), rate_of(since) if since[EVENTS] else after

    def _samples(self) -> tuple[Batch, Batch]:
        return self._kept.events(REFERENCE, self._totals), self._kept.events(RECENT, self._totals)


def _overlap(events: Batch, own: Value, other: Value) -> float:
    """The share of one value's events that have the other too."""
    weights = has_value(events, *own) * events.weights
    return float(weights[has_value(events, *other)].sum() / weights.sum()) if weights.any() else 0.0
