"""Warns when one ID stands on many impressions, which the join leaves out, or on many clicks, which label none."""

import json
import math
from collections import Counter
from collections.abc import Callable

import msgspec

from onnstream.model.state import State
from onnstream.stream.guard.unmatched import nats
from onnstream.stream.source import JoinNews, Verdicts
from onnstream.stream.warnings import Moment, Warnings

_FADING_EVENTS = 10_000
_FEWEST = 16  # left out lately
_OVER_ACCEPTED = 2.0
_CALM_EVENTS, _CALM_GAPS = 2000, 10
_SHOWN_CHARACTERS = 48
OF_IMPRESSIONS, OF_CLICKS = range(2)  # the keys of the two warnings
_HARMLESS_AND_HARMFUL = 0.03, 0.08  # shares of the clicks, above any that was accepted
_DOUBTFUL_SHARE = 0.05
_SURE_NATS, _RECOVERED_NATS = 14.0, 8.0
_YOUNG_CLICKS = 300  # a fault that shows within so many was there from the start


class _Reuse(msgspec.Struct):
    lately: float = 0.0  # impressions left out, of those that fade
    seen: float = 0.0
    accepted: float = 0.0  # their usual share
    began: Moment = Moment()
    left_out: int = 0  # since then
    among: int = 0
    calm: int = 0  # impressions since the last that was left out


class JoinIdWatch:
    def __init__(self, warnings: Warnings) -> None:
        self._warnings, self._memory = warnings, _Reuse()

    def add(self, news: JoinNews, before: Moment, now: Moment) -> None:
        memory, left_out = self._memory, news.reused.total()
        seen = now.events - before.events + left_out
        if left_out and (memory.lately < 1 or self._has_ended()):
            memory.began, memory.left_out, memory.among, memory.lately = before, 0, 0, 0.0
        fading = math.exp(-seen / _FADING_EVENTS)
        memory.lately, memory.seen = memory.lately * fading + left_out, memory.seen * fading + seen
        memory.left_out, memory.among = memory.left_out + left_out, memory.among + seen
        memory.calm = 0 if left_out else memory.calm + seen
        if left_out and memory.lately >= _FEWEST + _OVER_ACCEPTED * memory.accepted * memory.seen:
            shown = _commonest(news.reused)
            what = (
                f"The ID {shown} in {json.dumps(news.id_name)} stands on many impressions, so their clicks cannot be "
                "told apart. Those impressions are not learned"
            )
            self._warnings.add("id_reused", what, memory.began, now, 0.0, field=news.id_name, value=shown[1:-1])
        elif seen and (self._has_ended() or memory.lately < memory.accepted * memory.seen):
            _note_recovery(self._warnings, OF_IMPRESSIONS, now)

    def accept(self) -> None:
        """Such impressions are still left out, and their present share raises no warning."""
        memory = self._memory
        memory.accepted = max(memory.accepted, memory.left_out / max(memory.among, 1), memory.lately / memory.seen)

    def state(self) -> State:
        return State(msgspec.to_builtins(self._memory))

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Reuse)

    def _has_ended(self) -> bool:
        memory = self._memory
        gap = (memory.among - memory.calm) / max(memory.left_out, 1)
        return memory.calm >= max(_CALM_EVENTS, _CALM_GAPS * gap)


class _Placeholders(msgspec.Struct):
    clicks: int = 0
    accepted: float = 0.0
    doubted: Verdicts = Verdicts()  # since the evidence was last nil
    began: Moment = Moment()
    evidence: float = 0.0  # Page's cumulative sum: of a harmful share, or while it is raised, of the return
    foreseen: float = 0.0
    is_raised: bool = False


class ClickIdWatch:
    def __init__(self, warnings: Warnings, moment_before: Callable[[Moment, float], Moment]) -> None:
        self._warnings, self._moment_before, self._memory = warnings, moment_before, _Placeholders()

    def add(self, news: JoinNews, now: Moment) -> None:
        memory, new = self._memory, Verdicts(sum(news.by_match), news.placeholders.total())
        memory.foreseen = news.foreseen_placeholders
        if not any(new):
            return
        memory.clicks += sum(new)
        memory.doubted = Verdicts(memory.doubted.sound + new.sound, memory.doubted.faulty + new.faulty)
        step = nats(new, memory.accepted, _HARMLESS_AND_HARMFUL)
        memory.evidence = max(0.0, memory.evidence + (-step if memory.is_raised else step))
        if memory.is_raised:
            if memory.evidence >= _RECOVERED_NATS:
                self._start_anew(now)
        elif memory.evidence >= _SURE_NATS:
            memory.is_raised, memory.evidence = True, 0.0
            self._warn(news, now)
        elif not memory.evidence:
            memory.doubted, memory.began = Verdicts(), now if memory.clicks >= _YOUNG_CLICKS else memory.began
        if not memory.is_raised:
            _note_recovery(self._warnings, OF_CLICKS, now)

    def objection(self) -> str | None:
        """A young model has no earlier one to go back to, so the first signs keep it from being served."""
        memory = self._memory
        if memory.began == Moment() and not memory.is_raised and memory.foreseen >= _DOUBTFUL_SHARE:
            return "many of its first clicks share an ID that names no impression"
        return None

    def accept(self, now: Moment) -> None:
        """Such clicks still label nothing. Their present share, which swings with its platform's, raises no warning."""
        memory = self._memory
        if memory.is_raised:
            share = memory.doubted.faulty / sum(memory.doubted)
            memory.accepted = max(memory.accepted, min(1.5 * share, (1 + share) / 2))
            self._start_anew(now)

    def state(self) -> State:
        return State(msgspec.to_builtins(self._memory))

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Placeholders)

    def _start_anew(self, now: Moment) -> None:
        self._memory = _Placeholders(self._memory.clicks, accepted=self._memory.accepted, began=now)

    def _warn(self, news: JoinNews, now: Moment) -> None:
        shown, began = _commonest(news.placeholders), self._moment_before(self._memory.began, news.match_lag_seconds)
        what = (
            f"The ID {shown} in {json.dumps(news.id_name)} stands on many clicks and names no impression. "
            "The impressions that were clicked are learned as if nobody had"
        )
        self._warnings.add("id_reused", what, began, now, 0.0, field=news.id_name, value=shown[1:-1], key=OF_CLICKS)


def _commonest(ids: Counter[str]) -> str:
    name = max(sorted(ids), key=ids.__getitem__)
    return json.dumps(name[:_SHOWN_CHARACTERS] + "..." * (len(name) > _SHOWN_CHARACTERS))


def _note_recovery(warnings: Warnings, key: int, now: Moment) -> None:
    for standing in warnings.of("id_reused"):
        if standing.key == key:
            warnings.note(standing, now, recovered=True, calm_looks=1)
