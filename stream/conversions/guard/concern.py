"""One warning of `cvr`, from being raised until the feed recovers or the change is accepted."""

from typing import Literal

from onnstream.stream.settings import WarningKind
from onnstream.stream.warnings import Moment, Standing, Warnings

# While it is `accepted`, the same change raises nothing again.
Course = Literal["sound", "raised", "accepted"]


class Concern:
    def __init__(self, warnings: Warnings, kind: WarningKind, key: int = 0) -> None:
        self.kind = kind
        self.course: Course = "sound"
        self._warnings, self._key = warnings, key

    @property
    def is_just_accepted(self) -> bool:
        return self.course == "raised" and not self._standing()

    def update(self, now: Moment) -> None:
        if self.is_just_accepted:
            self.course = "accepted"
        elif self.course == "sound" and (standing := self._standing()):
            self._warnings.note(standing, now, recovered=True, calm_looks=1)

    def warn(self, what: str, since: float, now: Moment, *, field: str | None = None, value: str | None = None) -> None:
        if self.course == "sound":
            self.course = "raised"
            began = Moment(now.events, since)
            self._warnings.add(self.kind, what, began, now, 0.0, field=field, value=value, key=self._key, output="cvr")

    def end(self, now: Moment) -> None:
        self.course = "sound"
        self.update(now)

    def _standing(self) -> Standing | None:
        return next((each for each in self._warnings.of(self.kind, "cvr") if each.key == self._key), None)
