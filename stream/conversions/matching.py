"""Finds each conversion's click by its ID, and judges it by its own time."""

import numpy as np

# A feed may give the date alone, or another zone's time. Any earlier than this, a time is none at all.
EARLY_SECONDS = 86400.0


def converts(delays: np.ndarray, window_seconds: float) -> np.ndarray:
    """Whether a conversion so long after its click counts."""
    return (delays > -EARLY_SECONDS) & (delays <= window_seconds)
