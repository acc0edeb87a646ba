"""What became of the clicks: counts over the join's life, and what the guard has yet to be told."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from onnstream.stream.source import JoinStats, Verdicts

_DELAY_BOUNDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400, math.inf)
_OUTCOMES = ("matched", "repeated", "late", "unmatched")
_LATEST_DELAYS, _ALIKE, _MOST = 64, 0.2, 0.6
_ZONE_SECONDS = 3300.0  # a smaller offset may well be the time that people take to click
_TOLD_SHARE = 0.25


class ClickOutcomes:
    def __init__(self, window_seconds: float) -> None:
        self.counts = dict.fromkeys(_OUTCOMES, 0)
        self.offset_seconds: float | None = None
        self.by_clock, self.by_match = Counter[bool](), Counter[bool]()  # by whether they are faulty
        self._window = window_seconds
        self._delay_counts, self._delay_sum = [0] * len(_DELAY_BOUNDS), 0.0
        self._outside: list[float] = []  # the delays of the latest clicks outside their window
        self._impressions = 0
        self._untold, self._credit = 0, 0.0

    def count_first(self, outcome: str, delay: float) -> None:
        self.counts[outcome] += 1
        self._delay_counts[bisect_left(_DELAY_BOUNDS, delay)] += 1
        self._delay_sum += max(delay, 0.0)

    def note_outside(self, delays: Sequence[float], *, is_in_turn: bool) -> list[bool]:
        """Says which of these clicks have a wrong clock. Out of turn are those whose impression has gone before."""
        if not delays:
            return []
        self._outside = [*self._outside, *delays][-_LATEST_DELAYS:]
        self.offset_seconds = common_offset(self._outside)
        are_off = self.are_off_by(self.offset_seconds, delays)
        if is_in_turn:
            self.by_clock[True] += sum(are_off)
        else:
            self._untold += sum(are_off)
        return are_off

    def are_off_by(self, offset: float | None, delays: Sequence[float]) -> list[bool]:
        if offset is None or 0 < offset < max(_ZONE_SECONDS, 3 * self._window):
            return [False] * len(delays)
        return [abs(delay - offset) <= _ALIKE * abs(offset) for delay in delays]

    def note_labelled(self, impressions: int, matched: int) -> None:
        """Clicks out of turn come in lumps. They are told bit by bit, so that any sound ones outnumber them."""
        self._impressions += impressions
        self.by_clock[False] += matched
        if self._untold and impressions:
            self._credit += _TOLD_SHARE * impressions * sum(self.counts.values()) / self._impressions
            told = min(self._untold, int(self._credit))
            self._untold, self._credit = self._untold - told, self._credit % 1
            self.by_clock[True] += told

    def take_verdicts(self) -> tuple[Verdicts, Verdicts]:
        clock, match = self.by_clock, self.by_match
        return Verdicts(clock.pop(False, 0), clock.pop(True, 0)), Verdicts(match.pop(False, 0), match.pop(True, 0))

    def stats(self) -> JoinStats:
        return JoinStats(
            matched_clicks=self.counts["matched"],
            repeated_clicks=self.counts["repeated"],
            late_clicks=self.counts["late"],
            unmatched_clicks=self.counts["unmatched"],
            delay_counts=dict(zip(map(float, _DELAY_BOUNDS), accumulate(self._delay_counts), strict=True)),
            delay_seconds_sum=self._delay_sum,
        )

    def values(self) -> dict[str, Any]:
        counts = {"outcomes": dict(self.counts), "delays": list(self._delay_counts), "delay_sum": self._delay_sum}
        return counts | {"outside": list(self._outside), "untold": [self._impressions, self._untold, self._credit]}

    def restore(self, values: dict[str, Any]) -> None:
        self.counts, self._delay_counts = dict(values["outcomes"]), list(values["delays"])
        self._delay_sum, self._outside = values["delay_sum"], list(values["outside"])
        self._impressions, self._untold, self._credit = values["untold"]
        self.offset_seconds = common_offset(self._outside)


def common_offset(delays: Sequence[float]) -> float | None:
    """The delay that most of these have, more or less."""
    if not delays:
        return None
    rising = np.sort(delays)
    middle = float(rising[len(rising) // 2])
    return middle if np.count_nonzero(abs(rising - middle) <= _ALIKE * abs(middle)) >= _MOST * len(rising) else None
