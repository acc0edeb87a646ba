"""A finished run, as the report's sections share it."""

from functools import cached_property

from onnstream.model.state import Output
from onnstream.model.validation.pricing import Pricing
from onnstream.service.training.report.places import EventSpan, Places
from onnstream.service.training.report.steps import RateStep, find_step
from onnstream.service.training.trial import Trial
from onnstream.stream.warnings import MOST_REMEMBERED, Episode, Moment


class FinishedRun:
    def __init__(self, trial: Trial) -> None:
        assert trial.chronicle
        self.trial, self.chronicle, self.guard = trial, trial.chronicle, trial.loop.trainer.guard
        self.places = Places(trial.chronicle.milestones())

    @cached_property
    def inherited(self) -> list[Episode]:
        """The warnings that stand from before this run."""
        raised = self.trial.warnings
        if len(raised) == MOST_REMEMBERED:  # then they can't be told from later ones
            return []
        return [Episode(each, Moment()) for each in self.guard.warnings() if each not in raised]

    @property
    def episodes(self) -> list[Episode]:
        return [*self.inherited, *self.guard.watch.warnings.episodes]

    @cached_property
    def pricing(self) -> dict[Output, Pricing]:
        return self.trial.pricing()

    @cached_property
    def click_step(self) -> RateStep | None:
        curve = self.trial.card.curve
        return find_step(curve.course(), curve.click_weight) if self.trial.has_clicks else None

    @cached_property
    def conversion_step(self) -> tuple[float, RateStep] | None:
        """With the seconds within which it counts a conversion. A click is left out until they have passed."""
        for seconds, curve in self.chronicle.converted.items():
            course = curve.course(until=self.places.closed_by(seconds))
            if step := find_step(course, curve.click_weight):
                lasts = step.span.end == course.ends[course.weight > 0][-1]
                return seconds, step._replace(span=EventSpan(step.span.start, self.places.events)) if lasts else step
        return None

    def changed_until(self, output: Output) -> int:
        """The events by the end of the last abrupt change in that output's rate, or 0 if there was none."""
        kind = "rate_shift" if output == "ctr" else "conversion_shift"
        step = self.click_step if output == "ctr" else self.conversion_step and self.conversion_step[1]
        ends = [
            self.places.of_read(each.ended.events) if each.ended else self.places.events
            for each in self.episodes
            if each.warning.kind == kind
        ]
        return max([*ends, step.span.end if step else 0])
