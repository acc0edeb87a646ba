"""Finds each conversion's click by its ID, and judges it by its own time, whichever of the two came first."""

from collections import Counter
from typing import NamedTuple, get_args

import numpy as np

from onnstream.model.conversions.weights import SPANS
from onnstream.model.state import State, gather, scatter
from onnstream.stream.conversions.waiting import NOT_CONVERTED, ClickBlock, WaitingClicks, is_sampled
from onnstream.stream.ids import keys_as_written
from onnstream.stream.source import Conversions
from onnstream.stream.status import ConversionOutcome

EARLY_SECONDS = 86400.0  # how long before its click a conversion may be dated, if it has only a date
_SKEW_SECONDS = 3600.0  # and any other, since clocks differ
WAIT_SECONDS = 3600.0  # how long after its own time a conversion counts as unmatched
_MOST_WAITING, _MOST_LINGERING = 1 << 20, 1 << 17
_OUTCOMES: tuple[ConversionOutcome, ...] = get_args(ConversionOutcome)
MATCHED, EARLY, REPEATED, LATE, IMPOSSIBLE, UNMATCHED, SAMPLED_OUT = range(len(_OUTCOMES))


def is_date(times: np.ndarray) -> np.ndarray:
    """Whether each is a midnight in some zone."""
    return times % 900 == 0


def is_possible(delays: np.ndarray, times: np.ndarray) -> np.ndarray:
    return delays > -np.where(is_date(times), EARLY_SECONDS, _SKEW_SECONDS + 1)


def converts(delays: np.ndarray, window_seconds: float, times: np.ndarray) -> np.ndarray:
    """Whether a conversion of that time, so long after its click, counts."""
    return is_possible(delays, times) & (delays <= window_seconds)


_Judged = tuple[Conversions, np.ndarray, np.ndarray]  # with their outcomes, and their clicks' times or NaN


class Converted(NamedTuple):
    """The clicks of a block that have just got their first conversion."""

    block: ClickBlock
    places: np.ndarray
    spans: np.ndarray  # by the conversions' own times


class Settled(NamedTuple):
    conversions: Conversions
    outcomes: np.ndarray
    clicked: np.ndarray
    converted: list[Converted]


class Matcher:
    def __init__(self, clicks: WaitingClicks, span_ends: np.ndarray) -> None:
        self.outcomes = Counter[str](dict.fromkeys(_OUTCOMES, 0))
        self.new: list[Conversions] = []
        self._clicks, self._span_ends = clicks, span_ends
        self._waiting = Conversions.none()  # for their clicks
        self._lingering = Conversions.none()  # counted as unmatched, though an early one's click may still come

    @property
    def waiting(self) -> int:
        return len(self._waiting.keys) + sum(len(part.keys) for part in self.new)

    def match(self, now: float) -> Settled:
        """New conversions are looked for among all the clicks, and those that found none before among the fresh."""
        blocks = [block for block in reversed(self._clicks.blocks) if block.count]
        fresh, settled, converted = [block for block in blocks if block.fresh], list[_Judged](), list[Converted]()
        lingering = self._find(self._lingering, fresh, settled, converted)
        self.outcomes["unmatched"] -= len(self._lingering.keys) - len(lingering.keys)
        unfound = [self._find(self._waiting, fresh, settled, converted)]
        unfound.append(self._find(Conversions.concat(self.new), blocks, settled, converted))
        settled.append(self._give_up(Conversions.concat(unfound), lingering, now))
        self.new = []
        parts, *columns = zip(*settled, strict=True)
        outcomes, clicked = map(np.concatenate, columns)
        self.outcomes.update(dict(zip(_OUTCOMES, np.bincount(outcomes).tolist(), strict=False)))
        return Settled(Conversions.concat(parts), outcomes, clicked, converted)

    def respell(self, ids: np.ndarray, keys: np.ndarray) -> None:
        """Lets these clicks be found by conversions that have only their keys as written."""
        spelt = dict(zip(keys_as_written(ids).tolist(), keys.tolist(), strict=True))

        def respelt(part: Conversions) -> Conversions:
            return part._replace(keys=np.array([spelt.get(key, key) for key in part.keys.tolist()], np.uint64))

        self.new, self._waiting = list(map(respelt, self.new)), respelt(self._waiting)

    def clear(self) -> None:
        self.new, self._waiting, self._lingering = [], Conversions.none(), Conversions.none()

    def state(self) -> State:
        parts = {"new": Conversions.concat(self.new), "waiting": self._waiting, "lingering": self._lingering}
        return gather({"own": State(dict(self.outcomes))} | {name: State({}, parts[name]._asdict()) for name in parts})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        self.outcomes = Counter(saved["own"].values)
        new, self._waiting, self._lingering = (
            Conversions.concat([Conversions(**saved[name].arrays)]) for name in ("new", "waiting", "lingering")
        )
        self.new = [new] if len(new.keys) else []

    def _find(
        self, left: Conversions, blocks: list[ClickBlock], settled: list[_Judged], converted: list[Converted]
    ) -> Conversions:
        """Returns those that none of the blocks has, and adds the others to the lists."""
        for block in blocks:
            if not len(left.keys):
                break
            found, places = block.find(left.keys_as_written if block.is_as_written else left.keys)
            if len(found):
                outcomes = self._judge(block, places, left.times[found], converted)
                settled.append((left.pick(found), outcomes, block.times[places]))
                left = left.pick(np.delete(np.arange(len(left.keys)), found))
        return left

    def _judge(
        self, block: ClickBlock, places: np.ndarray, times: np.ndarray, converted: list[Converted]
    ) -> np.ndarray:
        delays = times - block.times[places]
        outcomes = np.where(is_possible(delays, times), REPEATED, IMPOSSIBLE)
        possible = np.flatnonzero(outcomes == REPEATED)
        possible = possible[np.argsort(delays[possible], kind="stable")]
        earliest = possible[np.unique(places[possible], return_index=True)[1]]
        places, spans = places[earliest], np.searchsorted(self._span_ends, delays[earliest])
        before, closed = block.converted_in[places], block.closed[places]
        is_first = (spans < SPANS) & (before >= SPANS)
        outcomes[earliest[is_first]] = np.where(delays[earliest[is_first]] < 0, EARLY, MATCHED)
        outcomes[earliest[(spans == SPANS) & (before == NOT_CONVERTED)]] = LATE
        # One that is delivered after its span has closed counts in the open one, so that the total stays right.
        block.converted_in[places] = np.minimum(before, np.where(closed < SPANS, np.maximum(spans, closed), spans))
        if is_first.any():
            converted.append(Converted(block, places[is_first], spans[is_first]))
        return outcomes

    def _give_up(self, waiting: Conversions, lingering: Conversions, now: float) -> _Judged:
        stays = waiting.times >= now - WAIT_SECONDS
        if np.count_nonzero(stays) > _MOST_WAITING:  # the farthest ahead are the least likely to be right
            stays[np.flatnonzero(stays)[np.argsort(waiting.times[stays], kind="stable")[_MOST_WAITING:]]] = False
        self._waiting, lost = waiting.pick(stays), waiting.pick(~stays)
        is_kept = is_sampled(lost.keys, self._clicks.lowest_share)
        lingering = Conversions.concat([lingering, lost.pick(is_kept)])
        self._lingering = lingering.pick(np.flatnonzero(lingering.times >= now - EARLY_SECONDS)[-_MOST_LINGERING:])
        return lost, np.where(is_kept, UNMATCHED, SAMPLED_OUT), np.full(len(is_kept), np.nan)
