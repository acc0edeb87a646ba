"""A time for each of some keys that have gone by, in fixed memory."""

import numpy as np

from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.state import State

_SLOTS = 1 << 16  # for the latest of all keys
_SAMPLES, _SAMPLE_SLOTS = 4, 1 << 14  # each sample has a sixteenth of the keys of the one before, and so lasts longer


class Traces:
    def __init__(self) -> None:
        self._keys = np.zeros(_SLOTS + _SAMPLES * _SAMPLE_SLOTS, np.uint64)
        self._times = np.zeros(len(self._keys))

    def put(self, keys: np.ndarray, times: np.ndarray) -> None:
        _put(self._keys, self._times, keys, times)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """NaN for a key that is not remembered."""
        _find(self._keys, self._times, keys, times := np.full(len(keys), np.nan))
        return times

    def weights(self, keys: np.ndarray) -> np.ndarray:
        """For keys that are remembered: how many others each stands for, where only a sample has it."""
        samples = sum((keys >> np.uint64(64 - 4 * sample) == 0 for sample in range(1, _SAMPLES + 1)), np.zeros(1))
        return np.where(self._keys[keys % _SLOTS] == keys, 1.0, 16.0**samples)

    def state(self) -> State:
        slots = np.flatnonzero(self._keys)
        return State({}, {"slots": slots.astype(np.int32), "keys": self._keys[slots], "times": self._times[slots]})

    def restore(self, state: State) -> None:
        slots = state.arrays["slots"]
        self._keys[slots], self._times[slots] = state.arrays["keys"], state.arrays["times"]


@part
def _slots(key: np.uint64) -> tuple[int, int]:
    """Among the latest, and in its sample. They are the same for a key that is in none."""
    slot, sample = np.int64(key & np.uint64(_SLOTS - 1)), 0
    while sample < _SAMPLES and key >> np.uint64(60 - 4 * sample) == 0:
        sample += 1
    return int(slot), int(_SLOTS + (sample - 1) * _SAMPLE_SLOTS + slot % _SAMPLE_SLOTS if sample else slot)


@kernel
def _put(known_keys: np.ndarray, known_times: np.ndarray, keys: np.ndarray, times: np.ndarray) -> None:
    for index, key in enumerate(keys):
        for slot in _slots(key):
            known_keys[slot], known_times[slot] = key, times[index]


@kernel
def _find(known_keys: np.ndarray, known_times: np.ndarray, keys: np.ndarray, times: np.ndarray) -> None:
    for index, key in enumerate(keys):
        for slot in _slots(key):
            if known_keys[slot] == key:
                times[index] = known_times[slot]
