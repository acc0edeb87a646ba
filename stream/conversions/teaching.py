"""Teaches the model each span of a click's window once it has closed. No label is ever wrong, so none is corrected."""

import math
from collections.abc import Callable

import numpy as np

from onnstream.model.batch import Batch, runs
from onnstream.model.conversions.learner import ConversionLearner, Lessons
from onnstream.model.conversions.slots import Slots
from onnstream.model.conversions.weights import SPANS
from onnstream.model.validation.slices import Slices
from onnstream.model.validation.tally import Outcomes
from onnstream.stream.conversions.matching import Converted
from onnstream.stream.conversions.measures import Measures
from onnstream.stream.conversions.outages import Outages
from onnstream.stream.conversions.waiting import IGNORED, ClickBlock, WaitingClicks

_LESSONS_AT_ONCE = 4096
_MANY_OVERDUE = 0.05  # of the conversions of the same time's clicks


class Teacher:
    def __init__(
        self,
        learner: ConversionLearner,
        span_ends: np.ndarray,
        waiting: WaitingClicks,
        outages: Outages,
        slices: Slices,
    ) -> None:
        self.measures = Measures()
        # Each gets the clicks whose window has closed, and their scores from the time of the click.
        self.on_matured: list[Callable[[Batch, np.ndarray], None]] = []
        self._learner, self._waiting, self._outages, self._slices = learner, waiting, outages, slices
        self._bounds = np.r_[0, span_ends, np.inf]

    def close_spans(self, until: float, strays_from: float) -> None:
        for block in list(self._waiting.due(until)):
            block.ignore(np.flatnonzero(block.times[: block.count] > strays_from))  # or it would never be finished
            self._close_spans(block, until)

    def teach_overdue(self, converted: Converted) -> None:
        """Those whose whole window was learned as a "no". Where they are many, the clicks around them are too.

        A run of nothing but conversions would teach that every click converts.
        """
        block, places, _ = converted
        times, is_learned = block.times[: block.count], block.watched[: block.count] != IGNORED
        places = places[(block.closed[places] == SPANS) & is_learned[places]]
        if not (len(places) and block.keys.shape[1]):
            return
        is_around = (times >= times[places].min()) & (times <= times[places].max())
        around = np.flatnonzero(is_around & is_learned & (block.closed[: block.count] == SPANS))
        if len(places) >= _MANY_OVERDUE * np.count_nonzero(block.converted_in[around] < SPANS):
            places = around
        self._teach(block, places, np.zeros(len(places), np.int64), np.full(len(places), SPANS), is_first_time=False)

    def _close_spans(self, block: ClickBlock, until: float) -> None:
        times, closed, ends = block.times[: block.count], block.closed[: block.count], self._bounds[1:]
        moved = np.flatnonzero(times + ends[closed] <= until)
        before, after = closed[moved].astype(np.int64), np.count_nonzero(times[moved, None] + ends <= until, axis=1)
        closed[moved] = after
        block.next_due = float((times + ends[closed]).min())
        self._teach(block, moved, before, after, is_first_time=True)

        matured = moved[after == SPANS]
        # Also those that converted before an outage are left out, or the rate would seem higher than it is.
        matured = matured[~self._outages.spoils(times[matured], times[matured], times[matured] + ends[SPANS - 1])]
        if len(matured := matured[np.isfinite(block.cvr[matured])]):  # the gate names a model that is not finite
            converted, weights = block.converted_in[matured] < SPANS, block.weights[matured] / block.share
            self.measures.note_matured(block.cvr[matured], converted, weights)
            for listener in self.on_matured:
                listener(Batch.of_outcomes(times[matured], converted, weights), block.cvr[matured])
        if block.next_due == math.inf:
            self._waiting.finish(block)

    def _teach(
        self, block: ClickBlock, places: np.ndarray, firsts: np.ndarray, ends: np.ndarray, *, is_first_time: bool
    ) -> None:
        """The spans of these clicks from `firsts` to `ends`, or up to their conversions."""
        counts = np.maximum(np.minimum(ends, block.converted_in[places].astype(np.int64) + 1) - firsts, 0)
        all_clicks, all_spans = places.repeat(counts), runs(firsts, counts)
        times = block.times[all_clicks]
        is_lost = self._outages.spoils(times, times + self._bounds[all_spans], times + self._bounds[all_spans + 1])
        # Mixed, or a feed that comes in bursts would have the model end on the first spans of the newest clicks.
        kept = np.random.default_rng(len(times)).permutation(np.flatnonzero(~is_lost))
        for start in range(0, len(kept), _LESSONS_AT_ONCE):
            lessons = kept[start : start + _LESSONS_AT_ONCE]
            clicks, spans = all_clicks[lessons], all_spans[lessons]
            converted, weights = block.converted_in[clicks] == spans, block.weights[clicks]
            chances = self._learner.learn(Lessons(Slots(block.keys[clicks], block.plain), spans, converted, weights))
            if is_first_time:
                chances, weights = np.nan_to_num(chances), weights / block.share
                self.measures.note_spans(spans, converted, chances, weights)
                scored = Outcomes(*(column.astype(np.float32) for column in (chances, converted, weights)))
                self._slices.add_tagged(block.tags[clicks], scored)
