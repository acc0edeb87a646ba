"""Warns when the same traffic suddenly clicks much more or less: all of it, or one large value of a field.

Counts raise a doubt when the odds of a click have moved further than the stream's own swings. A few events that were
kept from before and after are then scored with the live model. Whatever it has absorbed, it gives both the same, so the
difference of their scores is what the mix of the traffic explains. The rest of the move is the shift.
"""

import json
from collections.abc import Callable

import msgspec
import numpy as np

from model.batch import Batch
from model.encoding.settings import FeatureSettings
from model.state import State
from stream.guard.counting import CLICK_WEIGHT, CLICKS, COMMON_VALUES, EVENTS, WEIGHT, blocks_of, count_common
from stream.guard.kept import KeptEvents, has_value
from stream.guard.stretches import CALM_LOOKS, FIRST_LOOK, KEPT, RECENT, REFERENCE, Swings, onset, pushed
from stream.guard.warnings import Moment, Standing, Warnings

STRETCH_CLICKS = 500
_LONGEST = 1_000_000  # events in a stretch
# The least moves that raise a warning, in log odds. Losing half the clicks moves them by 0.69 or more.
_LEAST_SHIFT, _LEAST_SEGMENT_SHIFT = 0.56, 1.1
_OVER_SWINGS = 1.3
_OVER_RESTLESSNESS = 6.0  # where the whole stream's rate is restless, that of its parts is far more so
_STANDARD_ERRORS = 6.0
_LARGE_SHARE = 0.03  # of the events

Score = Callable[[Batch], np.ndarray]


class RateWatch:
    def __init__(self, features: FeatureSettings, warnings: Warnings, score: Score) -> None:
        self._fields, self._warnings, self._score = features.fields, warnings, score
        self._kept = KeptEvents(features)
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
        """So many bring 500 clicks, or as many non-clicks where those are the rarer."""
        total = self._totals.sum(0) + self._total * (not len(self._totals))
        return int(min(STRETCH_CLICKS * (total[EVENTS] + 2) / (_rarer(total) + 1), _LONGEST))

    @property
    def is_young(self) -> bool:
        return len(self._totals) < FIRST_LOOK

    def add(self, batch: Batch, before: Moment, now: Moment) -> None:
        self._bounds = self._bounds or [before]
        labels, weights = batch.labels, batch.weights
        for fields, keys, events in blocks_of(batch):
            tables = self._held[fields], self._votes[fields], self._ages[fields], self._counts[fields]
            count_common(keys, labels[events], weights[events], *tables)
        self._total += len(batch), labels.sum(), weights.sum(), weights.dot(labels)
        length = self.stretch_events
        self._kept.add(batch, int(self._total[EVENTS]), length)
        if self._total[EVENTS] + len(batch) / 2 >= length or _rarer(self._total) >= 2 * STRETCH_CLICKS:
            self._end_stretch(batch, now)
            self._look_for_recoveries(now)
            if not self.is_young:
                self._look_for_shifts(now)

    def start_anew(self) -> None:
        """Forgets the traffic so far, so that an accepted change raises no second warning."""
        self._totals, self._history, self._bounds = self._totals[-1:], self._history[-1:], self._bounds[-2:]
        self._kept.keep_latest(len(self._totals))

    def state(self) -> State:
        arrays = {name: getattr(self, f"_{name}").copy() for name in _SAVED}
        arrays |= {"swings": self._swings.moves.copy(), "history": np.array(self._history, np.float32)}
        kept = self._kept.state()
        return State(
            kept.values | {"bounds": msgspec.to_builtins(self._bounds), "restlessness": self._restlessness},
            arrays | kept.arrays,
        )

    def restore(self, state: State) -> None:
        for name in _SAVED:
            setattr(self, f"_{name}", state.arrays[name].copy())
        self._swings.moves, self._history = state.arrays["swings"].copy(), list(state.arrays["history"].copy())
        self._bounds = msgspec.convert(state.values["bounds"], list[Moment])
        self._restlessness = state.values["restlessness"]
        self._kept.restore(state)

    def _end_stretch(self, latest: Batch, now: Moment) -> None:
        self._totals, self._history = pushed(self._totals, self._total), [*self._history[1 - KEPT :], self._counts]
        self._bounds = [*self._bounds[-len(self._totals) :], now]
        self._ages += 1
        self._votes //= 2
        fields, places = self._large_values()
        self._kept.end_stretch(latest, list(zip(fields.tolist(), self._held[fields, places].tolist(), strict=True)))
        self._total, self._counts = np.zeros_like(self._total), np.zeros_like(self._counts)

    def _large_values(self) -> tuple[np.ndarray, ...]:
        """The fields and places of those that were large in the last stretch, and have been counted in all."""
        is_large = self._history[-1][..., EVENTS] >= _LARGE_SHARE * 2 / 3 * self._totals[-1, EVENTS]
        return np.nonzero(is_large & (self._ages >= len(self._totals)))

    def _look_for_recoveries(self, now: Moment) -> None:
        for standing in self._warnings.of("rate_shift"):
            shift = _log_odds(self._totals[-2:].sum(0)) - standing.before
            self._warnings.note(standing, now, recovered=bool(abs(shift) < 0.6 * _LEAST_SHIFT), calm_looks=CALM_LOOKS)
        total = self._totals[RECENT].sum(0)
        for standing in self._warnings.of("segment_shift"):
            own = self._recent_counts_of(standing)
            shift = _log_odds(own) - _log_odds(total - own) - standing.before
            has_ended = own[EVENTS] < _LARGE_SHARE / 6 * total[EVENTS]
            recovered = bool(has_ended or abs(shift) < 0.6 * _LEAST_SEGMENT_SHIFT)
            self._warnings.note(standing, now, recovered=recovered, calm_looks=CALM_LOOKS)

    def _recent_counts_of(self, standing: Standing) -> np.ndarray:
        field = self._fields.index(standing.warning.field)
        is_held = self._held[field] == np.uint64(standing.key)
        return np.sum([counts[field, is_held].sum(0) for counts in self._history[RECENT]], axis=0)

    def _look_for_shifts(self, now: Moment) -> None:
        spread, usual = float(np.ptp(_log_odds(self._totals[REFERENCE]))), self._restlessness
        self._restlessness = usual + (min(spread, 1.5) - usual) / 64 if usual else min(spread, 1.5)
        moves, (shift, error) = np.zeros(1 + len(self._fields)), _shift(self._totals)
        moves[0], is_explained = abs(shift), self._look_at_segments(now, moves[1:])
        bound = max(_LEAST_SHIFT, _OVER_SWINGS * self._swings.largest[0], _STANDARD_ERRORS * error)
        is_doubted = abs(shift) > bound and not is_explained and self._is_news(bound)
        if is_doubted and np.sign(shift) * (shift - self._mix(None)) > 0.8 * bound:
            what, began = self._describe("The same traffic clicks", self._totals)
            before = float(_log_odds(self._totals[REFERENCE].sum(0)))
            self._warnings.add("rate_shift", what, began, now, before, renew=True)
        self._swings.add(moves)
        standing = self._warnings.of("rate_shift") + self._warnings.of("segment_shift")
        if any(each.calm or each.raised.events > self._bounds[0].events for each in standing):
            self._swings.forget_latest(slice(None))  # a fault and its end are no habit of the stream

    def _is_news(self, bound: float) -> bool:
        """Whether the shift is neither the one that a warning stands for, nor the way back from it."""
        recent, reference = (_log_odds(self._totals[part].sum(0)) for part in (RECENT, REFERENCE))
        return all(
            (each.calm or each.raised.events <= self._bounds[0].events)
            and abs(recent - each.before) > abs(reference - each.before)
            and abs(recent - each.before) > bound
            for each in self._warnings.of("rate_shift")
        )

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
            if not self._is_told(field, key):
                mix = self._mix((field, key))
                if np.sign(shift[value]) * (shift[value] - mix) > 0.8 * bounds[value]:
                    self._warn_of_segment(field, key, own[:, value], now)
        return any(not each.calm for each in self._warnings.of("segment_shift")) and bool(
            (abs(rest_shift[doubted]) < _LEAST_SHIFT / 2).any()
        )

    def _is_told(self, field: int, key: int) -> bool:
        """Whether a warning stands for this value, or for one that has many of the same events."""
        events = self._kept.events(RECENT)
        own = has_value(events, field, key)
        for standing in self._warnings.of("segment_shift"):
            told = has_value(events, self._fields.index(standing.warning.field), standing.key)
            is_same = (standing.warning.field, standing.key) == (self._fields[field], key)
            counts, total = self._recent_counts_of(standing), self._totals[RECENT].sum(0)
            has_relapsed = abs(_log_odds(counts) - _log_odds(total - counts) - standing.before) > _LEAST_SEGMENT_SHIFT
            if is_same and standing.calm and has_relapsed:
                return False
            if is_same or (own & told).sum() > 0.4 * own.sum():
                return True
        return False

    def _warn_of_segment(self, field: int, key: int, own: np.ndarray, now: Moment) -> None:
        name, value = self._fields[field], self._kept.spelling(field, key)
        before = own[REFERENCE].sum(0)
        apart = _log_odds(before) - _log_odds(self._totals[REFERENCE].sum(0) - before)
        share = own[:, EVENTS].sum() / self._totals[:, EVENTS].sum()
        told = "one value" if value is None else json.dumps(value, ensure_ascii=False) if value else "no value"
        what, began = self._describe(
            f"Events with {told} in the field {json.dumps(name)} ({share:.0%} of all) click", own
        )
        self._warnings.add("segment_shift", what, began, now, float(apart), field=name, value=value, key=key)

    def _describe(self, subject: str, counts: np.ndarray) -> tuple[str, Moment]:
        before, after = (float(_rate(counts[part].sum(0))) for part in (REFERENCE, RECENT))
        way = "more" if after > before else "less"
        what = f"{subject} much {way}: {100 * after:.3g}%, against {100 * before:.3g}% before"
        return what, onset(self._bounds, _rate(counts), before, after)

    def _mix(self, value: tuple[int, int] | None) -> float:
        """How far the log odds should have moved, going by the live model's scores of the events before and after."""
        means = []
        for part in (REFERENCE, RECENT):
            events = self._kept.events(part)
            events = events[has_value(events, *value)] if value and len(events) else events
            if len(events) < 8:
                return 0.0
            means.append(np.average(self._score(events), weights=events.weights.astype(np.float64)))
        return float(np.log(means[1] / (1 - means[1])) - np.log(means[0] / (1 - means[0])))


_SAVED = ("held", "votes", "ages", "total", "counts", "totals")


def _rarer(counts: np.ndarray) -> float:
    return float(min(counts[CLICKS], counts[EVENTS] - counts[CLICKS]))


def _rate(counts: np.ndarray) -> np.ndarray:
    return counts[..., CLICK_WEIGHT] / np.maximum(counts[..., WEIGHT], 1e-30)


def _log_odds(counts: np.ndarray) -> np.ndarray:
    """Half an event is added to each label, so that none is infinite."""
    half = 0.5 * np.maximum(counts[..., WEIGHT], 1e-30) / np.maximum(counts[..., EVENTS], 1)
    others = np.maximum(counts[..., WEIGHT] - counts[..., CLICK_WEIGHT], 0)
    return np.log((np.maximum(counts[..., CLICK_WEIGHT], 0) + half) / (others + half))


def _shift(history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The move of the log odds from the reference to the recent stretches, and its standard error."""
    before, after = history[REFERENCE].sum(0), history[RECENT].sum(0)
    rate = (before[..., CLICKS] + after[..., CLICKS] + 0.5) / (before[..., EVENTS] + after[..., EVENTS] + 1)
    variance = (1 / (before[..., EVENTS] + 1) + 1 / (after[..., EVENTS] + 1)) / (rate * (1 - rate))
    return _log_odds(after) - _log_odds(before), np.sqrt(variance)


def _evidence(own: np.ndarray, rest_shift: np.ndarray) -> np.ndarray:
    """In standard errors: how far a value's recent clicks lie from what its past and the others' shift would give."""
    before, after = own[REFERENCE].sum(0), own[RECENT].sum(0)
    odds = (before[:, CLICKS] + 0.5) / (before[:, EVENTS] - before[:, CLICKS] + 0.5) * np.exp(rest_shift)
    rate, events = odds / (1 + odds), after[:, EVENTS] + 1e-9
    spread = np.sqrt(events * rate * (1 - rate) * (1 + events / (before[:, EVENTS] + 1)))
    return abs(after[:, CLICKS] - events * rate) / spread
