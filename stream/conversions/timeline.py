"""Puts what was delivered in any order back into the order of its own times."""

import math

import numpy as np

from onnstream.model.state import State


class Timeline:
    """Holds times, each with a number, until they are asked for."""

    def __init__(self) -> None:
        self._times, self._marks = np.empty(0), np.empty(0, np.float32)  # in order
        self._added: list[tuple[np.ndarray, np.ndarray]] = []
        self._earliest_added = math.inf

    def add(self, times: np.ndarray, marks: np.ndarray | float = 0) -> None:
        if len(times):
            self._added.append((times, np.full(len(times), marks, np.float32)))
            self._earliest_added = min(self._earliest_added, float(times.min()))

    def take(self, until: float) -> tuple[np.ndarray, np.ndarray]:
        if self._earliest_added <= until:
            self._sort()
        end = np.searchsorted(self._times, until, "right")
        taken, self._times, self._marks = (self._times[:end], self._marks[:end]), self._times[end:], self._marks[end:]
        return taken

    def state(self) -> State:
        self._sort()
        return State({}, {"times": self._times, "marks": self._marks})

    def restore(self, state: State) -> None:
        self._times, self._marks = state.arrays["times"].copy(), state.arrays["marks"].copy()

    def _sort(self) -> None:
        times, marks = map(np.concatenate, zip((self._times, self._marks), *self._added, strict=True))
        order = np.argsort(times, kind="stable")
        self._times, self._marks, self._added, self._earliest_added = times[order], marks[order], [], math.inf
