"""Decides whether a snapshot is fit to be served."""

import numpy as np

from model.batch import Batch
from model.state import State
from model.validation.tally import Outcomes
from model.validation.window import Window
from stream.settings import GuardSettings

_YOUNG_WINDOWS = 2  # until then the window holds scores from a model that knew next to nothing
_ENOUGH_CLICKS = 50  # with fewer, chance alone would close the gate


class Gate:
    """Judges the model on the events that it learned, so traffic that the breaker skipped is not held against it."""

    def __init__(self, settings: GuardSettings, recent_events: int) -> None:
        self._settings = settings
        self._window = Window(recent_events)
        self._young_events = _YOUNG_WINDOWS * recent_events
        self._events = 0
        self._finite = True

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._window.add(Outcomes(ctr, batch.labels, batch.weights))
        self._events += len(batch)

    def objection(self, changes_are_finite: bool) -> str | None:
        """Why the model must not be served now, if so."""
        self._finite &= changes_are_finite  # a later snapshot still holds the rows that an earlier one changed
        if not self._finite:
            return "its weights are not finite"
        if not self._events:
            return "it has learned nothing yet"
        recent = self._window.metrics()
        fewer, more = sorted((recent.clicks, recent.predicted_clicks))
        # Weights make no more evidence, so the clicks count as if the mean weight were 1.
        if self._events < self._young_events or more * recent.events <= _ENOUGH_CLICKS * recent.weight:
            return None
        if more > fewer * self._settings.max_miscalibration:
            return f"it predicted {recent.predicted_clicks:,.0f} recent clicks, and {recent.clicks:,.0f} came"
        if (entropy := recent.normalized_entropy or 0) > self._settings.max_normalized_entropy:
            return f"its recent logloss is {entropy:.2f} times that of a constant"
        return None

    def state(self) -> State:
        return State({"events": self._events, "finite": self._finite}, self._window.state().arrays)

    def restore(self, state: State) -> None:
        self._events, self._finite = state.values["events"], state.values["finite"]
        self._window.restore(state)
