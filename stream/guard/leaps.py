"""Finds a leap in the click rate within a few dozen clicks.

A few clicks too many or too few raise a doubt. The events since then are set against those of the 300 clicks before.

sound    The doubt has dissolved, as most do at once, or the mix of the traffic has explained it.
fresh    Chance alone raises such a doubt now and then.
excused  It is more than chance, but so far the mix may explain it.
likely   Chance seldom does, and the mix doesn't.
serious  Chance next to never does. It has yet to last, since a burst of clicks, such as one robot's, is no shift.
leap     It is confirmed, and `rate_shift` is raised.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal

import msgspec

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.stream.guard.evidence import evidence_against, shift_evidence
from onnstream.stream.guard.mix import Mix
from onnstream.stream.guard.odds import CLICK_WEIGHT, CLICKS, EVENTS, chance_in, log_odds, rarer, rate_of
from onnstream.stream.guard.shifts import LEAST_SHIFT, Shifts
from onnstream.stream.guard.spells import FEWEST_CLICKS, Spells
from onnstream.stream.warnings import Moment

Verdict = Literal["sound", "fresh", "excused", "likely", "serious", "leap"]

_RATIOS = 4.0, 1 / 4.0  # of the odds, by the label that becomes rare
_LEAST_LEAP = 0.9  # in log odds. Smaller shifts need the far longer look of `rates.py`
_FOR_DENSE_CLICKS = 1.2  # times the rate is added to that, since there the odds move further than the prices
# In nats. A doubt takes six missing clicks. Lower costs more needless waits; higher lets more of a fault be learned.
_DISSOLVED, _DOUBTED, _LIKELY, _SERIOUS, _SURE = 1.0, 4.5, 8.0, 13.0, 18.0
_LASTING_CLICKS, _LASTING_EVENTS = 60, 5000  # a leap lasts for both
_AMPLE_CLICKS, _MOST_CLICKS = 200, 260  # the first are enough however few the events; the second end a doubt
_NON_CLICKS_FOR_A_RISE = 100  # or the one batch in which a sorted log turns to its clicks would be the usual rate
_VALUE_DEVIATIONS = 2.5
_EARLY_CLICKS = 15  # a fault may begin with so many expected clicks that seem sound


@dataclass
class _Doubt:
    rare_label: int  # 1 when clicks fell, 0 when they rose
    began: int  # events read
    looked_at: float = 0.0  # the clicks by when the mix was last looked at
    foreseen: float | None = None  # the least at any look, since the model comes to foresee a fault that it learns
    explained: float = 0.0
    is_serious: bool = False

    @property
    def direction(self) -> float:
        return -1.0 if self.rare_label else 1.0


@dataclass
class _Evidence:
    evidence: list[float] = field(default_factory=lambda: [0.0, 0.0])  # that the label 0, or 1, has become rare
    onsets: list[int] = field(default_factory=lambda: [0, 0])  # the events read when each last had none
    doubt: _Doubt | None = None


class LeapWatch:
    def __init__(self, shifts: Shifts, mix: Mix) -> None:
        self._shifts, self._mix = shifts, mix
        self.spells, self._memory = Spells(), _Evidence()

    @property
    def click_weight(self) -> float:
        """Divides a weighted count to give the number of real observations behind it."""
        usual = self.spells.usual
        return max(usual[CLICK_WEIGHT] / max(usual[CLICKS], 1), 1e-9)

    @property
    def is_young(self) -> bool:
        return rarer(self.spells.usual) < FEWEST_CLICKS

    @property
    def doubted_label(self) -> int | None:
        return self._memory.doubt.rare_label if self._memory.doubt else None

    @property
    def serious_since(self) -> int | None:
        """The events read before a serious doubt began, at least."""
        doubt = self._memory.doubt
        return self._onset(doubt) if doubt and doubt.is_serious else None

    def add(self, batch: Batch, events_read: int) -> int:
        """Gives the number of its events that lie before any doubt. `events_read` counts them all."""
        memory, usual, first = self._memory, self.spells.usual, events_read - len(batch)
        if not usual[CLICKS]:  # the time before the first click is no usual rate
            self.spells.start_anew(keep_counts=False)
        if rarer(usual) >= FEWEST_CLICKS:
            evidence, onsets = memory.evidence, memory.onsets
            found = shift_evidence(*evidence, batch.labels, usual[CLICKS] / usual[EVENTS], *_RATIOS)
            for label in (0, 1) if usual[EVENTS] - usual[CLICKS] >= _NON_CLICKS_FOR_A_RISE else (1,):
                before, (evidence[label], onset) = evidence[label], found[label]
                if onset or not before:
                    onsets[label] = first + onset
        label = int(memory.evidence[1] > memory.evidence[0])
        if memory.doubt or memory.evidence[label] < _DOUBTED:
            self.spells.add(batch, first)
            return 0 if memory.doubt else len(batch)
        memory.doubt, sound = _Doubt(label, memory.onsets[label]), max(0, memory.onsets[label] - first)
        self.spells.add(batch[:sound], first)
        self.spells.begin_doubt()
        self.spells.add(batch[sound:], first + sound)
        return sound

    def judge(self, now: Moment, *, must: bool) -> Verdict:
        """After each `add` in a doubt. Where no more events can wait, it `must` make do with the evidence so far."""
        doubt, usual, since = self._memory.doubt, self.spells.usual, self.spells.doubted
        assert doubt
        evidence, expected = self._memory.evidence[doubt.rare_label], since[EVENTS] * rarer(usual) / usual[EVENTS]
        clicks, is_last = max(expected, rarer(since) / 2), expected >= _MOST_CLICKS
        if evidence < _DISSOLVED or (is_last and evidence < _SURE):
            return self.settle(is_new_normal=False)
        if evidence < _LIKELY and not doubt.looked_at:
            return "fresh"
        if clicks >= 1.3 * doubt.looked_at:
            self._look_at_the_mix(doubt, clicks)

        move = log_odds(since) - log_odds(usual)
        left, chance = doubt.direction * move - doubt.explained, math.hypot(chance_in(usual, 2), chance_in(since, 2))
        least = _LEAST_LEAP + _FOR_DENSE_CLICKS * (rate_of(usual) + rate_of(since)) / 2
        surprise = self._surprise(doubt, now)
        has_lasted = clicks >= _AMPLE_CLICKS or (clicks >= _LASTING_CLICKS and since[EVENTS] >= _LASTING_EVENTS)
        is_large = left >= (least - 0.1 if is_last or must else max(least, LEAST_SHIFT + chance))
        if (has_lasted or must) and is_large and surprise >= _SURE:
            if not doubt.is_serious:  # even in one large batch, so that the model can first be saved as it was
                doubt.is_serious = True
                return "serious"
            began = Moment(onset := self._onset(doubt), self.spells.time_before(onset))
            return "leap" if self._shifts.report(usual, since, move, began, now) else self.settle(is_new_normal=True)
        if is_last or (evidence >= _SURE and left + chance < least):
            if left > LEAST_SHIFT / 2:
                self._shifts.note_unnamed(usual, since, now)
            return self.settle(is_new_normal=True)
        is_excused = surprise < _DOUBTED or left + chance / 2 < least
        doubt.is_serious = not is_excused and (doubt.is_serious or surprise >= _SERIOUS)
        if is_excused:
            return "excused"
        return "serious" if doubt.is_serious else "likely" if surprise >= _LIKELY else "fresh"

    def settle(self, *, is_new_normal: bool) -> Literal["sound"]:
        """Ends the doubt."""
        self.spells.end_doubt(is_new_normal=is_new_normal)
        self._memory = _Evidence()
        return "sound"

    def discard_doubted(self) -> None:
        """Ends the doubt as if its events had never come."""
        self.spells.discard_doubted()
        self.settle(is_new_normal=False)

    def start_anew(self, *, keep_counts: bool) -> None:
        self.spells.start_anew(keep_counts=keep_counts)
        self._memory = _Evidence()

    def state(self) -> State:
        spells = self.spells.state()
        return State(asdict(self._memory) | {"spells": spells.values}, spells.arrays)

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Evidence)
        self.spells.restore(State(state.values["spells"], state.arrays))

    def _look_at_the_mix(self, doubt: _Doubt, clicks: float) -> None:
        before, after = self.spells.usual_sample(), self.spells.doubted_sample()
        foreseen, by_values = self._mix.excuses(before, after, doubt.direction, _VALUE_DEVIATIONS)
        doubt.foreseen = foreseen if doubt.foreseen is None else min(foreseen, doubt.foreseen)
        doubt.explained, doubt.looked_at = max(by_values, doubt.foreseen), clicks

    def _surprise(self, doubt: _Doubt, now: Moment) -> float:
        """In nats: the evidence that is left against a rate which has moved as far as the mix explains."""
        usual, evidence = self.spells.usual, self._memory.evidence[doubt.rare_label]
        rate, excused = usual[CLICKS] / usual[EVENTS], math.exp(doubt.direction * doubt.explained)
        return evidence_against(excused, evidence, now.events - doubt.began, rate, _RATIOS[doubt.rare_label])

    def _onset(self, doubt: _Doubt) -> int:
        """It errs on the early side."""
        usual = self.spells.usual
        return max(0, int(doubt.began - _EARLY_CLICKS * usual[EVENTS] / rarer(usual)))
