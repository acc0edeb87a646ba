"""The watches over a feed of conversions together: how far teaching may go, and which warnings hold `cvr`."""

import math
from collections.abc import Collection

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.conversions.learner import ConversionLearner
from onnstream.model.conversions.slots import Slots
from onnstream.model.conversions.weights import SPANS, span_ends
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State, Stateful, gather, scatter
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.conversions.guard.anchor import Anchor
from onnstream.stream.conversions.guard.cohorts import Cohorts
from onnstream.stream.conversions.guard.concern import Concern
from onnstream.stream.conversions.guard.novelty import SAMPLE_CLICKS, Novelty
from onnstream.stream.conversions.guard.offsets import OffsetWatch
from onnstream.stream.conversions.guard.reuse import ReuseWatch
from onnstream.stream.conversions.guard.segments import Segments
from onnstream.stream.conversions.guard.shifts import ShiftWatch
from onnstream.stream.conversions.guard.unmatched import UnmatchedWatch
from onnstream.stream.conversions.matching import Converted
from onnstream.stream.conversions.outages import Outages
from onnstream.stream.conversions.waiting import IGNORED, SETTLED, ClickBlock
from onnstream.stream.settings import WarningKind
from onnstream.stream.warnings import Moment, Warnings

# People buy at some hours more than at others, so a change is sure only once it has outlasted a day, or some windows.
_PATIENCE_SECONDS, _PATIENCE_WINDOWS = 36 * 3600.0, 3

_Watch = ShiftWatch | UnmatchedWatch | OffsetWatch | ReuseWatch


class FeedWatch:
    def __init__(
        self,
        learner: ConversionLearner,
        features: FeatureSettings,
        outages: Outages,
        warnings: Warnings,
        hold_on: Collection[WarningKind],
    ) -> None:
        ends = span_ends(window := learner.settings.window_seconds)
        self._learner, self._outages, self._hold_on = learner, outages, hold_on
        patience = min(_PATIENCE_SECONDS, _PATIENCE_WINDOWS * window)
        self._novelty, self._anchor = Novelty(ends, patience / 3), Anchor(learner, patience)
        self._cohorts = Cohorts(ends, Segments(features))
        self._silence = Concern(warnings, "conversion_shift", key=1)
        self._shifts = ShiftWatch(Concern(warnings, "conversion_shift"), self._cohorts, outages, window, patience)
        self._unmatched = UnmatchedWatch(Concern(warnings, "feedback_unmatched"), patience)
        self.reuse = ReuseWatch(Concern(warnings, "id_reused"))
        self.offsets = OffsetWatch(Concern(warnings, "feedback_unmatched", key=1), window)
        self._watches: tuple[_Watch, ...] = self._shifts, self._unmatched, self.offsets, self.reuse
        self._concerns = self._silence, *(watch.concern for watch in self._watches)
        self._faulty_since: list[float | None] = [None] * len(self._watches)  # as of the last look
        self._looked_until = -math.inf

    @property
    def is_just_accepted(self) -> bool:
        return any(concern.is_just_accepted for concern in self._concerns)

    @property
    def teachable_until(self) -> float:
        """The start of the earliest change that is doubted or that holds."""
        watches = [each for each in self._watches if each.concern.kind in self._hold_on]
        if any(watch.concern.course == "raised" and watch.since is None for watch in watches):
            return -math.inf
        starts = (watch.since for watch in watches if watch.concern.course != "accepted")
        return min((since for since in starts if since is not None), default=math.inf)

    def held_by(self) -> tuple[WarningKind, ...]:
        raised = (each for each in self._concerns if each.course == "raised" and not each.is_just_accepted)
        return tuple(dict.fromkeys(concern.kind for concern in raised if concern.kind in self._hold_on))

    def expect(self, block: ClickBlock, places: np.ndarray, now: float, learned_until: float) -> np.ndarray:
        """Notes in the block how many spans of these new clicks are watched. Returns their `cvr`, or 0 if unsure."""
        keys, latest = block.keys[places], block.keys[max(0, block.count - SAMPLE_CLICKS) : block.count]
        forecast = self._learner.forecast(Slots(keys, block.plain))
        familiarity = self._novelty.familiarity(keys, forecast.evidence, latest, now, learned_until)
        is_known, is_settled, spans, known_values = familiarity
        self._cohorts.count_apart(known_values, now)
        block.watched[places] = spans + SETTLED * is_settled
        by_span = forecast.by_span * (np.arange(SPANS) < spans[:, None])
        if is_settled.any():
            settled = Slots(keys[is_settled], block.plain)
            by_span[is_settled] = self._anchor.steadied(settled, by_span[is_settled], learned_until)
        elif len(places) >= SAMPLE_CLICKS // 4:  # something new has taken over
            self._anchor.start_anew()
        if (watched := spans > 0).any():
            times = block.times[places[watched]]
            self._cohorts.expect(times, keys[watched], is_settled[watched], by_span[watched] / block.share)
        return forecast.cvr * is_known

    def spell_suspect(self, events: Batch) -> None:
        self._shifts.spell_suspect(events)

    def observe(self, converted: Converted) -> None:
        block, places, spans = converted
        marks = block.watched[places]
        watched = (spans < marks % SETTLED) & (marks < IGNORED)
        places, is_settled = places[watched], marks[watched] >= SETTLED
        self._cohorts.observe(block.times[places], block.keys[places], is_settled, spans[watched], 1 / block.share)

    def look(self, settled: tuple[np.ndarray, np.ndarray], until: float, share: float, now: Moment) -> None:
        """`settled` has conversions' times and outcomes, and `until` is how far spans could close."""
        for concern in self._concerns:
            concern.update(now)
        self._look_at_silence(now)
        self._unmatched.add(*settled, now)
        if until != self._looked_until:
            self._looked_until = until
            self._shifts.look(until, share, now)
        for number, watch in enumerate(self._watches):
            since, course = self._faulty_since[number], watch.concern.course
            if since is not None and course == "sound" and watch.concern.kind in self._hold_on:
                self._outages.note_fault(since, max(until, now.time or until))
            self._faulty_since[number] = watch.since if course == "raised" else None

    def start_anew(self) -> None:
        """The clicks that waited are gone, so what was expected of them will never come."""
        self._cohorts.drop(len(self._cohorts.starts))

    def forget(self, values: ForgottenValues) -> None:
        for part in (self._novelty, self._anchor, self._cohorts, self._shifts):
            part.forget(values)

    def state(self) -> State:
        own = State(
            {
                "courses": [concern.course for concern in self._concerns],
                "looked_until": self._looked_until,
                "faulty_since": list(self._faulty_since),
            }
        )
        return gather({"own": own} | {name: part.state() for name, part in self._parts().items()})

    def restore(self, state: State) -> None:
        saved = scatter(state)
        for name, part in self._parts().items():
            part.restore(saved[name])
        self._looked_until, self._faulty_since = (
            saved["own"].values["looked_until"],
            list(saved["own"].values["faulty_since"]),
        )
        for concern, course in zip(self._concerns, saved["own"].values["courses"], strict=True):
            concern.course = course

    def _parts(self) -> dict[str, Stateful]:
        return {
            "novelty": self._novelty,
            "anchor": self._anchor,
            "cohorts": self._cohorts,
            "shifts": self._shifts,
            "unmatched": self._unmatched,
            "offsets": self.offsets,
            "reuse": self.reuse,
        }

    def _look_at_silence(self, now: Moment) -> None:
        if self._outages.is_silent:
            self._silence.warn("Clicks go on, but no conversion comes that fits one", self._outages.silent_since, now)
        elif self._outages.is_back:
            self._silence.end(now)
