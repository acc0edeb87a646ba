"""The clicks that wait for their impressions. Both are known by a 64-bit key, and matched by their own times."""

import math
from collections import Counter
from dataclasses import dataclass
from heapq import heappop, heappush, nsmallest
from itertools import compress, repeat
from operator import itemgetter

import numpy as np

from onnstream.model.state import Arrays, State, Stateful, gather, restore_parts, scatter
from onnstream.stream.ids import id_keys
from onnstream.stream.kafka.join.lateness import DeliveryLag
from onnstream.stream.kafka.join.outcomes import ClickOutcomes, common_offset
from onnstream.stream.kafka.join.placeholders import PlaceholderIds
from onnstream.stream.kafka.join.traces import Traces
from onnstream.stream.source import Verdicts

# A click's fate. The guard is told of the sound and the faulty ones when they expire, and so in the order of time.
_WAITING, _UNTOLD, _SOUND, _FAULTY, _EXPIRED = range(5)
_MOST_REPEATS = 64  # that are held, of an impression that has had its click
_STRAGGLERS = 0.005  # so many clicks are not worth a model that is hours old
_MET = math.inf  # the trace of an impression that has had a click, and of a click that has met its impression


@dataclass(slots=True, eq=False)
class _Click:
    key: int
    time: float
    fate: int
    behind: float = 0.0  # the seconds by which the feed had passed its time when it came


class Clicks:
    def __init__(self, window_seconds: float) -> None:
        self.outcomes = ClickOutcomes(window_seconds)
        self.lateness = DeliveryLag(_STRAGGLERS)  # of the clicks that prove to lie within their window
        self.placeholders = PlaceholderIds(window_seconds)
        self.waiting = 0
        self._window = window_seconds
        self._by_time: list[tuple[float, int, _Click]] = []  # a heap
        self._by_key: dict[int, list[tuple[float, int, _Click]]] = {}  # a heap for each
        self._serial = 0
        self._dated: tuple[float, int, list[_Click]] = math.nan, 0, []  # the last search by time
        self._waiting_by_minute = Counter[float]()
        self._labelled, self._expired = Traces(), Traces()  # of impressions, and of clicks

    def __len__(self) -> int:
        return len(self._by_time)

    @property
    def earliest(self) -> float:
        return self._by_time[0][0] if self._by_time else math.inf

    def waiting_until(self, time: float) -> int:
        return sum(count for minute, count in self._waiting_by_minute.items() if 60 * minute <= time)

    def add(self, ids: np.ndarray, times: np.ndarray, behind: np.ndarray, now: float) -> None:
        keys = id_keys(ids)
        shown_at, expired_at, outside = self._labelled.find(keys), self._expired.find(keys), []
        shown_at[expired_at == _MET] = _MET
        if (is_lost := (abs(times - shown_at) <= self._window) & (behind > 0)).any():
            self.lateness.add(behind[is_lost], int(is_lost.sum()), now, self._labelled.weights(keys[is_lost]))
        clicks = map(_Click, keys.tolist(), times.tolist(), repeat(_WAITING), behind.tolist())
        for index, (click, shown) in enumerate(zip(clicks, shown_at.tolist(), strict=True)):
            time, others = click.time, self._by_key.get(click.key, ())
            if shown == _MET or (others and others[0][2].fate != _WAITING):
                click.fate = _UNTOLD
                self.outcomes.counts["repeated"] += 1
            elif not math.isnan(shown):
                click.fate = _FAULTY
                self.outcomes.count_first("late", time - shown)
                outside += [(click, time - shown)] if abs(time - shown) > self._window else []
            elif others or not math.isnan(expired_at.item(index)):
                self.placeholders.note_repeat(click.key, ids.item(index), time)
            if click.fate == _WAITING or len(others) < _MOST_REPEATS:
                self._hold(click)
        self._labelled.put(met := keys[~np.isnan(shown_at)], np.full(len(met), _MET))
        self._note_outside(outside, is_in_turn=False)

    def label(self, keys: np.ndarray, times: np.ndarray, places: np.ndarray, now: float) -> np.ndarray:
        """1 for each impression that has a click within the window. Clocks differ, so also within one before it.

        `places` are the times at which the impressions stand in the stream. A stray one's clicks may be dated there.
        """
        labels, traces, outside, matched = np.zeros(len(keys), np.float32), places.copy(), [], []
        for index, clicks in self._clicks_of(keys):
            own, place = times.item(index), places.item(index)
            inside = [each for each in clicks if min(abs(each.time - own), abs(each.time - place)) <= self._window]
            first = min(inside or clicks, key=lambda click: click.time)
            delay = min(first.time - own, first.time - place, key=abs)
            labels[index], traces[index] = bool(inside), _MET
            if first.fate == _WAITING and inside:
                self.outcomes.count_first("matched", delay)
                matched.append(first.behind)
                self._settle(first, _SOUND)
            elif first.fate == _WAITING:
                self.outcomes.count_first("late", delay)
                outside.append((first, delay))
                self._settle(first, _FAULTY)
            elif first.fate == _EXPIRED and not inside:
                outside.append((first, delay))
            for click in clicks:
                if click.fate == _WAITING:
                    self.outcomes.counts["repeated"] += 1
                    self._settle(click, _UNTOLD)
        self._labelled.put(keys, traces)
        self._note_outside(outside, is_in_turn=True)
        self.outcomes.note_labelled(len(keys), len(matched))
        self.lateness.add(np.array([behind for behind in matched if behind > 0]), len(matched), now)
        return labels

    def expire(self, before: float, told_from: float) -> None:
        """Lets go of the earlier clicks. Those before `told_from` may name impressions that were never read."""
        gone = []
        while self._by_time and self._by_time[0][0] < before:
            gone.append(click := heappop(self._by_time)[2])
            heappop(listed := self._by_key[click.key])
            if not listed:
                del self._by_key[click.key]
        self._let_go(gone, told_from)

    def tell(self, since: float, until: float) -> None:
        """Gives the verdict on the clicks between two times, ahead of their expiry."""
        clicks = [click for time, _, click in self._by_time if since <= time < until]
        self._look_for_placeholders(clicks)
        self.outcomes.by_match[False] += sum(click.fate == _SOUND for click in clicks)
        self.outcomes.by_match[True] += len({click.key for click in clicks if click.fate in (_WAITING, _FAULTY)})

    def drop_after(self, time: float) -> None:
        self._let_go([click for *_, click in sorted(self._by_time) if click.time > time], math.inf)
        self._by_time, self._by_key = sorted(entry for entry in self._by_time if entry[0] <= time), {}
        for entry in self._by_time:  # a sorted list is a heap
            self._by_key.setdefault(entry[2].key, []).append(entry)

    def first_times(self, count: int, since: float) -> list[float]:
        return nsmallest(count, (time for time, *_ in self._by_time if time >= since))

    def is_nameless(self, time: float, keys: np.ndarray) -> bool:
        """Whether a click of that time names neither one of these impressions nor an earlier one."""
        if self._dated[:2] != (time, self._serial):
            self._dated = time, self._serial, [click for at, _, click in self._by_time if at == time]
        return any(click.fate == _WAITING and np.uint64(click.key) not in keys for click in self._dated[2])

    def knows(self, keys: np.ndarray) -> np.ndarray:
        return np.fromiter(map(self._by_key.__contains__, keys.tolist()), bool, len(keys))

    def foresee(self, keys: np.ndarray, times: np.ndarray, most: int | None = None) -> tuple[Verdicts, float | None]:
        """How the clocks of these impressions and of their first clicks agree, and any offset between them."""
        clicked = sorted(self._clicks_of(keys), key=lambda found: times.item(found[0]))[:most]
        delays = [min((click.time - times.item(index) for click in clicks), key=abs) for index, clicks in clicked]
        offset = common_offset(outside := [delay for delay in delays if abs(delay) > self._window])
        return Verdicts(len(delays) - len(outside), sum(self.outcomes.are_off_by(offset, outside))), offset

    def placeholder_share(self, reached: float) -> float:
        """Of the held clicks: those that share an ID with many, and whose first the impressions have passed by."""
        heaps = filter(None, map(self._by_key.get, self.placeholders.suspects(reached)))
        passed = sum(len(heap) for heap in heaps if heap[0][0] < reached and heap[0][2].fate == _WAITING)
        return passed / max(len(self), 1)

    def state(self) -> State:
        clicks = [click for *_, click in sorted(self._by_time, key=itemgetter(1))]
        held: Arrays = {
            "keys": np.array([click.key for click in clicks], np.uint64),
            "times": np.array([click.time for click in clicks], np.float64),
            "fates": np.array([click.fate for click in clicks], np.int8),
            "behind": np.array([click.behind for click in clicks], np.float64),
        }
        parts = {name: part.state() for name, part in self._parts().items()}
        return gather({"held": State(self.outcomes.values(), held)} | parts)

    def restore(self, state: State) -> None:
        saved = scatter(state)
        self.outcomes.restore(saved["held"].values)
        columns = (saved["held"].arrays[name].tolist() for name in ("keys", "times", "fates", "behind"))
        for click in map(_Click, *columns):
            self._hold(click)
        restore_parts(self._parts(), saved)

    def _parts(self) -> dict[str, Stateful]:
        return {
            "labelled": self._labelled,
            "expired": self._expired,
            "lateness": self.lateness,
            "placeholders": self.placeholders,
        }

    def _clicks_of(self, keys: np.ndarray) -> list[tuple[int, list[_Click]]]:
        """For each impression that has any. One that comes far out of order may find the trace of an expired click."""
        listed = list(map(self._by_key.get, keys.tolist()))
        held = {
            index: [click for *_, click in sorted(listed[index] or ())] for index in compress(range(len(keys)), listed)
        }
        traces = self._expired.find(keys)
        for index in np.flatnonzero(np.isfinite(traces)).tolist():
            held.setdefault(index, []).append(_Click(keys.item(index), traces.item(index), _EXPIRED))
        return sorted(held.items())

    def _hold(self, click: _Click) -> None:
        heappush(self._by_time, entry := (click.time, self._serial, click))
        heappush(self._by_key.setdefault(click.key, []), entry)
        self._serial += 1
        if click.fate == _WAITING:
            self.waiting += 1
            self._waiting_by_minute[click.time // 60] += 1

    def _settle(self, click: _Click, fate: int) -> None:
        click.fate = fate
        self.waiting -= 1
        if left := self._waiting_by_minute.pop(minute := click.time // 60) - 1:
            self._waiting_by_minute[minute] = left

    def _note_outside(self, outside: list[tuple[_Click, float]], *, is_in_turn: bool) -> None:
        are_off = self.outcomes.note_outside([delay for _, delay in outside], is_in_turn=is_in_turn)
        for (click, _), is_off in zip(outside, are_off, strict=True):
            click.fate = _UNTOLD if is_off else click.fate  # it has been told already

    def _look_for_placeholders(self, clicks: list[_Click]) -> None:
        if unmatched := [(click.key, click.time) for click in clicks if click.fate == _WAITING]:
            self.placeholders.count(unmatched, [click.time for click in clicks if click.fate == _SOUND])

    def _let_go(self, clicks: list[_Click], told_from: float) -> None:
        self._look_for_placeholders([click for click in clicks if click.time >= told_from])
        keys = np.array([click.key for click in clicks], np.uint64)
        known = self._expired.find(keys)
        named = set(keys[~np.isnan(known)].tolist())
        traces = np.array([click.time if click.fate == _WAITING else _MET for click in clicks])
        # The earliest click of each key leaves the trace, unless it lies too far back to be of the same impression.
        traces = np.where(known >= traces - 2 * self._window, known, traces)
        self._expired.put(keys[::-1].copy(), traces[::-1].copy())
        for click in clicks:
            if click.fate == _WAITING:
                self.outcomes.counts["unmatched"] += 1
                self._settle(click, _UNTOLD if click.key in named else _FAULTY)
                named.add(click.key)
            if click.fate != _UNTOLD and click.time >= told_from:
                self.outcomes.by_match[click.fate == _FAULTY] += 1
