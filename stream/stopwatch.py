"""Shares the learning thread's time out among its stages."""

import time
from typing import get_args

from stream.status import Stage


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
        self.restart()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, stage: Stage) -> None:
        """The time since the last lap was spent in this stage."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now
