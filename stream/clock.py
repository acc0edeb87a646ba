"""Event time: how far a stream has come, by its own timestamps alone.

Any sender's clock may be wrong, so a time is believed only as far as most of the times around it bear it out. The
guard and the conversions read the one clock of the events, and a feed of conversions is followed by the same rule.
"""

import math

import numpy as np

from onnstream.model.state import State

WITNESSES = 256  # the latest times, of which over half must agree to move the clock
_SLACK_SECONDS = 60.0
_REACH = 4.0  # evenly spread times end two quarters past their median
# A stream that stays this far behind its highest time never was there: a large group of strays had put it there.
FAR_SECONDS = 180 * 86400.0


class EventClock:
    """What it reads depends on the times that were added, and not on how they were cut or when it was read."""

    def __init__(self) -> None:
        self._whole = np.empty(0)  # the last whole block of witnesses
        self._since: list[np.ndarray] = []  # with any NaNs, until they may fill a block
        self._count_since = 0
        self._highest = -math.inf  # of the whole blocks
        self._now: float | None = None  # once it has been worked out

    @property
    def now(self) -> float | None:
        """Where the latest times stand. It goes back when they do."""
        if self._now is None and len(latest := np.concatenate([self._whole, self._known_since()])[-WITNESSES:]):
            self._now = believed(np.sort(latest))
        return self._now

    @property
    def highest(self) -> float | None:
        """The furthest that it has come. A replay doesn't take it back."""
        highest = self._highest if (now := self.now) is None else _further(self._highest, now)
        return highest if highest > -math.inf else None

    def add(self, times: np.ndarray) -> list[float]:
        """Returns the median of each block of witnesses that these complete. NaN is no time."""
        if len(times):
            self._since.append(times.copy())
            self._count_since, self._now = self._count_since + len(times), None
        if self._count_since < WITNESSES or len(times := self._known_since()) < WITNESSES:
            return []
        self._count_since %= WITNESSES
        whole = len(times) - self._count_since
        self._whole, self._since = times[whole - WITNESSES : whole], [times[whole:]] if self._count_since else []
        blocks = np.sort(times[:whole].reshape(-1, WITNESSES))
        for rising in blocks:
            self._highest = _further(self._highest, now := believed(rising))
        self._now = None if self._count_since else now
        return blocks[:, WITNESSES // 2].tolist()

    def last_median(self) -> float | None:
        """Of the times since the last whole block, where they are enough to go by."""
        return float(np.median(times)) if len(times := self._known_since()) >= WITNESSES // 4 else None

    def start_anew(self) -> None:
        """Where it stands now is the furthest that it has come."""
        self._highest = -math.inf

    def state(self) -> State:
        return State({"highest": self._highest}, {"whole": self._whole, "since": self._known_since()})

    def restore(self, state: State) -> None:
        self._highest, self._whole = state.values["highest"], state.arrays["whole"].copy()
        self._since, self._count_since, self._now = [], 0, None
        self.add(state.arrays["since"])

    def _known_since(self) -> np.ndarray:
        times = self._since[0] if len(self._since) == 1 else np.concatenate([np.empty(0), *self._since])
        times = times[~np.isnan(times)]
        self._since, self._count_since = [times] if len(times) else [], len(times)
        return times


def _limit(rising: np.ndarray) -> float:
    """The pace comes from below the median, where no time that lies ahead can stretch it, and a few behind cannot."""
    middle = (len(rising) - 1) // 2
    median = float(rising[middle])
    return median + _REACH * (median - float(rising[(middle + 1) // 2])) + _SLACK_SECONDS


def believed(rising: np.ndarray) -> float:
    """The latest of some sorted times that is no stray."""
    limit, last = _limit(rising), float(rising[-1])
    return last if last <= limit else float(rising[np.searchsorted(rising, limit, "right") - 1])


def _further(highest: float, now: float) -> float:
    return now if now < highest - FAR_SECONDS else max(highest, now)
