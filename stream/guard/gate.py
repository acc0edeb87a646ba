"""Decides whether a snapshot is fit to be served."""

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.model.validation.deferred import PIECE_EVENTS, Deferred
from onnstream.model.validation.tally import Outcomes
from onnstream.model.validation.window import Window
from onnstream.stream.settings import GuardSettings

_YOUNG_WINDOWS = 2  # until then the window holds scores from a model that knew next to nothing
_WINDOW_CLICKS = 150
_ENOUGH_CLICKS = 50  # with fewer, chance alone would close the gate
_ONE_LABEL = 100  # so many events with one label give no price


class Gate:
    """Judges the model on the events that it learned, so traffic that the breaker skipped is not held against it."""

    def __init__(self, settings: GuardSettings, recent_events: int) -> None:
        self._settings, self._recent_events = settings, recent_events
        self._window = Window(recent_events, _WINDOW_CLICKS)
        self._events = self._non_clicks = 0
        self._accepted_at = 0  # the events learned by then
        self._finite = True
        self._deferred = Deferred()

    @property
    def is_young(self) -> bool:
        """Whether it cannot judge the scores yet."""
        self._enter()
        return self._events - self._accepted_at < _YOUNG_WINDOWS * self._window.events

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._deferred.add(ctr, batch.labels, batch.weights)
        if self._deferred.events >= PIECE_EVENTS:
            self._enter()

    def objection(self, changes_are_finite: bool, unlabelled: int = 0) -> str | None:
        """Why the model must not be served now, if so. `unlabelled` counts the events rejected for their label."""
        self._enter()
        self._finite &= changes_are_finite  # a later snapshot still holds the rows that an earlier one changed
        if not self._finite:
            return "its weights are not finite"
        if not self._events:
            return "it has learned nothing yet"
        if self._non_clicks < min(unlabelled, self._events / 10):
            return (
                f"it has learned next to nothing but clicks, and {unlabelled:,} events were rejected for their label. "
                "If the label is left out when it is 0, give it the value 0 under [features] defaults"
            )
        if not self._non_clicks and self._events >= _ONE_LABEL:
            return "it has learned only clicks. The stream needs the impressions that were not clicked too"
        if self._non_clicks == self._events >= _ONE_LABEL:
            return "it has learned no click yet"
        return None if self.is_young else self._objection_to_scores()

    def accept(self) -> None:
        """A change of the click rate is real, so the scores that it surprised say nothing against the model."""
        self._enter()
        self._window, self._accepted_at = Window(self._recent_events, _WINDOW_CLICKS), self._events

    def state(self) -> State:
        self._enter()
        values = {"events": self._events, "finite": self._finite, "non_clicks": self._non_clicks}
        return State(values | {"accepted_at": self._accepted_at}, self._window.state().arrays)

    def restore(self, state: State) -> None:
        self._events, self._finite = state.values["events"], state.values["finite"]
        self._accepted_at, self._non_clicks = state.values["accepted_at"], state.values["non_clicks"]
        self._window.restore(state)
        self._deferred = Deferred()

    def _enter(self) -> None:
        if self._deferred.events:
            self._window.add(scored := Outcomes(*self._deferred.take()))
            self._events += len(scored.labels)
            self._non_clicks += int(np.count_nonzero(scored.labels == 0))

    def _objection_to_scores(self) -> str | None:
        recent = self._window.metrics()
        fewer, more = sorted((recent.clicks, recent.predicted_clicks))
        # Weights make no more evidence, so predicted clicks count as if the mean weight were 1.
        if max(self._window.clicks, recent.predicted_clicks * recent.events / recent.weight) <= _ENOUGH_CLICKS:
            return None
        if more > fewer * self._settings.max_miscalibration:
            return f"it predicted {recent.predicted_clicks:,.0f} recent clicks, and {recent.clicks:,.0f} came"
        if (entropy := recent.normalized_entropy or 0) > self._settings.max_normalized_entropy:
            return f"its recent logloss is {entropy:.2f} times that of a constant"
        return None
