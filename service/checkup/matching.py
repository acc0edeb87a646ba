"""Matches a stretch of feedback to a stretch of events, and counts only what the two can tell."""

import math
import re
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnstream.service.checkup.stretches import JUDGED, Stretch
from onnstream.stream.ids import is_macro

ENOUGH = 20  # clicks or conversions, for a share to mean something
_MANY_TIMES, _MANY_COPIES = 20, 80  # under one ID. Retries, and the slots of one request, share their time
_SETTLING_SECONDS = 60  # by when most clicks have come
_UP_TO_A_MARK = re.compile(r".*?[\W_]+").match


class Share(NamedTuple):
    matched: int
    of: int
    is_estimate: bool = False


class Matching:
    """An ID's feedback counts once, by its earliest time. An ID that stands on many events is left out.

    A stand-in is an ID on much of the feedback, which counts each time: an unfilled macro, or any that names no event
    if `all_are_ours`. Other channels' sales may well share one.
    """

    def __init__(self, events: Stretch, feedback: Stretch, window_seconds: float, *, all_are_ours: bool) -> None:
        self.events, self.feedback, self._window = events, feedback, window_seconds
        keys, firsts, counts = np.unique(events.keys, return_index=True, return_counts=True)
        often = np.isin(events.keys, keys[counts >= _MANY_TIMES])
        moments = np.unique(np.column_stack([np.searchsorted(keys, events.keys[often]), events.times[often]]), axis=0)
        times_of_each = np.bincount(moments[:, 0].astype(int), minlength=len(keys))
        reused = np.flatnonzero((times_of_each >= _MANY_TIMES) | (counts >= _MANY_COPIES))
        self.reused: dict[str, int] = dict(zip(events.ids[firsts[reused]], counts[reused].tolist(), strict=True))
        order = np.argsort(feedback.times, kind="stable")
        self.stand_ins = self._stand_ins(order[-JUDGED:], keys, all_are_ours)
        is_counted = np.fromiter(map(self.stand_ins.__contains__, feedback.ids[order]), bool, len(order))
        is_counted[np.unique(feedback.keys[order], return_index=True)[1]] = True
        order = order[is_counted]
        self._rows = order[~np.isin(feedback.keys[order], keys[reused])]
        self.times = feedback.times[self._rows]
        places = np.searchsorted(keys, feedback.keys[self._rows]).clip(max=len(keys) - 1)
        self._is_matched = keys[places] == feedback.keys[self._rows]
        self._shown = events.times[firsts[places]][self._is_matched]
        self.matched_times = self.times[self._is_matched][-JUDGED:]
        self.delays = self.matched_times - self._shown[-JUDGED:]

    def share(self, *, may_estimate: bool) -> Share:
        judged = self._judged
        if len(judged) < ENOUGH and may_estimate and (estimate := self._estimate()):
            return estimate
        return Share(int(self._is_matched[judged].sum()), len(judged))

    @cached_property
    def near_miss(self) -> str | None:
        """What alone sets many of the unmatched IDs apart from the events'."""
        lost = self.feedback.ids[self._rows[~self._is_matched]].tolist()
        if len(lost) < ENOUGH:
            return None
        known = self.events.ids.tolist()

        def are_found(ids: list[str], among: list[str]) -> bool:
            return len(set(ids).intersection(among)) >= max(ENOUGH, 0.05 * min(len(ids), JUDGED))

        if are_found(list(map(str.lower, lost)), list(map(str.lower, known))):
            return "letter case"
        ours, theirs = _prefix_of(known), _prefix_of(lost)
        bare = [text.removeprefix(theirs) for text in lost]
        # Short ones are serial numbers, which any two series share.
        if ours != theirs and are_found([t for t in bare if len(t) >= 8], [t.removeprefix(ours) for t in known]):
            return "a prefix"
        return None

    def _stand_ins(self, latest: np.ndarray, known: np.ndarray, all_are_ours: bool) -> dict[str, int]:
        feedback, found = self.feedback, {}
        keys, counts = np.unique(feedback.keys[latest], return_counts=True)
        for key in keys[counts >= _MANY_TIMES]:
            rows = latest[feedback.keys[latest] == key]
            text, has_many_times = feedback.ids[rows[0]], len(np.unique(feedback.times[rows])) >= _MANY_TIMES
            is_unfilled = is_macro(text) and (has_many_times or len(rows) >= _MANY_COPIES)
            if text not in self.reused and (is_unfilled or (all_are_ours and has_many_times and key not in known)):
                found[text] = len(rows)
        return found

    @cached_property
    def _judged(self) -> np.ndarray:
        """The latest feedback whose event would lie in the stretch, if it has one."""
        events, times = self.events, self.times
        soonest, usual = np.quantile(self.delays, [0.1, 0.9]) if len(self.delays) else (0, self._window)
        # Feedback from before the first event shows that the topic began in mid-stream.
        from_the_start = events.is_whole and np.mean(times < events.start + min(soonest, 0) - 1) < 0.05
        is_late_enough = times >= (-math.inf if from_the_start else events.start + max(soonest, 0) + self._window)
        judged = np.flatnonzero(is_late_enough & (times <= events.end + soonest))
        if len(judged) < ENOUGH and events.is_whole:  # one short burst of events, and then their feedback
            judged = np.flatnonzero(is_late_enough & (times <= events.end + usual))
        return judged[-JUDGED:]

    def _estimate(self) -> Share | None:
        """On a busy topic the stretch is shorter than a window. It should have as many clicks as come in its time."""
        events, shift = self.events, float(np.quantile(self.delays, 0.1)) if len(self.delays) else 0.0
        inside = events.times[(events.start < events.times) & (events.times <= events.end)]
        if events.is_whole or not len(inside):
            return None
        first, end = inside.min(), inside.max()  # whole ticks, however coarse the times are
        since, until = max(first + shift, self.feedback.start), min(end + shift + self._window, self.feedback.end)
        if since > first + shift + 1 or until - end - shift < min(self._window / 2, _SETTLING_SECONDS):
            return None
        rate = np.count_nonzero((since <= self.times) & (self.times < until)) / (until - since)
        expected = round(rate * (end - first))
        matched = int(np.count_nonzero((first <= self._shown) & (self._shown < end)))
        return Share(min(matched, expected), expected, is_estimate=True)


def _prefix_of(ids: list[str]) -> str:
    """What they all begin with, up to a mark such as a dash or a colon."""
    marked = _UP_TO_A_MARK(ids[0])
    return marked[0] if marked and min(ids).startswith(marked[0]) and max(ids).startswith(marked[0]) else ""
