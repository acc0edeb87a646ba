"""Counts bad input by reason, and logs it without flooding the log."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping

log = logging.getLogger(__name__)

_LOGGED_AT_ONCE = 20  # of each reason
_SECONDS_BETWEEN_LINES = 10.0


class Rejections:
    def __init__(self, earlier: Mapping[str, int] | None = None) -> None:
        """`earlier` holds the counts of a checkpoint."""
        self.counts = Counter(earlier or {})
        self._since_start: Counter[str] = Counter()
        self._unlogged: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}

    def add(self, reason: str, where: str, detail: str) -> None:
        self.counts[reason] += 1
        self._since_start[reason] += 1
        now = time.monotonic()
        too_soon = now - self._logged_at.get(reason, -math.inf) < _SECONDS_BETWEEN_LINES
        if too_soon and self._since_start[reason] > _LOGGED_AT_ONCE:
            self._unlogged[reason] += 1
            return
        self._logged_at[reason] = now
        unlogged = self._unlogged.pop(reason, 0)
        others = f" (and {unlogged:,} more like it since the last line)" if unlogged else ""
        log.warning("%s: rejected (%s): %s%s", where, reason, detail, others)
