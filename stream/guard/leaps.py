"""Finds a leap in the click rate within a few dozen clicks.

A few clicks too many or too few raise a doubt. The events since then are set against those of the 200 clicks before.

sound    The doubt has dissolved, as most do at once, or the mix of the traffic has explained it.
fresh    Chance alone raises such a doubt now and then.
excused  It is more than chance, but so far the mix may explain it.
serious  Neither does. It has yet to last, since a burst of clicks, such as one robot's, is no shift.
leap     It is confirmed, and `rate_shift` is raised.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal

import msgspec
import numpy as np

from model.batch import Batch
from model.state import State
from stream.guard.evidence import KnownRange, evidence_against, shift_evidence
from stream.guard.kept import KeptEvents, shares_to_keep
from stream.guard.mix import Mix
from stream.guard.odds import CLICK_WEIGHT, CLICKS, EVENTS, chance_in, counts_of, log_odds, rarer, rate_of
from stream.guard.shifts import LEAST_SHIFT, Shifts
from stream.guard.warnings import Moment

Verdict = Literal["sound", "fresh", "excused", "serious", "leap"]

FEWEST_CLICKS = 20  # until then there is no usual rate to leap from
_RATIOS = 4.0, 1 / 4.0  # of the odds, by the label that becomes rare
_LEAST_LEAP = 0.9  # in log odds. Smaller shifts need the far longer look of `rates.py`
_FOR_DENSE_CLICKS = 1.2  # times the rate is added to that, since there the odds move further than the prices
_SPELL_CLICKS, _SPELL_EVENTS = 25, 1000  # at least
_KEPT_CLICKS, _KEPT_OTHERS = 200, 300  # of a spell
_USUAL_CLICKS, _MOST_SPELLS = 200, 24
# In nats. A doubt takes six missing clicks. Lower costs more needless waits; higher lets more of a fault be learned.
_DISSOLVED, _DOUBTED, _SERIOUS, _SURE = 1.0, 4.5, 9.0, 18.0
# A leap lasts for so many clicks, expected or observed, and so many events.
_LASTING_CLICKS, _LASTING_EVENTS = 60, 5000
_AMPLE_CLICKS, _MOST_CLICKS = 200, 260  # expected: the first are enough however few the events; the second end a doubt
_FIRST_KEPT = 256  # of the doubted events, all; and then so many each time that their number doubles
_EARLY_CLICKS = 15  # a fault may begin with so many expected clicks that seem sound


@dataclass
class _Doubt:
    rare_label: int  # 1 when clicks fell, 0 when they rose
    spells_before: int
    began: int  # events read
    looked_at: float = 0.0  # the clicks by when the mix was last looked at
    foreseen: float | None = None  # the least at any look, since the model comes to foresee a fault that it learns
    explained: float = 0.0
    is_serious: bool = False


@dataclass
class _Memory:
    spells: list[list[float]] = field(default_factory=list)  # each one's counts
    starts: list[int] = field(default_factory=list)  # the events read before each, and before the one in hand
    in_hand: list[float] = field(default_factory=lambda: [0.0] * 4)
    evidence: list[float] = field(default_factory=lambda: [0.0, 0.0])  # that the label 0, or 1, has become rare
    onsets: list[int] = field(default_factory=lambda: [0, 0])  # the events read when each last had none
    doubt: _Doubt | None = None
    known: KnownRange = field(default_factory=KnownRange)


class LeapWatch:
    def __init__(self, shifts: Shifts, mix: Mix) -> None:
        self._shifts, self._mix = shifts, mix
        self._take_up(_Memory())

    @property
    def usual(self) -> np.ndarray:
        """The counts from before any doubt."""
        return self._of_spells if self._memory.doubt else self._of_spells + self._memory.in_hand

    @property
    def click_weight(self) -> float:
        """Divides a weighted count to give the number of real observations behind it."""
        usual = self.usual
        return max(float(usual[CLICK_WEIGHT] / max(usual[CLICKS], 1)), 1e-9)

    @property
    def known(self) -> KnownRange:
        return self._memory.known

    @property
    def is_young(self) -> bool:
        return rarer(self.usual) < FEWEST_CLICKS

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
        usual, first = self.usual, events_read - len(batch)
        if not usual[CLICKS]:  # the time before the first click is no usual rate
            self.start_anew()
            usual = self.usual
        memory = self._memory
        sound = 0 if memory.doubt else len(batch)
        if rarer(usual) >= FEWEST_CLICKS:
            for label, ratio in enumerate(_RATIOS):
                memory.evidence[label], onset = shift_evidence(
                    memory.evidence[label], batch.labels, usual[CLICKS] / usual[EVENTS], ratio
                )
                memory.onsets[label] = first + onset if onset else memory.onsets[label]
        else:
            memory.onsets = [events_read] * 2
        label = int(memory.evidence[1] > memory.evidence[0])
        is_new_doubt = not memory.doubt and memory.evidence[label] >= _DOUBTED
        if is_new_doubt:
            sound = max(0, memory.onsets[label] - first)
            self._count(batch[:sound], first, usual)
            self._end_spell()
            memory.doubt = _Doubt(label, len(memory.spells), memory.onsets[label])
        self._count(batch[sound:] if is_new_doubt else batch, first + sound * is_new_doubt, usual)
        return sound

    def judge(self, now: Moment, *, must: bool) -> Verdict:
        """After each `add` in a doubt. Where no more events can wait, it `must` make do with the evidence so far."""
        memory, doubt, usual = self._memory, self._memory.doubt, self.usual
        assert doubt
        since = np.sum([*memory.spells[doubt.spells_before :], memory.in_hand], axis=0)
        evidence, direction = memory.evidence[doubt.rare_label], -1.0 if doubt.rare_label else 1.0
        expected = since[EVENTS] * rarer(usual) / usual[EVENTS]
        clicks, is_last = max(expected, rarer(since) / 2), expected >= _MOST_CLICKS
        if evidence < _DISSOLVED or (is_last and evidence < _SURE):
            return self.settle(is_new_normal=False)
        if evidence < _SERIOUS and not doubt.looked_at:
            return "fresh"
        if clicks >= 1.3 * doubt.looked_at:
            doubt.looked_at = clicks
            self._look_at_the_mix(doubt, direction)
        move = float(log_odds(since) - log_odds(usual))
        left, chance = direction * move - doubt.explained, math.hypot(chance_in(usual, 2), chance_in(since, 2))
        surprise = self._surprise(doubt, now, direction)
        has_lasted = clicks >= _AMPLE_CLICKS or (clicks >= _LASTING_CLICKS and since[EVENTS] >= _LASTING_EVENTS)
        DEBUG.append(
            (now.events, round(expected), round(move, 2), round(doubt.explained, 2), round(chance, 2), round(surprise))
        )
        least = _LEAST_LEAP + _FOR_DENSE_CLICKS * float(rate_of(usual) + rate_of(since)) / 2
        is_large = left >= (least - 0.1 if is_last or must else max(least, LEAST_SHIFT + chance))
        # Even in one large batch it is serious first, so that the model can be saved as it was before.
        if doubt.is_serious and (has_lasted or must) and surprise >= _SURE and is_large:
            is_news = self._shifts.report(usual, since, move, self._dated(doubt), now)
            return "leap" if is_news else self.settle(is_new_normal=True)
        if (is_last and (doubt.is_serious or not is_large or surprise < _SURE)) or (
            evidence >= _SURE and left + chance < least
        ):
            if left > LEAST_SHIFT / 2:
                self._shifts.note_unnamed(usual, since, now)
            return self.settle(is_new_normal=True)
        doubt.is_serious = surprise >= (_DOUBTED if doubt.is_serious else _SERIOUS) and left + chance / 2 >= least
        return "serious" if doubt.is_serious else "excused"

    def settle(self, *, is_new_normal: bool) -> Literal["sound"]:
        """Ends the doubt. Its events join the usual ones, or take their place."""
        memory = self._memory
        if memory.doubt and is_new_normal:
            self._keep(slice(memory.doubt.spells_before, None))
        memory.doubt, memory.evidence = None, [0.0, 0.0]
        self._end_spell()  # a spell's events are all kept at one rate
        return "sound"

    def discard_doubted(self) -> None:
        """Ends the doubt as if its events had never come."""
        memory = self._memory
        if memory.doubt:
            self._keep(slice(memory.doubt.spells_before))
            self._kept.drop_in_hand()
            memory.in_hand, memory.starts = [0.0] * 4, memory.starts[: len(memory.spells)]
        self.settle(is_new_normal=False)

    def start_anew(self) -> None:
        self._take_up(_Memory(known=self._memory.known))

    def drop_events(self) -> None:
        """They were encoded with other fields. Their counts stay."""
        self._take_up(_Memory(in_hand=self.usual.tolist(), known=self._memory.known))

    def state(self) -> State:
        kept = self._kept.state()
        return State(kept.values | {"memory": asdict(self._memory)}, kept.arrays)

    def restore(self, state: State) -> None:
        self._take_up(msgspec.convert(state.values["memory"], _Memory))
        self._kept.restore(state)

    def _take_up(self, memory: _Memory) -> None:
        self._memory, self._kept = memory, KeptEvents()
        self._add_up_spells()

    def _add_up_spells(self) -> None:
        memory = self._memory
        spells = memory.spells[: memory.doubt.spells_before] if memory.doubt else memory.spells
        self._of_spells = np.sum([[0.0] * 4, *spells], axis=0)

    def _count(self, batch: Batch, first: int, usual: np.ndarray) -> None:
        memory, counts = self._memory, counts_of(batch)
        if not (counts[EVENTS] or memory.in_hand[EVENTS]):
            return
        memory.starts += [first] * (len(memory.starts) == len(memory.spells))
        memory.in_hand = (counts + memory.in_hand).tolist()
        if memory.doubt:
            earlier = sum(spell[EVENTS] for spell in memory.spells[memory.doubt.spells_before :])
            share = _FIRST_KEPT / max(earlier, _FIRST_KEPT, len(batch) / 4)
            self._kept.add(batch, first + len(batch), share, share)
            is_whole = memory.in_hand[EVENTS] >= max(earlier, _FIRST_KEPT)
        else:
            like = usual + counts
            spell_events = max(_SPELL_CLICKS * like[EVENTS] / (rarer(like) + 1), _SPELL_EVENTS, len(batch))
            self._kept.add(batch, first + len(batch), *shares_to_keep(like, spell_events, _KEPT_CLICKS, _KEPT_OTHERS))
            is_whole = memory.in_hand[EVENTS] >= _SPELL_EVENTS and rarer(np.array(memory.in_hand)) >= _SPELL_CLICKS
        if is_whole:
            self._end_spell()

    def _end_spell(self) -> None:
        memory = self._memory
        ended, memory.in_hand = np.array(memory.in_hand), [0.0] * 4
        if ended[EVENTS]:
            memory.spells.append(ended.tolist())
            self._kept.end_stretch()
        if memory.doubt:
            return
        while len(memory.spells) > _MOST_SPELLS or (
            len(memory.spells) > 1 and rarer(np.sum(memory.spells[1:], axis=0)) >= _USUAL_CLICKS
        ):
            self._keep(slice(1, None))
        self._add_up_spells()
        if rarer(usual := self.usual) >= FEWEST_CLICKS:
            memory.known.add(float(rate_of(usual)), rarer(ended))

    def _keep(self, spells: slice) -> None:
        memory = self._memory
        memory.starts = memory.starts[: len(memory.spells)][spells] + memory.starts[len(memory.spells) :]
        memory.spells = memory.spells[spells]
        self._kept.keep(spells)

    def _look_at_the_mix(self, doubt: _Doubt, direction: float) -> None:
        totals = np.array([*self._memory.spells, self._memory.in_hand])
        parts = slice(doubt.spells_before), slice(doubt.spells_before, None)
        before, after = (self._kept.events(part, totals) for part in parts)
        foreseen, by_values = self._mix.excuses(before, after, direction)
        doubt.foreseen = foreseen if doubt.foreseen is None else min(foreseen, doubt.foreseen)
        doubt.explained = max(by_values, doubt.foreseen)

    def _surprise(self, doubt: _Doubt, now: Moment, direction: float) -> float:
        """In nats: the evidence that is left against a rate which has moved as far as the mix explains."""
        usual, evidence = self.usual, self._memory.evidence[doubt.rare_label]
        rate, excused = usual[CLICKS] / usual[EVENTS], math.exp(direction * doubt.explained)
        return evidence_against(excused, evidence, now.events - doubt.began, rate, _RATIOS[doubt.rare_label])

    def _onset(self, doubt: _Doubt) -> int:
        """It errs on the early side."""
        early = _EARLY_CLICKS * self.usual[EVENTS] / rarer(self.usual) * (1 if doubt.rare_label else 1 / 3)
        return max(0, int(doubt.began - early))

    def _dated(self, doubt: _Doubt) -> Moment:
        """The onset, with the time of the first events of its spell."""
        events = self._onset(doubt)
        spell = max(0, int(np.searchsorted(self._memory.starts[: doubt.spells_before], events, "right")) - 1)
        times = self._kept.events(slice(spell, spell + 1), np.array(self._memory.spells)).times
        times = np.sort(times[~np.isnan(times)][:5])
        return Moment(events, float(times[len(times) // 3]) if len(times) else None)


DEBUG = []
