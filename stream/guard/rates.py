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
from onnstream.stream.guard.counting import COMMON_VALUES, blocks_of, count_common
from onnstream.stream.guard.kept import KeptEvents, has_value, shares_to_keep
from onnstream.stream.guard.mix import Mix
from onnstream.stream.guard.odds import CLICKS, EVENTS, counts_of, log_odds, rarer, rate_of
from onnstream.stream.guard.shifts import LEAST_SHIFT, Shifts
from onnstream.stream.guard.spellings import Spellings, Value
from onnstream.stream.guard.stretches import CALM_LOOKS, FIRST_LOOK, KEPT, RECENT, REFERENCE, Swings, onset, pushed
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
_LARGE_SHARE = 0.03  # of the events


class RateWatch:
    def __init__(self, features: FeatureSettings, warnings: Warnings, shifts: Shifts, mix: Mix) -> None:
        self._fields, self._warnings, self._shifts, self._mix = features.fields, warnings, shifts, mix
        self._kept, self._spellings = KeptEvents(), Spellings(features)
        self._lifetime_clicks = 0.0
        self._swings = Swings(1 + len(self._fields))  # of all the traffic, and of each field's large values
        shape = len(self._fields), COMMON_VALUES
        self._held, self._votes = np.zeros(shape, np.uint64), np.zeros(shape, np.int32)
        self._ages = np.zeros(shape, np.int32)  # the stretches that each value has held its place for
        self._total, self._counts = np.zeros(4), np.zeros((*shape, 4), np.float32)  # of the stretch in hand
        self._totals = self._total[None][:0]
        self._history: list[np.ndarray] = []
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
        labels, weights = batch.labels, batch.weights
        for fields, keys, events in blocks_of(batch):
            tables = self._held[fields], self._votes[fields], self._ages[fields], self._counts[fields]
            count_common(keys, labels[events], weights[events], *tables)
        self._total += counts_of(batch)
        length = self.stretch_events
        self._kept.add(batch, now.events, *shares_to_keep(self._usual(), length, _KEPT_CLICKS, _KEPT_OTHERS))
        if self._total[EVENTS] + len(batch) / 2 >= length or rarer(self._total) >= 2 * self._stretch_clicks:
            self._end_stretch(batch, now)
            self._look_for_recoveries(now)
            if not self.is_young:
                self._look_for_shifts(now)

    def start_anew(self) -> None:
        """Forgets the traffic so far, so that an accepted change raises no second warning."""
        self._totals, self._history, self._bounds, self._kept = self._totals[:0], [], [], KeptEvents()
        self._lifetime_clicks = 0.0
        self._total, self._counts = np.zeros_like(self._total), np.zeros_like(self._counts)

    def forget(self, values: ForgottenValues) -> None:
        is_gone, spellings = values.among(self._held), self._spellings
        self._held[is_gone] = self._votes[is_gone] = self._ages[is_gone] = 0
        for counts in (self._counts, *self._history):
            counts[is_gone] = 0
        spellings.known = {value: text for value, text in spellings.known.items() if not values.has_key(value[1])}
        self._kept.forget(values)

    def state(self) -> State:
        arrays = {name: getattr(self, f"_{name}").copy() for name in _SAVED}
        arrays |= {"swings": self._swings.moves.copy(), "history": np.array(self._history, np.float32)}
        kept = self._kept.state()
        values = {
            "bounds": msgspec.to_builtins(self._bounds),
            "restlessness": self._restlessness,
            "lifetime_clicks": self._lifetime_clicks,
            "spellings": [[*value, text] for value, text in self._spellings.known.items()],
        }
        return State(kept.values | values, arrays | kept.arrays)

    def restore(self, state: State) -> None:
        for name in _SAVED:
            setattr(self, f"_{name}", state.arrays[name].copy())
        self._swings.moves, self._history = state.arrays["swings"].copy(), list(state.arrays["history"].copy())
        self._bounds = msgspec.convert(state.values["bounds"], list[Moment])
        self._restlessness = state.values["restlessness"]
        self._lifetime_clicks = state.values["lifetime_clicks"]
        self._spellings.known = {(field, key): text for field, key, text in state.values["spellings"]}
        self._kept.restore(state)

    def _usual(self) -> np.ndarray:
        return self._totals.sum(0) if len(self._totals) else self._total

    def _end_stretch(self, latest: Batch, now: Moment) -> None:
        self._totals, self._history = pushed(self._totals, self._total), [*self._history[1 - KEPT :], self._counts]
        self._bounds = [*self._bounds[-len(self._totals) :], now]
        self._ages += 1
        self._votes //= 2
        fields, places = self._large_values()
        self._spellings.look_for(list(zip(fields.tolist(), self._held[fields, places].tolist(), strict=True)), latest)
        self._kept.end_stretch()
        self._kept.keep(slice(-KEPT, None))
        self._lifetime_clicks += rarer(self._total)
        self._total, self._counts = np.zeros_like(self._total), np.zeros_like(self._counts)

    def _large_values(self) -> tuple[np.ndarray, ...]:
        """The fields and places of those that were large in the last stretch, and have been counted in all."""
        is_large = self._history[-1][..., EVENTS] >= _LARGE_SHARE * 2 / 3 * self._totals[-1, EVENTS]
        return np.nonzero(is_large & (self._ages >= len(self._totals)))

    def _look_for_recoveries(self, now: Moment) -> None:
        total = self._totals[RECENT].sum(0)
        for standing in self._warnings.of("segment_shift"):
            own = self._recent_counts_of(standing)
            shift = log_odds(own) - log_odds(total - own) - standing.before
            has_ended = own[EVENTS] < _LARGE_SHARE / 6 * total[EVENTS]
            recovered = bool(has_ended or abs(shift) < 0.6 * _LEAST_SEGMENT_SHIFT)
            self._warnings.note(standing, now, recovered=recovered, calm_looks=CALM_LOOKS)

    def _recent_counts_of(self, standing: Standing) -> np.ndarray:
        field = self._fields.index(standing.warning.field)
        is_held = self._held[field] == np.uint64(standing.key)
        return np.sum([counts[field, is_held].sum(0) for counts in self._history[RECENT]], axis=0)

    def _look_for_shifts(self, now: Moment) -> None:
        spread, usual = float(np.ptp(log_odds(self._totals[REFERENCE]))), self._restlessness
        self._restlessness = usual + (min(spread, 1.5) - usual) / 64 if usual else min(spread, 1.5)
        moves, (shift, error) = np.zeros(1 + len(self._fields)), _shift(self._totals)
        moves[0], is_explained = abs(shift), self._look_at_segments(now, moves[1:])
        bound = max(LEAST_SHIFT, _OVER_SWINGS * self._swings.largest[0], _STANDARD_ERRORS * error)
        is_told = self._shifts.found_since(self._bounds[0].events)  # then the reference is from both sides of it
        if abs(shift) > bound and not (is_explained or is_told):
            left = abs(shift) - max(self._mix.excuses(*self._samples(), np.sign(shift), _VALUE_DEVIATIONS))
            if left > 0.8 * bound:
                before, after = self._totals[REFERENCE].sum(0), self._totals[RECENT].sum(0)
                began = onset(self._bounds, rate_of(self._totals), float(rate_of(before)), float(rate_of(after)))
                is_told = self._shifts.report(before, after, float(shift), began, now)
        self._swings.add(moves)
        segments = self._warnings.of("segment_shift")
        if is_told or any(each.calm or each.raised.events > self._bounds[0].events for each in segments):
            self._swings.forget_latest(slice(None))  # a fault and its end are no habit of the stream

    def _look_at_segments(self, now: Moment, moves: np.ndarray) -> bool:
        """Writes each field's largest move. Says whether one value's shift is all that happened."""
        fields, places = self._large_values()
        own = np.array([counts[fields, places] for counts in self._history], np.float64)  # [stretch, value, 4]
        rest = self._totals[:, None] - own
        shares = own[..., EVENTS] / self._totals[:, None, EVENTS]
        earlier, later = shares[REFERENCE].mean(0), shares[RECENT].mean(0)
        is_steady = (shares.min(0) >= earlier / 4) & (np.maximum(earlier, later) <= 3 * np.minimum(earlier, later))
        is_large = is_steady & (earlier >= _LARGE_SHARE) & (np.maximum(earlier, later) <= 1 - _LARGE_SHARE)
        (shift, _), (rest_shift, _) = _shift(own), _shift(rest)
        apart = np.where(is_large, np.sign(shift) * (shift - rest_shift), 0).clip(0, abs(shift))
        evidence = _evidence(own, rest_shift)
        np.maximum.at(moves, fields, apart * (evidence > 3))
        least = max(_LEAST_SEGMENT_SHIFT, _OVER_RESTLESSNESS * self._restlessness)
        bounds = np.maximum(_OVER_SWINGS * self._swings.largest[1 + fields], least)
        doubted = (apart > bounds) & (evidence > _STANDARD_ERRORS) & (abs(rest_shift) < np.minimum(abs(shift) / 3, 0.7))
        # Several values may describe the same events. The one with the most evidence is the cause.
        for value in sorted(np.flatnonzero(doubted), key=lambda value: -evidence[value])[:3]:
            field, key = int(fields[value]), int(self._held[fields[value], places[value]])
            rivals = np.flatnonzero((apart > LEAST_SHIFT / 2) & (evidence > evidence[value]))
            causes = zip(fields[rivals].tolist(), self._held[fields[rivals], places[rivals]].tolist(), strict=True)
            _, recent = samples = self._samples()
            # One that is part of a value with more evidence waits: the next look may show that this has moved too.
            is_part = any(_overlap(recent, (field, key), cause) > 0.9 for cause in causes)
            if not (is_part or self._is_told(field, key, recent)):
                mix = self._mix.foreseen(*(each[has_value(each, field, key)] for each in samples))
                if np.sign(shift[value]) * (shift[value] - mix) > 0.8 * bounds[value]:
                    self._warn_of_segment(field, key, own[:, value], now)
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

    def _warn_of_segment(self, field: int, key: int, own: np.ndarray, now: Moment) -> None:
        name, value = self._fields[field], self._spellings.of(field, key)
        before = own[REFERENCE].sum(0)
        apart = log_odds(before) - log_odds(self._totals[REFERENCE].sum(0) - before)
        share = own[:, EVENTS].sum() / self._totals[:, EVENTS].sum()
        told = "one value" if value is None else json.dumps(value, ensure_ascii=False) if value else "no value"
        what, began = self._describe(
            f"Events with {told} in the field {json.dumps(name)} ({share:.0%} of all) click", own
        )
        self._warnings.add("segment_shift", what, began, now, float(apart), field=name, value=value, key=key)

    def _describe(self, subject: str, counts: np.ndarray) -> tuple[str, Moment]:
        before, after = (float(rate_of(counts[part].sum(0))) for part in (REFERENCE, RECENT))
        way = "more" if after > before else "less"
        what = f"{subject} much {way}: {100 * after:.3g}%, against {100 * before:.3g}% before"
        return what, onset(self._bounds, rate_of(counts), before, after)

    def _samples(self) -> tuple[Batch, Batch]:
        return self._kept.events(REFERENCE, self._totals), self._kept.events(RECENT, self._totals)


_SAVED = ("held", "votes", "ages", "total", "counts", "totals")


def _overlap(events: Batch, own: Value, other: Value) -> float:
    """The share of one value's events that have the other too."""
    weights = has_value(events, *own) * events.weights
    return float(weights[has_value(events, *other)].sum() / weights.sum()) if weights.any() else 0.0


def _shift(history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The move of the log odds from the reference to the recent stretches, and its standard error."""
    before, after = history[REFERENCE].sum(0), history[RECENT].sum(0)
    rate = (before[..., CLICKS] + after[..., CLICKS] + 0.5) / (before[..., EVENTS] + after[..., EVENTS] + 1)
    variance = (1 / (before[..., EVENTS] + 1) + 1 / (after[..., EVENTS] + 1)) / (rate * (1 - rate))
    return log_odds(after) - log_odds(before), np.sqrt(variance)


def _evidence(own: np.ndarray, rest_shift: np.ndarray) -> np.ndarray:
    """In standard errors: how far a value's recent clicks lie from what its past and the others' shift would give."""
    before, after = own[REFERENCE].sum(0), own[RECENT].sum(0)
    # The deviance of a table of two by two, since the normal curve fails where a value has few clicks.
    clicks, events = np.array([before[:, CLICKS], after[:, CLICKS]]), np.array([before[:, EVENTS], after[:, EVENTS]])
    rate = (clicks.sum(0) + 0.5) / (events.sum(0) + 1)
    expected = (events + 1e-9) * [np.ones_like(rate), 1 / (rate + (1 - rate) * np.exp(-rest_shift))]
    expected *= (clicks.sum(0) + 1e-9) / expected.sum(0)
    deviance = 2 * (clicks * np.log(np.maximum(clicks, 1e-9) / expected)).sum(0)
    return np.sqrt(np.maximum(deviance, 0) / (1 - rate))
