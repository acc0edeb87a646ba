"""How far behind its own latest time a feed still delivers."""

import math

import numpy as np

from onnstream.model.state import State

LONGEST_WAIT_SECONDS = 30 * 3600.0  # covers a daily batch. What is later still is taken for a stray
_BOUNDS = np.geomspace(1.0, LONGEST_WAIT_SECONDS, 120)  # a tenth apart
_STRAYS = 31
_OVER_USUAL, _OVER_FURTHEST = 1.5, 1.15
_SPELL_SECONDS, _SPELL_MESSAGES = 7200.0, 256  # at least. The last two spells count


class DeliveryLag:
    def __init__(self, ignored_share: float) -> None:
        """So large a share of the messages may be later still, and a group of strays besides."""
        self.seconds = self.furthest = 0.0
        self._ignored_share = ignored_share
        self._counts = np.zeros((2, len(_BOUNDS)))  # of the late messages, in the last spell and the one in hand
        self._messages = [0, 0]
        self._began = -math.inf

    def add(self, behind: np.ndarray, messages: int, now: float, weights: np.ndarray | None = None) -> None:
        """`behind` has the seconds for the late ones among so many messages. `weights` are those of a sample."""
        has_lasted = abs(now - self._began) > max(_SPELL_SECONDS, 2 * self.seconds)
        if has_ended := has_lasted and self._messages[1] >= _SPELL_MESSAGES:
            self._counts, self._messages = np.stack([self._counts[1], 0 * _BOUNDS]), [self._messages[1], 0]
        self._began = self._began if self._messages[1] and self._began > -math.inf else now
        self._messages[1] += messages
        if not (len(behind) or has_ended):
            return
        ignored = min(max(sum(self._messages) / 10, 2), _STRAYS) + self._ignored_share * sum(self._messages)
        weights = None if weights is None else np.minimum(weights, max(1, ignored / _STRAYS))
        self._counts[1] += np.bincount(np.searchsorted(_BOUNDS, behind), weights, len(_BOUNDS) + 1)[:-1]
        at_least = np.cumsum(self._counts.sum(axis=0)[::-1])[::-1]
        usual, self.furthest = (float(_BOUNDS[at_least > count].max(initial=0.0)) for count in (ignored, 0))
        self.seconds = min(_OVER_USUAL * usual, _OVER_FURTHEST * self.furthest)

    def state(self) -> State:
        values = {"seconds": [self.seconds, self.furthest], "messages": list(self._messages), "began": self._began}
        return State(values, {"counts": self._counts.copy()})

    def restore(self, state: State) -> None:
        (self.seconds, self.furthest), self._began = state.values["seconds"], state.values["began"]
        self._messages, self._counts = list(state.values["messages"]), state.arrays["counts"].copy()
