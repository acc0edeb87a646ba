"""What Kafka's timestamps tell of labels that are joined upstream."""

import math

import numpy as np

_FEWEST_EVENTS = 20
_USUAL_LAG, _REPLAY_LAG = 60, 86_400  # seconds


def upstream_wait(times: np.ndarray, stamps: np.ndarray, allowed_for: float, delay: float) -> int | None:
    """The seconds from events' own times to their messages', if those are far more than is `allowed_for`.

    `delay` is the whole delay of history. A replayed log is late by days, or by ever less as it catches up.
    """
    lags = (stamps - times)[np.isfinite(stamps - times)]
    if len(lags) < _FEWEST_EVENTS or not (times[np.isfinite(times)] % 3600).any():
        return None
    shortest, longest = np.quantile(lags, [0.25, 0.9])  # a join may send its clicks at once
    is_late = shortest - allowed_for > max(_USUAL_LAG, delay / 4)
    return 10 * math.ceil(round(longest) / 10) if is_late and longest <= min(2 * shortest, _REPLAY_LAG) else None
