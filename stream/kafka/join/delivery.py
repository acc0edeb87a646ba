"""Up to what time the click topic has delivered, going by its own timestamps.

A window that closes too soon loses clicks for good. So beside the rule of `stream/clock.py`, which lets a stray lie a
hundred messages ahead, a time must be reached in small steps from one that most of the latest clicks have passed.
"""

import math

import numpy as np

from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import State, gather, restore_parts, scatter
from onnstream.stream.clock import WITNESSES, believed
from onnstream.stream.kafka.join.lateness import LONGEST_WAIT_SECONDS, DeliveryLag
from onnstream.stream.kafka.ordering.clock import FAR_SECONDS

_RECENT, _BLOCK = 512, 64  # clicks. Over half a block must agree on a leap
_STEP_SECONDS, _STEP_GAPS, _FEWEST_FOR_A_PACE = 120.0, 8, 9
_LONE_SECONDS, _LONE_CLICKS = 60.0, 4
# For each partition: its latest credible time; its clicks; those of all that had been read at its last, and the seconds
# between them then; how often it has come back after others' clicks, and after how many as a rule.
_HIGHEST, _CLICKS, _SEEN_AT, _PACE, _TURNS, _ABSENCE = range(6)
_JUNK_SHARE = 0.25  # so many clicks may have any time at all
_REGULAR_TURNS, _MISSED_ABSENCES, _LAGGING_CLICKS = 8, 8, 8
_TAKEN_OVER_SHARE, _TAKEN_OVER_CLICKS = 0.87, 256


class ClickDelivery:
    def __init__(self) -> None:
        self.disorder = DeliveryLag(_JUNK_SHARE)  # of all clicks
        self.highest = -math.inf
        self.missed: list[int] = []  # the partitions that are waited for
        self._recent = np.empty(0)  # as they were read
        self._partitions = np.empty((0, 6))
        self._read = 0

    @property
    def reached(self) -> float:
        """By every partition that is waited for."""
        return float(self._partitions[self.missed, _HIGHEST].min()) if self.missed else self.highest

    @property
    def early_disorder(self) -> float:
        """The furthest that a click has lain behind an earlier one, while there are too few to measure it better."""
        if self._read >= WITNESSES:
            return 0.0
        times = self._recent[(self.highest - LONGEST_WAIT_SECONDS < self._recent) & (self._recent <= self.highest)]
        return float((np.maximum.accumulate(times) - times).max(initial=0))

    @property
    def is_sparse(self) -> bool:
        """Whether it has some clicks, and too few to agree on a leap."""
        return 1 < len(self._recent) <= _BLOCK // 2

    @property
    def pace(self) -> float:
        return _pace(np.sort(self._recent[self._recent <= self.highest]), 0.2, 1.0)

    def add(self, times: np.ndarray, owners: np.ndarray, partitions: int, start: float) -> np.ndarray:
        """Gives how far each click lies behind earlier ones: those of its own partition, if that is waited for.

        `start` is the time of the first impression that waits, which stands in for the witnesses of a young feed.
        """
        fresh = np.tile([-math.inf, 0, 0, 0, 0, 0], (max(0, partitions - len(self._partitions)), 1))
        table = self._partitions = np.concatenate([self._partitions, fresh])[:partitions]
        behind, is_missed = np.empty(len(times)), np.isin(owners, self.missed)
        for first in range(0, max(len(times), 1), _BLOCK):
            block = slice(first, first + _BLOCK)
            self._recent = np.concatenate([self._recent, times[block]])[-_RECENT:]
            front = self._front(start)
            if -math.inf < front < self.highest - LONGEST_WAIT_SECONDS:  # a large group of strays had put it there
                self.highest, table[:, _HIGHEST] = front, np.minimum(table[:, _HIGHEST], front)
            before, self.highest = self.highest, max(self.highest, front)
            passed = np.maximum.accumulate(np.where(times[block] <= self.highest, times[block], before).clip(before))
            _follow(table, times[block], owners[block], self._read, self.highest, behind[block])
            behind[block] = np.where(is_missed[block], behind[block], (passed - times[block]).clip(0))
            table[owners[block], _PACE] = self.pace
            self._read += len(owners[block])
        self.disorder.add(behind[behind > 0], len(times), self.highest)
        self.missed = [number for number in range(partitions) if self._is_missed(number)]
        return behind

    def last_word(self, start: float, within_seconds: float) -> float:
        """The time of the last click, where it stands alone and is not too far ahead. Otherwise -inf."""
        reached = max(self.highest, start)
        if not len(times := self._recent[self._recent <= reached + within_seconds]):
            return -math.inf
        company = np.count_nonzero(times > times[-1] - max(_LONE_SECONDS, (times[-1] - reached) / 10))
        return float(times[-1]) if company <= max(_LONE_CLICKS, len(self._partitions)) else -math.inf

    def state(self) -> State:
        values = {"highest": self.highest, "missed": list(self.missed), "read": self._read}
        own = State(values, {"recent": self._recent, "partitions": self._partitions.copy()})
        return gather({"own": own, "disorder": self.disorder.state()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        own = saved["own"]
        self.highest, self.missed, self._read = own.values["highest"], list(own.values["missed"]), own.values["read"]
        self._recent, self._partitions = own.arrays["recent"][-_RECENT:].copy(), own.arrays["partitions"].copy()
        restore_parts({"disorder": self.disorder}, saved)

    def _front(self, start: float) -> float:
        rising = np.sort(self._recent[-_BLOCK:])
        sure = rising[-_BLOCK // 2 - 1] if len(rising) > _BLOCK // 2 else max(start, self.highest)
        step = max(_STEP_SECONDS, _STEP_GAPS * _pace(rising, 0.25, 0.5))
        ahead = rising[np.searchsorted(rising, sure) :]
        reached = int(np.argmax(np.diff(np.concatenate([[sure], ahead, [math.inf]])) > step))
        front = float(ahead[reached - 1]) if reached else -math.inf
        if front > max(start, self.highest) + FAR_SECONDS:  # that needs as many witnesses as the clock of events does
            return min(front, believed(np.sort(self._recent[-WITNESSES:])))
        return front

    def _is_missed(self, number: int) -> bool:
        """Whether a partition lags, or is silent after regular turns, and the others have not taken on its share."""
        highest, clicks, seen_at, pace, turns, absence = self._partitions[number].tolist()
        if clicks <= _BLOCK // 2 or not 0 < (lag := self.highest - highest) <= LONGEST_WAIT_SECONDS:
            return False
        since = self._read - int(seen_at)
        is_pace_known = _RECENT * pace > 2 * self.disorder.seconds
        if since >= _TAKEN_OVER_CLICKS and is_pace_known and since * pace >= _TAKEN_OVER_SHARE * lag:
            return False
        before_its_last = self._recent[: max(0, len(self._recent) - since)]
        lags = np.count_nonzero((highest < before_its_last) & (before_its_last <= self.highest)) > _LAGGING_CLICKS
        has_yet_to_catch_up = number in self.missed and lag > _MISSED_ABSENCES * (absence + 1) * pace
        return bool(
            lags or has_yet_to_catch_up or (turns >= _REGULAR_TURNS and since > _MISSED_ABSENCES * (absence + 1))
        )


def _pace(rising: np.ndarray, low: float, high: float) -> float:
    """The seconds from one click to the next, between two quantiles. 0 where there are too few to tell."""
    first, last = (int(share * (len(rising) - 1)) for share in (low, high))
    return float(rising[last] - rising[first]) / (last - first) if len(rising) >= _FEWEST_FOR_A_PACE else 0.0


@kernel
def _follow(
    table: np.ndarray, times: np.ndarray, owners: np.ndarray, read: int, credible: float, behind: np.ndarray
) -> None:
    for index, time in enumerate(times):
        row = table[owners[index]]
        behind[index] = max(0.0, row[_HIGHEST] - time)
        if time <= credible:
            row[_HIGHEST] = max(row[_HIGHEST], time)
        absence = read + index - row[_SEEN_AT]
        if absence and row[_SEEN_AT]:
            row[_TURNS] += 1
            if row[_TURNS] > _REGULAR_TURNS:  # one pause makes no habit
                absence = min(absence, _MISSED_ABSENCES * (row[_ABSENCE] + 1))
            row[_ABSENCE] += (absence - row[_ABSENCE]) / min(row[_TURNS], 32)
        row[_CLICKS], row[_SEEN_AT] = row[_CLICKS] + 1, read + index + 1
