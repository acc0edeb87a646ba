"""Notices when the same clicks suddenly convert much more or less than the model said when they came."""

import msgspec
import numpy as np
from msgspec import Struct

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.conversions.guard.cohorts import ALL, EXPECTED, FIRST_SEGMENT, OBSERVED, SETTLED_ONLY, Cohorts
from onnstream.stream.conversions.guard.concern import Concern
from onnstream.stream.conversions.outages import RHYTHM, Outages
from onnstream.stream.warnings import Moment

# The changes that are looked for. They fit better than none does below 0.32 and 0.65 of the expected, and above 1.56.
# A fall and a rise are looked for only among the clicks whose scores have settled, and a collapse in each segment too.
_COLLAPSE, _FALL, _RISE = 0.05, 0.4, 2.3
_SURGE = 5.0  # of a segment, from 2.5 times the expected
_LEFT_OF_IT = 0.6  # in logs. A feed has recovered when no change fits better than this much of one
_CALM_NATS, _DOUBT_NATS, _RECOVERED_NATS, _SURE_NATS = 1.5, 3.0, 12.0, 18.0
_REACH, _SEGMENT_REACH = 3, 1.5  # times the patience
_SEGMENT_NATS = 5.0  # more, since there are many


class _Change(Struct):
    since: float
    ratio: float
    key: int | None  # of its segment
    accepted_at: float | None = None


class ShiftWatch:
    def __init__(
        self, concern: Concern, cohorts: Cohorts, outages: Outages, window_seconds: float, patience_seconds: float
    ) -> None:
        self.concern = concern
        self._cohorts, self._outages, self._window, self._patience = cohorts, outages, window_seconds, patience_seconds
        self._change: _Change | None = None  # that is doubted or sure

    @property
    def since(self) -> float | None:
        return self._change.since if self._change else None

    def spell_suspect(self, events: Batch) -> None:
        if self._change and (place := self._segment_of(self._change)) is not None:
            self._cohorts.segments.spell(place, events)

    def look(self, until: float, share: float, now: Moment) -> None:
        """At the spans that have closed. `share` of the clicks are kept, and the counts stand for all."""
        if not len(starts := self._cohorts.starts):
            return
        sums = share * self._cohorts.sums(until, self._outages)
        whole = int((starts < until - 1.01 * self._window).sum())
        if self.concern.course == "sound" or not self._change:
            self._cohorts.drop(self._look_for_change(sums, starts, until, whole, now))
        elif self._has_ended(self._change, sums, starts, until):
            self._change = None
            self.concern.end(now)
            self._cohorts.drop(len(starts))

    def forget(self, values: ForgottenValues) -> None:
        if self._change and self._change.key and values.has_key(self._change.key):
            self._change.key = 0  # of no segment, so the next look ends it

    def state(self) -> State:
        return State({"change": msgspec.to_builtins(self._change)})

    def restore(self, state: State) -> None:
        self._change = state.values["change"] and msgspec.convert(state.values["change"], _Change)

    def _look_for_change(self, sums: np.ndarray, starts: np.ndarray, until: float, whole: int, now: Moment) -> int:
        """Returns how many of the oldest rows are of no more use. `whole` of them have no open span."""
        segments = self._cohorts.segments
        groups = np.r_[ALL, SETTLED_ONLY, SETTLED_ONLY, FIRST_SEGMENT : sums.shape[1], FIRST_SEGMENT : sums.shape[1]]
        ratios = np.r_[_COLLAPSE, _FALL, _RISE, np.repeat([_COLLAPSE, _SURGE], len(segments.keys))]
        tried = sums[:, groups]
        # A new value's score is still rising in its first hours.
        tried[:, len(groups) - len(segments.keys) :] *= (
            starts >= self._cohorts.segment_starts[:, None] + self._patience / 3
        )
        # What takes longer than this to show was no sudden change, and a doubt must not stop the teaching for good.
        patience = max(self._patience, RHYTHM * self._outages.usual_silence)
        tried *= starts >= until - patience * np.where(groups < FIRST_SEGMENT, _REACH, _SEGMENT_REACH)[:, None]
        all_nats, rows = _best_fits(tried, ratios)
        # Of a feed that gives only dates, the last day's closed spans are those with no midnight in them.
        in_last_silence = sums[EXPECTED, groups][:, starts >= until - self._outages.usual_silence][:, :1].sum(axis=1)
        all_nats -= in_last_silence * (ratios < 1) + _SEGMENT_NATS * (groups >= FIRST_SEGMENT)
        best = int(all_nats.argmax())
        nats, row, group, ratio = all_nats[best], int(rows[best]), groups[best], float(ratios[best])
        if nats < (_CALM_NATS if self._change else _DOUBT_NATS):
            self._change = None
            return min(whole, int(rows.min()))

        place = int(group) - FIRST_SEGMENT
        self._change = _Change(starts.item(row), ratio, int(segments.keys[place]) if place >= 0 else None)
        expected, observed = sums[:, group, row]
        if group == ALL and observed < _COLLAPSE * expected:
            patience = max(self._patience / 3, RHYTHM * self._outages.usual_silence)
        if nats < _SURE_NATS or until - starts[row] < patience:
            return min(whole, int(rows.min()))
        clicks, field, value = segments.name(place) if place >= 0 else ("Clicks like earlier ones", None, None)
        what = f"{clicks} brought {observed:,.0f} conversions, where {expected:,.0f} were expected"
        self.concern.warn(what, starts.item(row), now, field=field, value=value)
        return row  # the clicks from before would speak for a recovery

    def _has_ended(self, change: _Change, sums: np.ndarray, starts: np.ndarray, until: float) -> bool:
        if self.concern.course == "accepted":  # once the model and what is expected of it have followed
            change.accepted_at = change.accepted_at or until
            return until - change.accepted_at >= 2 * self._patience
        group = ALL if change.ratio == _COLLAPSE else SETTLED_ONLY
        if change.key is not None:
            if (place := self._segment_of(change)) is None:
                return True
            group = FIRST_SEGMENT + place
            if not sums[EXPECTED, group, starts > until - self._patience].any():
                return True  # its clicks have stopped
        (nats,), (row,) = _best_fits(sums[:, [group]], np.array([change.ratio**_LEFT_OF_IT]), sign=-1)
        return bool(nats >= _RECOVERED_NATS and until - starts[row] >= self._patience / 3)

    def _segment_of(self, change: _Change) -> int | None:
        keys = self._cohorts.segments.keys.tolist()
        return keys.index(change.key) if change.key in keys else None


def _best_fits(sums: np.ndarray, ratios: np.ndarray, sign: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For each change, its evidence in nats and the row from which it fits best. A `sign` of -1 asks for its end."""
    nats = sign * (sums[OBSERVED] * np.log(ratios)[:, None] - (ratios[:, None] - 1) * sums[EXPECTED])
    return nats.max(axis=1), nats.shape[1] - 1 - nats[:, ::-1].argmax(axis=1)
