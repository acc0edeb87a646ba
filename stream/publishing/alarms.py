"""The snapshots that cannot wait for the clock, since the guard has just found something."""

from typing import Literal

from onnstream.stream.guard.guard import Guard

Alarm = Literal["trip", "hold", "rejected"]


class Alarms:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._known = self._look()
        self._known["hold"] = None  # the store may not know of a hold that a crash interrupted
        self._doubted = self._doubts()

    def take(self) -> set[Alarm]:
        """Those that are new."""
        before, self._known = self._known, self._look()
        if self._known == before:  # as after almost every batch
            return set()
        return {alarm for alarm, mark in self._known.items() if mark not in (None, before[alarm])}

    def has_begun_to_doubt(self) -> bool:
        """Whether the events that are about to be learned are the first of a serious doubt."""
        before, self._doubted = self._doubted, self._doubts()
        return self._doubted and not before

    def _doubts(self) -> bool:
        return self._guard.doubted_since is not None and self._guard.hold.since is None

    def _look(self) -> dict[Alarm, int | None]:
        guard = self._guard
        has_rejected = any(warning.kind == "rejected" for warning in guard.warnings())
        return {"trip": guard.breaker.opened_at, "hold": guard.hold.since, "rejected": 1 if has_rejected else None}
