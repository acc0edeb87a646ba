"""The stretch of event time that a source has taught, so that another source's copies of its events can be told.

An event inside the period counts as taught. At its two ends, where other events may share a time, and outside it,
where stray times lie, each taught event is remembered by a digest.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State

MOST_TIES = 1 << 18  # events remembered at each end
_MOST_STRAYS = 1 << 14
_WINDOW = 256  # events whose times vouch for each other
_MOST_PENDING = 8192
_MOST_UNTIMED = 64
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Period:
    def __init__(self, fields: Sequence[str], saved: State | None = None) -> None:
        self._fields = list(fields)
        self._first, self._last = math.inf, -math.inf  # of the whole windows
        self._recent = np.empty(0)  # the times of the last whole window, and those since
        self._times, self._digests = np.empty(0), np.empty(0, np.uint64)
        self._untimed = 0  # events since the last that had a time
        self._goes_by_time_alone = False  # the digests were of other fields
        self._pending: list[Batch] = []
        self._pending_events = 0
        self._unmet: Counter[tuple[float, int]] | None = None  # the remembered events, once they are looked for
        self._bounds: tuple[float, float] | None = None
        self._distinct_times = np.empty(0)
        if saved:
            self._restore(saved)

    @classmethod
    def between(cls, fields: Sequence[str], first: float, last: float) -> "Period":
        """All the events strictly between two times."""
        period = cls(fields)
        period._first, period._last = first, last
        return period

    @property
    def first(self) -> float:
        return self._settled_bounds()[0]

    @property
    def last(self) -> float:
        """Stray times are left out. It is -inf until an event has had a time."""
        return self._settled_bounds()[1]

    @property
    def has_untimed_end(self) -> bool:
        return self.last == -math.inf or self._untimed >= _MOST_UNTIMED

    @property
    def untimed_events(self) -> int:
        """Since the last that had a time."""
        self._settle()
        return self._untimed

    def crowded_times(self) -> list[float]:
        """The ends at which more events lie than are remembered."""
        return [end for end in self._settled_bounds() if np.count_nonzero(self._times == end) >= MOST_TIES]

    def add(self, batch: Batch) -> None:
        if len(batch):
            self._pending.append(batch)
            self._pending_events += len(batch)
        if self._pending_events >= _MOST_PENDING:
            self._settle()

    def match(self, batch: Batch) -> np.ndarray:
        """A mask of the events that were taught. Each that is remembered matches only once."""
        first, last = self._settled_bounds()
        is_taught = (first < batch.times) & (batch.times < last)
        if self._unmet is None:
            self._unmet = Counter(zip(self._times.tolist(), self._digests.tolist(), strict=True))
            self._distinct_times = np.append(np.unique(self._times), math.nan)
        has_twin = self._distinct_times[np.searchsorted(self._distinct_times, batch.times)] == batch.times
        if len(suspects := np.flatnonzero(has_twin & ~is_taught)):
            keys = zip(batch.times[suspects].tolist(), self._digests_of(batch[suspects]).tolist(), strict=True)
            for suspect, key in zip(suspects.tolist(), keys, strict=True):
                if self._unmet[key] > 0:
                    self._unmet[key] -= 1
                    is_taught[suspect] = True
        return is_taught

    def state(self) -> State:
        self._settle()
        times, digests = self._remembered()
        arrays = {"ends": np.array([self._first, self._last]), "recent": self._recent}
        values = {"fields": None if self._goes_by_time_alone else self._fields, "untimed": self._untimed}
        return State(values, arrays | {"times": times, "digests": digests})

    def _restore(self, saved: State) -> None:
        self._first, self._last = saved.arrays["ends"].tolist()
        self._recent, self._times, self._digests = (saved.arrays[key].copy() for key in ("recent", "times", "digests"))
        self._untimed = saved.values["untimed"]
        if len(self._times) and saved.values["fields"] != self._fields:
            self._goes_by_time_alone = True
            self._digests[:] = 0

    def _remembered(self) -> tuple[np.ndarray, np.ndarray]:
        if self._unmet is None:
            return self._times, self._digests
        unmet = np.array(sorted(self._unmet.elements()), [("time", np.float64), ("digest", np.uint64)])
        return unmet["time"].copy(), unmet["digest"].copy()

    def _settled_bounds(self) -> tuple[float, float]:
        self._settle()
        if self._bounds is None:
            first, last = _believed(self._recent[None, -_WINDOW:])
            self._bounds = min(self._first, first), max(self._last, last)
        return self._bounds

    def _settle(self) -> None:
        """Takes in the events that were added. Windows go by count, so it doesn't matter when."""
        if not self._pending:
            return
        batches, self._pending, self._pending_events = self._pending, [], 0
        all_times = np.concatenate([batch.times for batch in batches])
        timed = np.flatnonzero(~np.isnan(all_times))
        self._untimed = len(all_times) - 1 - int(timed[-1]) if len(timed) else self._untimed + len(all_times)
        recent = np.concatenate([self._recent, all_times[timed]])
        whole = len(recent) - len(recent) % _WINDOW
        first, last = _believed(recent[:whole].reshape(-1, _WINDOW))
        self._first, self._last = min(self._first, first), max(self._last, last)
        self._recent, self._bounds = recent[max(0, whole - _WINDOW) :], None

        is_new, bounds = self._is_not_inside(all_times), np.cumsum([0, *map(len, batches)])
        with_new = np.logical_or.reduceat(is_new, bounds[:-1]).nonzero()[0].tolist()
        new = [batches[at][is_new[bounds[at] : bounds[at + 1]].nonzero()[0]] for at in with_new]
        times, digests = self._remembered()
        times = np.concatenate([times, *(batch.times for batch in new)])
        digests = np.concatenate([digests, *map(self._digests_of, new)])
        kept = self._worth_keeping(times)
        self._times, self._digests, self._unmet = times[kept], digests[kept], None

    def _is_not_inside(self, times: np.ndarray) -> np.ndarray:
        return (times <= self._first) | (times >= self._last)

    def _worth_keeping(self, times: np.ndarray) -> np.ndarray:
        kept = np.zeros(len(times), bool)
        for end in (self._first, self._last):
            kept[np.flatnonzero(times == end)[:MOST_TIES]] = True
        kept[np.flatnonzero((times < self._first) | (times > self._last))[-_MOST_STRAYS:]] = True
        return kept

    def _digests_of(self, batch: Batch) -> np.ndarray:
        """Of the fields alone: a file and the join may disagree on a late click."""
        if self._goes_by_time_alone:
            return np.zeros(len(batch), np.uint64)
        digests = batch.keys.sum(axis=1, dtype=np.uint64)
        np.add.at(digests, np.arange(len(batch)).repeat(batch.bag_sizes.sum(axis=1)), batch.bag_keys)
        for scales in np.nan_to_num(batch.scales).T:
            digests = digests * _MIXER + scales.view(np.uint32)
        return digests * _MIXER  # or that of an event with one field would be its key


def _believed(windows: np.ndarray) -> tuple[float, float]:
    """The earliest and latest time that lies no further from its window's middle than an even flow would put it."""
    if not (size := windows.shape[1]) or not len(windows):
        return math.inf, -math.inf
    rising = np.sort(windows)
    low, middle, high = (rising[:, [(size - 1) * quarters // 4]] for quarters in (1, 2, 3))
    earliest, latest = middle - 4 * (high - middle), middle + 4 * (middle - low)
    return float(rising[rising >= earliest].min()), float(rising[rising <= latest].max())
