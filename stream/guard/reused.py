"""Warns when the join leaves impressions out because one ID stands on many. That traffic is learned no more."""

import json
import math

import msgspec

from model.state import State
from stream.source import JoinNews
from stream.warnings import Moment, Warnings

_FADING_EVENTS = 10_000
_FEWEST = 16  # left out lately
_OVER_ACCEPTED = 2.0
_CALM_EVENTS, _CALM_GAPS = 2000, 10
_SHOWN_CHARACTERS = 48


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
            name = max(sorted(news.reused), key=news.reused.__getitem__)
            shown = json.dumps(name[:_SHOWN_CHARACTERS] + "..." * (len(name) > _SHOWN_CHARACTERS))
            what = (
                f"The ID {shown} in {json.dumps(news.id_name)} stands on many impressions, so their clicks cannot be "
                "told apart. Those impressions are not learned"
            )
            self._warnings.add("id_reused", what, memory.began, now, 0.0, field=news.id_name, value=shown[1:-1])
        elif seen and (self._has_ended() or memory.lately < memory.accepted * memory.seen):
            for standing in self._warnings.of("id_reused"):
                self._warnings.note(standing, now, recovered=True, calm_looks=1)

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
