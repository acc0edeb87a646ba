"""The latest 300 clicks' worth of traffic, which is the usual one, and apart from it whatever is in doubt.

Both are held in spells, each with its counts and a sample of its events, so that the oldest can be let go.
"""

from dataclasses import asdict, dataclass, field

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.evidence import KnownRange
from onnstream.stream.guard.kept import KeptEvents, shares_to_keep
from onnstream.stream.guard.odds import EVENTS, added, counts_of, rarer, rate_of, total_of

FEWEST_CLICKS = 20  # with fewer there is no usual rate
_SPELL_CLICKS, _SPELL_EVENTS = 25, 1000  # at least
_KEPT_CLICKS, _KEPT_OTHERS = 200, 250  # of a spell
_USUAL_CLICKS, _MOST_SPELLS = 300, 32
_FIRST_KEPT = 256  # of the doubted events, all; and then so many each time that their number doubles


@dataclass
class _Counts:
    ended: list[list[float]] = field(default_factory=list)  # each one's counts
    in_hand: list[float] = field(default_factory=lambda: [0.0] * 4)
    starts: list[int] = field(default_factory=list)  # the events read before each, the one in hand too
    doubted_from: int | None = None  # the first spell that is in doubt
    known: KnownRange = field(default_factory=KnownRange)


class Spells:
    def __init__(self) -> None:
        self._take_up(_Counts())

    @property
    def usual(self) -> list[float]:
        return self._usual

    @property
    def doubted(self) -> list[float]:
        return total_of([*self._memory.ended[self._memory.doubted_from :], self._memory.in_hand])

    @property
    def known(self) -> KnownRange:
        return self._memory.known

    def add(self, batch: Batch, events_before: int) -> None:
        memory, counts = self._memory, counts_of(batch)
        if not ((events := counts[EVENTS]) or memory.in_hand[EVENTS]):
            return
        if len(memory.starts) == len(memory.ended):
            memory.starts.append(events_before)
        memory.in_hand = in_hand = added(counts, memory.in_hand)
        if memory.doubted_from is None:
            self._usual = usual = added(self._usual_ended, in_hand)
            length = max(_SPELL_CLICKS * usual[EVENTS] / (rarer(usual) + 1), _SPELL_EVENTS, events)
            shares = shares_to_keep(usual, length, _KEPT_CLICKS, _KEPT_OTHERS)
            is_whole = in_hand[EVENTS] >= _SPELL_EVENTS and rarer(in_hand) >= _SPELL_CLICKS
        else:
            length = max(sum(spell[EVENTS] for spell in memory.ended[memory.doubted_from :]), _FIRST_KEPT)
            share = _FIRST_KEPT / max(length, events / 4)
            shares, is_whole = (share, share), in_hand[EVENTS] >= length
        self._kept.add(batch, events_before, shares)
        if is_whole:
            self._end_spell()

    def begin_doubt(self) -> None:
        self._end_spell()
        self._memory.doubted_from = len(self._memory.ended)
        self._add_up()

    def end_doubt(self, *, is_new_normal: bool) -> None:
        """Its events join the usual ones, or take their place."""
        memory = self._memory
        if is_new_normal and memory.doubted_from is not None:
            self._keep(slice(memory.doubted_from, None))
        memory.doubted_from = None
        self._end_spell()  # a spell's events are all kept at one rate

    def discard_doubted(self) -> None:
        memory = self._memory
        if memory.doubted_from is not None:
            self._keep(slice(memory.doubted_from))
            self._kept.drop_in_hand()
            memory.in_hand, memory.starts = [0.0] * 4, memory.starts[: len(memory.ended)]

    def usual_sample(self) -> Batch:
        return self._sample(slice(self._memory.doubted_from))

    def doubted_sample(self) -> Batch:
        return self._sample(slice(self._memory.doubted_from, None))

    def time_before(self, events: int) -> float | None:
        """That of the first events of the usual spell in which so many had been read."""
        memory = self._memory
        spell = max(0, int(np.searchsorted(memory.starts[: memory.doubted_from], events, "right")) - 1)
        times = self._sample(slice(spell, spell + 1)).times
        times = np.sort(times[~np.isnan(times)][:5])
        return float(times[len(times) // 3]) if len(times) else None

    def start_anew(self, *, keep_counts: bool) -> None:
        self._take_up(_Counts(in_hand=list(self.usual) if keep_counts else [0.0] * 4, known=self._memory.known))

    def forget(self, values: ForgottenValues) -> None:
        self._kept.forget(values)

    def state(self) -> State:
        kept = self._kept.state()
        return State(kept.values | asdict(self._memory), kept.arrays)

    def restore(self, state: State) -> None:
        self._take_up(msgspec.convert(state.values, _Counts))
        self._kept.restore(state)

    def _sample(self, spells: slice) -> Batch:
        return self._kept.events(spells, [*self._memory.ended, self._memory.in_hand])

    def _take_up(self, memory: _Counts) -> None:
        self._memory, self._kept = memory, KeptEvents()
        self._add_up()

    def _add_up(self) -> None:
        memory = self._memory
        self._usual = self._usual_ended = total_of(memory.ended[: memory.doubted_from])
        if memory.doubted_from is None:
            self._usual = added(self._usual_ended, memory.in_hand)

    def _end_spell(self) -> None:
        memory = self._memory
        ended = [0.0] * 4
        if len(memory.starts) > len(memory.ended):  # counts that outlived their sample wait for the next events
            ended, memory.in_hand = memory.in_hand, [0.0] * 4
            memory.ended.append(ended)
            self._kept.end_stretch()
        if memory.doubted_from is not None:
            return
        while len(memory.ended) > _MOST_SPELLS or (
            len(memory.ended) > 1 and rarer(total_of(memory.ended[1:])) >= _USUAL_CLICKS
        ):
            self._keep(slice(1, None))
        self._add_up()
        if rarer(self.usual) >= FEWEST_CLICKS:
            memory.known.add(rate_of(self.usual), rarer(ended))

    def _keep(self, spells: slice) -> None:
        memory = self._memory
        memory.starts = memory.starts[: len(memory.ended)][spells] + memory.starts[len(memory.ended) :]
        memory.ended = memory.ended[spells]
        self._kept.keep(spells)
