"""A partition's time, made safe from timestamps that lie far ahead of those that follow them."""

import numpy as np

from onnstream.model.kernels.compiling import kernel, part

WITNESSES, _MOST_WITNESSES = 64, 1024  # how many of the events after a leap decide whether it is real, and a long one
_LEAP_SECONDS, LONG_LEAP_SECONDS, FAR_SECONDS = 60.0, 3600.0, 180 * 86400.0


def steady_times(times: np.ndarray, count: int, previous: float, at_end: bool) -> np.ndarray:
    """The first times, with each stray one replaced by a time beside it. Stops where witnesses are yet to be fetched.

    `previous` is the steady time of the event before these, or -inf. In an old checkpoint it may be a stray itself.
    """
    steady = times[: min(count, len(times) if at_end else max(0, len(times) - WITNESSES))].copy()
    return steady[: _replace_strays(steady, times, previous, at_end, np.empty(_MOST_WITNESSES))]


@kernel
def _replace_strays(steady: np.ndarray, times: np.ndarray, previous: float, at_end: bool, room: np.ndarray) -> int:
    for index in range(len(steady)):
        time, last, left = times[index], times[min(index + WITNESSES, len(times) - 1)], len(times) - index - 1
        if left and (time > previous + _LEAP_SECONDS or time > last + FAR_SECONDS):
            limit = _limit(times[index + 1 : index + 1 + WITNESSES], time, room)
            if -np.inf < previous + LONG_LEAP_SECONDS < time <= limit:
                if left < _MOST_WITNESSES and not at_end:
                    return index
                limit = _limit(times[index + 1 : index + 1 + _MOST_WITNESSES], time, room)
            if time > limit:
                steady[index] = max(previous, room[0]) if previous <= limit else room[(min(left, WITNESSES) - 1) // 2]
            elif left < WITNESSES and 2 * abs(last - previous) < time - previous - 2 * _LEAP_SECONDS:
                steady[index] = previous  # the partition has come back, after more strays than followed them
        previous = steady[index]
    return len(steady)


@part
def _limit(witnesses: np.ndarray, time: float, rising: np.ndarray) -> float:
    """As far as `stream.clock.believed` lets a time lie past these, which it sorts. Infinite if this one is near."""
    behind, count = 0, len(witnesses)
    for index in range(count):
        behind += witnesses[index] < time - _LEAP_SECONDS
    if 2 * behind < count:
        return np.inf
    for index in range(count):  # by insertion, since they are mostly in order
        place = index
        while place and rising[place - 1] > witnesses[index]:
            rising[place], place = rising[place - 1], place - 1
        rising[place] = witnesses[index]
    middle = (count - 1) // 2
    return rising[middle] + 4 * (rising[middle] - rising[(middle + 1) // 2]) + _LEAP_SECONDS
