"""Tells the clicks that are like earlier ones from those of something new, such as a day-old campaign."""

import numpy as np

from model.state import State

SAMPLE_CLICKS = 128
_COMMON_SHARE = 0.1  # of the clicks. A rarer value, whatever its rate, doesn't move that of them all by much
_KNOWN_CONVERSIONS = 40
_MOST_KEYS = 4096


class Novelty:
    def __init__(self, span_ends: np.ndarray) -> None:
        self._span_ends = span_ends
        self._since: dict[int, float] = {}  # when each value was first common. The last that were come last

    def known(
        self, keys: np.ndarray, evidence: np.ndarray, latest_keys: np.ndarray, now: float, learned_until: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each click, whether the model knows all its common values, and how many of their spans."""
        values, counts = np.unique(latest_keys, return_counts=True)
        common = np.union1d(values[counts >= _COMMON_SHARE * len(latest_keys)], [np.uint64(0)])  # 0 is the stream
        since = [min(self._since.pop(key, now), now) for key in common.tolist()]
        self._since.update(zip(common.tolist(), since, strict=True))
        while len(self._since) > _MOST_KEYS:
            del self._since[next(iter(self._since))]
        places = np.searchsorted(common, keys).clip(max=len(common) - 1)
        is_common = common[places] == keys
        newest = np.where(is_common, np.array(since)[places], since[0]).max(axis=1)
        # Half as long again, or only the first few of its clicks would have passed the last of those spans.
        spans = np.searchsorted(1.5 * self._span_ends, learned_until - newest, "right")
        is_known = ~(is_common & (evidence < _KNOWN_CONVERSIONS)).any(axis=1)
        return is_known, spans * is_known

    def state(self) -> State:
        return State({}, {"keys": np.array([*self._since], np.uint64), "since": np.array([*self._since.values()])})

    def restore(self, state: State) -> None:
        self._since = dict(zip(state.arrays["keys"].tolist(), state.arrays["since"].tolist(), strict=True))
