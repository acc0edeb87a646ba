"""Decides whether `cvr` is fit to bid on."""

from collections.abc import Mapping

from onnstream.model.state import State
from onnstream.stream.conversions.measures import Measures

_ENOUGH_CONVERSIONS = 100  # their count is then within a tenth
_LASTING_SPAN = 6  # by an eighth of the window, a slow tail behind the quick conversions has shown


class ConversionGate:
    def __init__(self, measures: Measures, max_miscalibration: float) -> None:
        self.is_finite = True  # a later snapshot still holds the rows that an earlier one changed
        self._measures, self._max_miscalibration = measures, max_miscalibration
        self.is_grown = self._stays_grown = False

    def update(self) -> None:
        """After teaching."""
        if not self._stays_grown:
            span = self._measures.levelled_off_by()
            self.is_grown = self._measures.conversions >= _ENOUGH_CONVERSIONS and span is not None
            self._stays_grown = self.is_grown and (span or 0) >= _LASTING_SPAN

    def objection(self, outcomes: Mapping[str, int], waiting: int) -> str | None:
        learned, calibration = self._measures.conversions, self._measures.so_far()[2]
        if not self.is_finite:
            return "its weights are not finite"
        if not (learned or outcomes["matched"] or outcomes["early"]):
            others = sum(outcomes.values()) + waiting
            return f"none of {others:,} conversions has fitted a click yet" if others else "no conversion has come yet"
        if learned < _ENOUGH_CONVERSIONS:
            return f"it has learned {learned:,} conversions, and needs {_ENOUGH_CONVERSIONS}"
        if not self.is_grown:
            return "its oldest clicks are still converting, so how many will in the end is unknown"
        if calibration and not 1 / self._max_miscalibration <= calibration <= self._max_miscalibration:
            return f"it lately expected {calibration:.2f} times the conversions that came"
        return None

    def state(self) -> State:
        return State({"is_finite": self.is_finite, "stays_grown": self._stays_grown})

    def restore(self, state: State) -> None:
        self.is_finite = state.values["is_finite"]
        self.is_grown = self._stays_grown = state.values["stays_grown"]
        self.update()
