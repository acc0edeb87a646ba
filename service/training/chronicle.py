"""What happened where in a run, in bounded memory. Only the report reads it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.conversions.slots import slots_of
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.learner import ModelLearner
from onnstream.model.validation.importance import FieldSurvey
from onnstream.model.validation.stretches import StretchSums
from onnstream.service.training.curve import Curve
from onnstream.stream.conversions.matching import converts
from onnstream.stream.files.backlog import RejectedRow
from onnstream.stream.guard.counting import blocks_of
from onnstream.stream.guard.guard import Guard
from onnstream.stream.source import Cause
from onnstream.stream.status import CHECKS, Check

_EVENTS_AT_ONCE = 4096
_MOST_MILESTONES, _MOST_SKIPS = 512, 100
_WITNESSES = 9  # their median is a time that no stray moves
_QUICK_SHARE = 1 / 16  # of the window


class RunMilestone(NamedTuple):
    events: int  # of this run, where a row of totals is one
    read: int  # by the guard, over the model's life
    time: float  # NaN where unknown


@dataclass
class RejectedRows:
    count: int
    first: str  # as the log names the place
    last: str


class Chronicle:
    """`tries_fields` pays for the truer measure of what matters, with more scoring along the way."""

    def __init__(self, learner: ModelLearner, guard: Guard, *, tries_fields: bool) -> None:
        self._learner, self._guard, self._tries_fields = learner, guard, tries_fields
        self._missing_keys = missing_keys(learner.features.fields)
        self.events = 0
        self.survey = FieldSurvey(learner.features.inputs, learner.score)
        self.empty_values = StretchSums(len(self._missing_keys))
        self.rejected: dict[Cause, RejectedRows] = {}
        self.skips: list[tuple[int, int]] = []  # the breaker's, in events that the guard had read
        self.ready_at: dict[Check, int] = {}  # the events by which each check could first judge
        # By the place of the click, with the outcome that its row gives: within each of these many seconds.
        window = learner.conversions.settings.window_seconds if learner.conversions else None
        self.converted = {seconds: Curve() for seconds in (window, window * _QUICK_SHARE)} if window else {}
        self._milestones: list[RunMilestone] = []
        self._stride, self._latest_times = 1, np.empty(0)
        self._skipped: int | None = None
        self._end_of_watch: RunMilestone | None = None
        self._waiting: list[Batch] = []
        self._waiting_cvr: list[np.ndarray] = []

    def note(self, batch: Batch) -> None:
        """Before it is learned, or judged by the guard."""
        if not len(batch):
            return
        self._note_skips()
        if not self._milestones or self.events >= self._milestones[-1].events + self._stride:
            self._add_milestone(batch)
        if self._tries_fields and self._learner.features.label and not self._guard.breaker.is_open:
            self.survey.try_out(self._learner.with_history(batch))
        if conversions := self._learner.conversions:
            cvr, is_click = np.full(len(batch), np.nan), (batch.labels > 0) & ~np.isnan(batch.times)
            cvr[is_click] = conversions.score(slots_of(batch[is_click]))
            self._waiting_cvr.append(cvr)
        self._waiting.append(batch)
        self.events, self._latest_times = self.events + len(batch), batch.times
        if self.events - self.empty_values.events >= _EVENTS_AT_ONCE:
            self.flush()

    def note_rejected(self, rows: Iterable[RejectedRow]) -> None:
        """Their places and causes, and nothing of what they hold."""
        for _, where, fault, *_ in rows:
            alike = self.rejected.setdefault(Cause(fault.reason, fault.field), RejectedRows(0, where, where))
            alike.count, alike.last = alike.count + 1, where

    def flush(self) -> None:
        if not self._waiting:
            return
        batch, cvr = Batch.concat(self._waiting), np.concatenate([np.empty(0), *self._waiting_cvr])
        self._waiting, self._waiting_cvr = [], []
        self.empty_values.add(len(batch), self._is_empty(batch).T)
        if not self._tries_fields and self._learner.features.label:
            self.survey.keep(batch)
        for seconds, curve in self.converted.items():
            assert batch.converted_at is not None
            curve.record(converts(batch.converted_at - batch.times, seconds, batch.converted_at), batch.weights, cvr)

    def finish(self) -> None:
        """For now: more may follow."""
        self.flush()
        if self.events:
            self._note_skips()
            self._note_checks()

    def note_end_of_watch(self) -> None:
        """What the guard reads from now on is a replay, and what is noted is a holdout."""
        self.finish()
        self._end_of_watch = self._milestone(self._latest_times[-_WITNESSES:])

    def milestones(self) -> list[RunMilestone]:
        last = self._milestone(self._latest_times[-_WITNESSES:])
        return sorted([*self._milestones, self._end_of_watch or last, last])

    def _milestone(self, times: np.ndarray) -> RunMilestone:
        known = np.sort(times[~np.isnan(times)])
        read = self._end_of_watch.read if self._end_of_watch else self._guard.events_read
        return RunMilestone(self.events, read, known.item(len(known) // 2) if len(known) else math.nan)

    def _add_milestone(self, batch: Batch) -> None:
        self._milestones.append(self._milestone(batch.times[:_WITNESSES]))
        if len(self._milestones) > _MOST_MILESTONES:
            self._milestones, self._stride = self._milestones[::2], 2 * self.events // _MOST_MILESTONES
        self._note_checks()

    def _note_checks(self) -> None:
        if len(self.ready_at) < len(CHECKS):
            if self._tries_fields:  # which waits for the model anyway
                self._guard.settle()
            for check in CHECKS.keys() - self._guard.waiting_checks():
                self.ready_at.setdefault(check, self.events)

    def _note_skips(self) -> None:
        """Whatever the breaker has skipped since the last look were the latest events."""
        before, self._skipped, end = self._skipped, self._guard.breaker.skipped_events, self._guard.events_read
        if before is None or self._skipped <= before:
            return
        start = end - (self._skipped - before)
        if self.skips and (start <= self.skips[-1][1] or len(self.skips) == _MOST_SKIPS):
            start = self.skips.pop()[0]
        self.skips.append((start, end))

    def _is_empty(self, batch: Batch) -> np.ndarray:
        is_empty = np.zeros(batch.keys.shape, bool)
        for fields, keys, events in blocks_of(batch):
            is_empty[events, fields] = keys[:, : fields.stop - fields.start] == self._missing_keys[fields]
        return is_empty
