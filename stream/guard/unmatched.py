"""Warns when many clicks label no impression. Their impressions are learned as if nobody had clicked."""

import json
import math
from bisect import bisect_right

import msgspec

from onnstream.model.state import State
from onnstream.stream.source import JoinNews, Verdicts
from onnstream.stream.warnings import Moment, Warnings

_LARGE_SHARE, _ENOUGH_CLICKS = 1 / 3, 400
_PRIOR_CLICKS, _USUAL_CLICKS, _YOUNG_CLICKS = 100, 2000, 100
# Page's cumulative sum weighs two shares against each other. These lie so far above the usual one.
_RISE, _RETURN = (0.04, 0.24), (0.02, 0.16)
_SURE_NATS, _RECOVERED_NATS, _DOUBT_NATS = 14.0, 8.0, 2.0
_LASTING_SECONDS, _LASTING_CLICKS = 60.0, 1000  # a shorter burst is one robot's
_MARK_SECONDS, _MOST_MARKS = 30.0, 256


class _Share(msgspec.Struct):
    """Of the faulty clicks, by one of the join's two counts."""

    harmless: float  # the share that is taken for usual until more is known
    fewest: int  # faulty clicks that raise it: more than a group of strays, with the harmless ones around it
    clicks: float = 0.0  # that the usual share rests on
    faulty: float = 0.0
    accepted: float = 0.0
    doubted: Verdicts = Verdicts()  # since the evidence was last nil
    began: Moment = Moment()
    evidence: float = 0.0  # of a rise; or while it is raised, of the return
    foreseen: Verdicts = Verdicts()
    is_raised: bool = False

    @property
    def usual(self) -> float:
        share = (self.faulty + _PRIOR_CLICKS * self.harmless) / (self.clicks + _PRIOR_CLICKS)
        return max(self.accepted, min(share, 1.5 * self.harmless))

    @property
    def is_young(self) -> bool:
        return self.clicks < _YOUNG_CLICKS

    @property
    def doubted_share(self) -> float:
        return self.doubted.faulty / max(sum(self.doubted), 1)

    def add(self, new: Verdicts, now: Moment) -> None:
        if not any(new):
            return
        self.doubted = Verdicts(self.doubted.sound + new.sound, self.doubted.faulty + new.faulty)
        if self.is_raised:
            self.evidence = max(0.0, self.evidence - nats(new, min(self.usual, self._bound), _RETURN))
            if self.evidence >= _RECOVERED_NATS:
                self.start_anew(now)
            return
        self.evidence = min(max(0.0, self.evidence + nats(new, self.usual, _RISE)), 2 * _SURE_NATS)
        clicks, faulty = self.clicks + sum(self.doubted), self.faulty + self.doubted.faulty
        is_large = not self.accepted and clicks >= _ENOUGH_CLICKS and faulty >= _LARGE_SHARE * clicks
        if new.faulty and (is_large or self.evidence >= _SURE_NATS) and self._has_lasted(now):
            self.is_raised, self.evidence = True, 0.0
        elif not self.evidence and not is_large:
            kept = min(1.0, _USUAL_CLICKS / clicks)
            self.clicks, self.faulty, self.doubted = clicks * kept, faulty * kept, Verdicts()
            self.began = self.began if self.is_young else now

    def foresee(self, coming: Verdicts) -> None:
        self.foreseen = coming if any(coming) else self.foreseen
        if not self.is_raised and coming.faulty >= self.fewest and nats(coming, self.usual, _RISE) >= _SURE_NATS:
            self.is_raised, self.evidence, self.doubted = True, 0.0, coming

    def start_anew(self, now: Moment) -> None:
        self.is_raised, self.evidence, self.doubted, self.began = False, 0.0, Verdicts(), now
        self.faulty, self.foreseen = min(self.faulty, self.harmless * self.clicks), Verdicts()

    @property
    def _bound(self) -> float:
        return max(self.accepted, self.harmless)

    def _has_lasted(self, now: Moment) -> bool:
        if self.doubted.faulty < self.fewest:
            return False
        if self.is_young or self.doubted.faulty >= _LASTING_CLICKS or now.time is None or self.began.time is None:
            return True
        return now.time >= self.began.time + _LASTING_SECONDS


class _Unmatched(msgspec.Struct):
    by_clock: _Share = msgspec.field(default_factory=lambda: _Share(0.04, 32))
    by_match: _Share = msgspec.field(default_factory=lambda: _Share(0.2, 60))
    marks: list[Moment] = []  # ever further apart as they age
    first: Moment | None = None
    has_named_offset: bool = False


class ClickMatchWatch:
    def __init__(self, warnings: Warnings) -> None:
        self._warnings, self._memory = warnings, _Unmatched()

    def add(self, news: JoinNews, before: Moment, now: Moment) -> None:
        memory = self._memory
        if memory.first is None:
            memory.first = memory.by_clock.began = memory.by_match.began = before
        self._mark(now)
        memory.by_clock.add(news.by_clock, now)
        memory.by_clock.foresee(news.foreseen)
        memory.by_match.add(news.by_match, now)
        if memory.by_clock.is_raised or memory.by_match.is_raised:
            self._warn(news, now)
        elif now.events > before.events:
            for standing in self._warnings.of("feedback_unmatched"):
                self._warnings.note(standing, now, recovered=True, calm_looks=1)

    def objection(self) -> str | None:
        """A young model has no earlier one to go back to, so the first signs keep it from being served."""
        share = self._memory.by_clock
        evidence = max(share.evidence, nats(share.foreseen, share.usual, _RISE))
        if share.is_young and not share.is_raised and evidence >= _DOUBT_NATS:
            return "many of its first clicks are dated far from their impressions"
        return None

    def accept(self, now: Moment) -> None:
        """The present share becomes the usual one. One fault may show in both counts, the second time much later."""
        memory = self._memory
        shares = memory.by_clock, memory.by_match
        present = max((share.doubted_share for share in shares if share.is_raised), default=0.0)
        for share in shares:
            share.accepted = max(share.accepted, present)
            share.start_anew(now)

    def moment_before(self, moment: Moment, seconds: float) -> Moment:
        marks = self._memory.marks
        place = bisect_right(marks, (moment.time or -math.inf) - seconds, key=lambda mark: mark.time or 0)
        return marks[place - 1] if place else self._memory.first or Moment()

    def state(self) -> State:
        return State(msgspec.to_builtins(self._memory))

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Unmatched)

    def _mark(self, now: Moment) -> None:
        marks = self._memory.marks
        if now.time is not None and (not marks or now.time >= (marks[-1].time or 0) + _MARK_SECONDS):
            marks.append(now)
            if len(marks) > _MOST_MARKS:
                del marks[1 : _MOST_MARKS // 2 : 2]

    def _warn(self, news: JoinNews, now: Moment) -> None:
        memory, standing = self._memory, self._warnings.of("feedback_unmatched")
        is_off = memory.by_clock.is_raised and news.offset_seconds is not None
        if standing and not standing[0].calm and (memory.has_named_offset or not is_off):
            return
        share = memory.by_clock if memory.by_clock.is_raised else memory.by_match
        began = share.began if share is memory.by_clock else self.moment_before(share.began, news.match_lag_seconds)
        what = f"{share.doubted_share:.0%} of the latest clicks "
        if is_off and news.offset_seconds:
            what += f"are dated {_spell_offset(news.offset_seconds)}, and count for none. Check their sender's clock"
        else:
            what += f"name no known impression by {json.dumps(news.id_name)}, or come after the window"
            if news.offset_seconds:
                what += f". Those outside the window are dated {_spell_offset(news.offset_seconds)}"
        memory.has_named_offset = is_off
        self._warnings.add("feedback_unmatched", what, began, now, share.usual, field=news.id_name, renew=True)


def nats(verdicts: Verdicts, usual: float, above: tuple[float, float]) -> float:
    """For the higher of two shares."""
    low, high = (min(usual + step, 0.999) for step in above)
    return verdicts.faulty * math.log(high / low) + verdicts.sound * math.log((1 - high) / (1 - low))


def _spell_offset(seconds: float) -> str:
    units = {"year": 365.25 * 86400, "day": 86400, "hour": 3600, "minute": 60, "second": 1}
    unit = next((name for name, size in units.items() if abs(seconds) >= 0.95 * size), "second")
    count = round(2 * abs(seconds) / units[unit]) / 2 if unit == "hour" else round(abs(seconds) / units[unit])
    return f"about {count:g} {unit}{'s' * (count != 1)} {'after' if seconds > 0 else 'before'} their impressions"
