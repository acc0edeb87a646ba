"""Tells the clicks that are like earlier ones from those of something new, such as a day-old campaign."""

from typing import NamedTuple

import numpy as np

from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues

SAMPLE_CLICKS = 128
# Of the clicks. A rarer value, whatever its rate, doesn't move that of them all by much, but several new ones may.
_COMMON_SHARE, _NEW_SHARE = 0.1, 0.015
_KNOWN_CONVERSIONS, _SETTLED_CONVERSIONS = 40, 200
_MOST_KEYS = 4096


class Familiarity(NamedTuple):
    """For each click, by the least of its common values."""

    is_known: np.ndarray  # well enough to tell if it stops converting
    is_settled: np.ndarray  # and to tell if it converts half or twice as often
    spans: np.ndarray  # of which anything can be expected
    known_values: np.ndarray  # not by click: the keys of the common values that are known


class Novelty:
    def __init__(self, span_ends: np.ndarray, settling_seconds: float) -> None:
        self._span_ends, self._settling = span_ends, settling_seconds
        self._since: dict[int, float] = {}  # when each value was first common. The last that were come last

    def familiarity(
        self, keys: np.ndarray, evidence: np.ndarray, latest_keys: np.ndarray, now: float, learned_until: float
    ) -> Familiarity:
        values, counts = np.unique(np.append(latest_keys, np.uint64(0)), return_counts=True)  # 0 is the stream
        counts[0] -= 1
        is_frequent = (counts >= max(2, _NEW_SHARE * len(latest_keys))) | (values == 0)
        common, counts = values[is_frequent], counts[is_frequent]
        since = [min(self._since.pop(key, now), now) for key in common.tolist()]
        self._since.update(zip(common.tolist(), since, strict=True))
        while len(self._since) > _MOST_KEYS:
            del self._since[next(iter(self._since))]
        places = np.searchsorted(common, keys).clip(max=len(common) - 1)
        is_large = counts >= _COMMON_SHARE * len(latest_keys)
        is_new = np.array(since) > since[0] + self._settling
        is_common = (common[places] == keys) & (is_large | is_new)[places]
        age = learned_until - np.where(is_common, np.array(since)[places], since[0]).max(axis=1)
        least = np.where(is_common, evidence, np.inf).min(axis=1)
        # Half as long again, or only the first few of its clicks would have passed the last of those spans.
        spans, is_known = np.searchsorted(1.5 * self._span_ends, age, "right"), least >= _KNOWN_CONVERSIONS
        is_settled = (least >= _SETTLED_CONVERSIONS) & (age >= self._settling)
        known = np.unique(places[is_common & (evidence >= _KNOWN_CONVERSIONS)])
        # One that is on every click is no segment.
        is_part = (counts[known] < len(latest_keys)) & is_large[known]
        return Familiarity(is_known, is_settled, spans * is_known, common[known[is_part & (known > 0)]])

    def forget(self, values: ForgottenValues) -> None:
        self._since = {key: since for key, since in self._since.items() if not values.has_key(key)}

    def state(self) -> State:
        return State({}, {"keys": np.array([*self._since], np.uint64), "since": np.array([*self._since.values()])})

    def restore(self, state: State) -> None:
        self._since = dict(zip(state.arrays["keys"].tolist(), state.arrays["since"].tolist(), strict=True))
