"""The clicks that wait for their impressions, and the count of what became of each."""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from model.state import State
from stream.source import JoinStats

_DELAY_BOUNDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400, math.inf)
_CLOSED_SLOTS = 1 << 16
_OUTCOMES = ("matched", "repeated", "late", "unmatched")


@dataclass(slots=True)
class _Click:
    key: int
    time: float
    clock: float  # the time by which it expires: its own, unless that lies far ahead
    counted: bool


class Clicks:
    """Impressions are known by a 64-bit key. Their labels depend only on the clicks held."""

    def __init__(self, window_seconds: float, saved: State | None = None) -> None:
        self._window = window_seconds
        self._in_order: deque[_Click] = deque()
        self._by_key: dict[int, list[_Click]] = {}
        self._outcomes = dict.fromkeys(_OUTCOMES, 0)
        self._delay_counts = [0] * len(_DELAY_BOUNDS)
        self._delay_sum = 0.0
        self._waiting = 0
        # Some of the impressions released last, in fixed memory, to tell a late click from one that matches nothing.
        self._closed_keys = np.zeros(_CLOSED_SLOTS, np.uint64)
        self._closed_times = np.zeros(_CLOSED_SLOTS)  # NaN once the impression has had a click
        if saved:
            self._restore(saved)

    def add(self, keys: np.ndarray, times: np.ndarray, clock: np.ndarray) -> None:
        slots = keys % _CLOSED_SLOTS
        missed = self._closed_keys[slots] == keys
        for slot, time in zip(slots[missed], times[missed].tolist(), strict=True):
            shown = float(self._closed_times[slot])
            if np.isnan(shown):
                self._outcomes["repeated"] += 1
            else:
                self._count_first("late", time - shown)
            self._closed_times[slot] = np.nan
        self._hold(keys, times, clock, missed)

    def label(self, keys: np.ndarray, times: np.ndarray, steady_times: np.ndarray) -> np.ndarray:
        """1 for each impression that has a click within the window. Clocks differ, so also within one before it."""
        labels, closed_times = np.zeros(len(keys), np.float32), steady_times.copy()
        for index, clicks in enumerate(map(self._by_key.get, keys.tolist())):
            if not clicks:
                continue
            shown = float(steady_times[index])
            earliest, latest = shown - self._window, times[index] + self._window
            clicks = sorted((click for click in clicks if click.time >= earliest), key=lambda click: click.time)
            if clicks:
                labels[index], closed_times[index] = clicks[0].time <= latest, np.nan
                self._count(clicks, "matched" if labels[index] else "late", shown)
        slots = keys % _CLOSED_SLOTS
        self._closed_keys[slots], self._closed_times[slots] = keys, closed_times
        return labels

    def expire(self, before: float) -> None:
        while self._in_order and self._in_order[0].clock < before:
            click = self._in_order.popleft()
            del self._by_key[click.key][0]
            if not self._by_key[click.key]:
                del self._by_key[click.key]
            if not click.counted:
                self._waiting -= 1
                self._outcomes["unmatched"] += 1

    def stats(self, silent: bool) -> JoinStats:
        return JoinStats(
            matched_clicks=self._outcomes["matched"],
            repeated_clicks=self._outcomes["repeated"],
            late_clicks=self._outcomes["late"],
            unmatched_clicks=self._outcomes["unmatched"],
            waiting_clicks=self._waiting,
            clicks_silent=silent,
            delay_counts=dict(zip(map(float, _DELAY_BOUNDS), accumulate(self._delay_counts), strict=True)),
            delay_seconds_sum=self._delay_sum,
        )

    def state(self) -> State:
        values = {"outcomes": dict(self._outcomes), "delays": list(self._delay_counts), "delay_sum": self._delay_sum}
        arrays = {
            "keys": np.array([click.key for click in self._in_order], np.uint64),
            "times": np.array([click.time for click in self._in_order], np.float64),
            "clock": np.array([click.clock for click in self._in_order], np.float64),
            "counted": np.array([click.counted for click in self._in_order], bool),
            "closed_keys": self._closed_keys.copy(),
            "closed_times": self._closed_times.copy(),
        }
        return State(values, arrays)

    def _restore(self, saved: State) -> None:
        self._outcomes, self._delay_counts = dict(saved.values["outcomes"]), list(saved.values["delays"])
        self._delay_sum = saved.values["delay_sum"]
        self._hold(*(saved.arrays[name] for name in ("keys", "times", "clock", "counted")))
        self._closed_keys[:], self._closed_times[:] = saved.arrays["closed_keys"], saved.arrays["closed_times"]

    def _hold(self, keys: np.ndarray, times: np.ndarray, clock: np.ndarray, counted: np.ndarray) -> None:
        for click in map(_Click, keys.tolist(), times.tolist(), clock.tolist(), counted.tolist()):
            self._in_order.append(click)
            self._by_key.setdefault(click.key, []).append(click)
            self._waiting += not click.counted

    def _count(self, clicks: list[_Click], outcome: str, shown: float) -> None:
        """The earliest click has the outcome, and the others are repeats. None is counted twice."""
        for click in clicks:
            if click.counted:
                continue
            click.counted = True
            self._waiting -= 1
            if click is clicks[0]:
                self._count_first(outcome, click.time - shown)
            else:
                self._outcomes["repeated"] += 1

    def _count_first(self, outcome: str, delay: float) -> None:
        self._outcomes[outcome] += 1
        self._delay_counts[bisect_left(_DELAY_BOUNDS, delay)] += 1
        self._delay_sum += max(delay, 0.0)
