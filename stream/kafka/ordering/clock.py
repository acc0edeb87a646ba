"""A partition's time, made safe from timestamps that lie far ahead of those around them."""

import numpy as np

from model.kernels.compiling import kernel

WITNESSES = 64  # how many of the events after a leap decide whether it is real
LEAP_SECONDS = 3600.0
_LONE_LEAP_SECONDS = 180 * 86400.0


@kernel
def steady_times(times: np.ndarray, previous: float, at_end: bool, now: float, leap: float) -> np.ndarray:
    """The times, with each stray one replaced by the time before it. Stops at a leap that can't be judged yet.

    `previous` is the steady time of the event before these, or -inf. `now` is inf where the wall clock has no say.
    A step forward of more than `leap` seconds is stray if at least half of the witnesses lie that far behind it.
    """
    steady = times.copy()
    for index, time in enumerate(times):
        if time > previous + leap:
            following = times[index + 1 : index + 1 + WITNESSES]
            if len(following) < WITNESSES and not at_end:
                return steady[:index]
            if not len(following):  # with no witness, only the implausible is doubted
                far = previous + _LONE_LEAP_SECONDS < time < now - LEAP_SECONDS
                if previous > -np.inf and (far or time > now + LEAP_SECONDS):
                    steady[index] = previous
            elif 2 * np.sum(following < time - leap) >= len(following):
                steady[index] = previous if previous > -np.inf else following.min()
        previous = steady[index]
    return steady
