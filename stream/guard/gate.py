"""Decides whether a snapshot is fit to be served."""

from dataclasses import asdict, dataclass, field

import msgspec
import numpy as np

from model.batch import Batch
from model.state import State
from model.validation.tally import Outcomes
from model.validation.window import Window
from stream.guard.evidence import KnownRange, odds_of
from stream.settings import GuardSettings

_YOUNG_WINDOWS = 2  # until then the window holds scores from a model that knew next to nothing
_ENOUGH_CLICKS = 50  # with fewer, chance alone would close the gate
_SPELL_CLICKS = 100  # expected of a spell of events
_USUAL_SPELLS = 16
_RECOVERED = 1.5  # the odds are back once they are within this ratio of the usual ones


@dataclass
class _Level:
    """The click rate that the gate is used to. A model that fits broken data passes every check of its scores."""

    usual: float | None = None
    known: KnownRange = field(default_factory=KnownRange)
    spell: list[float] = field(default_factory=lambda: [0.0] * 5)  # events, clicks; weight, its clicks, its scores
    spell_events: float | None = None
    spells: int = 0
    last_rate: float | None = None  # of the spell before, which may hold the start of a change and so isn't trusted yet
    shut_at: int | None = None  # the events learned when the rate left it
    shut_rate: float = 0.0


class Gate:
    """Judges the model on the events that it learned, so traffic that the breaker skipped is not held against it."""

    def __init__(self, settings: GuardSettings, recent_events: int) -> None:
        self._settings, self._recent_events = settings, recent_events
        self._window = Window(recent_events)
        self._events = 0
        self._non_clicks = 0
        self._finite = True
        self._level = _Level()

    @property
    def shut_at(self) -> int | None:
        """Set while it stays shut until the traffic recovers."""
        return self._level.shut_at

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        labels, weights, spell = batch.labels, batch.weights, self._level.spell
        self._window.add(Outcomes(ctr, labels, weights))
        clicks = np.count_nonzero(labels)
        self._events += len(batch)
        self._non_clicks += int(len(batch) - clicks)
        amounts = len(batch), int(clicks), float(weights.sum()), float(weights.dot(labels)), float(weights.dot(ctr))
        for place, amount in enumerate(amounts):
            spell[place] += amount
        length = self._level.spell_events
        if min(spell[1], spell[0] - spell[1]) >= _SPELL_CLICKS or (length and spell[0] >= length):
            self._end_spell()

    def objection(self, changes_are_finite: bool, unlabelled: int = 0) -> str | None:
        """Why the model must not be served now, if so. `unlabelled` counts the events rejected for their label."""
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
        if not self._non_clicks and self._events >= _SPELL_CLICKS:
            return "it has learned only clicks. The stream needs the impressions that were not clicked too"
        objection, level = self._objection_to_scores(), self._level
        if objection or level.shut_at is None:
            return objection
        return (
            f"the click rate went from {100 * (level.usual or 0):.3g}% to {100 * level.shut_rate:.3g}%, and the model "
            "has followed it. Mend the click tracking or, if the change is real, run `onnstream accept`"
        )

    def accept(self) -> None:
        self._level, self._window = _Level(), Window(self._recent_events)

    def state(self) -> State:
        values = {"events": self._events, "finite": self._finite, "non_clicks": self._non_clicks}
        return State(values | {"level": asdict(self._level)}, self._window.state().arrays)

    def restore(self, state: State) -> None:
        self._events, self._finite = state.values["events"], state.values["finite"]
        self._window.restore(state)
        if "level" in state.values:
            self._non_clicks, self._level = state.values["non_clicks"], msgspec.convert(state.values["level"], _Level)
        else:  # format 1
            recent = self._window.metrics()
            self._non_clicks = round(self._events * (1 - (recent.observed_ctr or 0)))

    def _objection_to_scores(self) -> str | None:
        recent, level, bound = self._window.metrics(), self._level, self._settings.max_miscalibration
        fewer, more = sorted((recent.clicks, recent.predicted_clicks))
        # Weights make no more evidence, so the clicks count as if the mean weight were 1.
        if (
            self._events < _YOUNG_WINDOWS * self._recent_events
            or more * recent.events <= _ENOUGH_CLICKS * recent.weight
        ):
            return None
        if more > fewer * bound:
            rate = recent.observed_ctr or 0.0
            if level.usual and level.shut_at is None and not _is_near(rate, level.usual, bound):
                level.shut_at, level.shut_rate = self._events, rate
            return f"it predicted {recent.predicted_clicks:,.0f} recent clicks, and {recent.clicks:,.0f} came"
        if (entropy := recent.normalized_entropy or 0) > self._settings.max_normalized_entropy:
            return f"its recent logloss is {entropy:.2f} times that of a constant"
        return None

    def _end_spell(self) -> None:
        level, settings = self._level, self._settings
        (events, clicks, weight, clicked, scored), level.spell = level.spell, [0.0] * 5
        rate, predicted = clicked / weight, scored / weight
        if level.usual and level.shut_at is not None:
            if _is_near(rate, level.usual, _RECOVERED) and _is_near(predicted, level.usual, _RECOVERED):
                level.shut_at = level.last_rate = None
            return
        if level.usual and not _is_near(rate, predicted, settings.max_miscalibration):
            ratio = odds_of(rate) / odds_of(level.usual)
            has_leapt = not 1 / settings.max_fall < ratio < settings.max_rise
            if has_leapt and level.known.excludes(rate):
                level.shut_at, level.shut_rate = self._events, rate
                return
        if level.last_rate is not None:
            level.spells += 1
            level.usual = (level.usual or 0) + (level.last_rate - (level.usual or 0)) / min(level.spells, _USUAL_SPELLS)
            level.known.add(level.last_rate, clicks=_SPELL_CLICKS)
        level.last_rate = rate
        length = events * _SPELL_CLICKS / max(min(clicks, events - clicks), _SPELL_CLICKS / 2)
        level.spell_events = length if level.spell_events is None else (3 * level.spell_events + length) / 4


def _is_near(rate: float, other: float, ratio: float) -> bool:
    return 1 / ratio <= odds_of(rate) / odds_of(other) <= ratio
