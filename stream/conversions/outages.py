"""Tells an outage of the conversion feed from a quiet spell, by how many clicks came in the meantime."""

import logging
import statistics

import msgspec
import numpy as np
from msgspec import Struct

from onnstream.model.state import State
from onnstream.stream.conversions.matching import is_date
from onnstream.stream.status import spell_time

log = logging.getLogger(__name__)

_LONG, _TOO_LONG = 10, 30  # conversions that the clicks of a silence should have brought
RHYTHM = 2.5  # a feed that stamps whole days is silent between them, so an outage is this many of its usual silences
_BACK, _DAY, _OVER_A_DAY = 20, 86400.0, 30 * 3600.0
_RATE_CONVERSIONS = 1000  # the rate is that of about so many
_CLICKS_FOR_A_FIRST = 10_000


class _Heard(Struct):
    until: float | None = None  # the latest conversion's time
    started: float | None = None  # the first click's
    clicks_since: float = 0.0
    clicks: float = 0.0  # these two fade, and leave out the silences that were outages
    conversions: float = 0.0
    long_silences: list[float] = msgspec.field(default_factory=lambda: [0.0] * 3)
    outages: list[tuple[float, float]] = []
    is_silent: bool = False
    since_silence: int = 0  # conversions
    last_long_end: float = 0.0  # of a long silence
    faults: list[tuple[float, float]] = []  # spells in which the feed went on, but was wrong


class Outages:
    def __init__(self, silence_seconds: float, window_seconds: float) -> None:
        self._least, self._window = silence_seconds, window_seconds
        self.patience_seconds = 0.0  # a shorter silence is not called one while it lasts
        self._heard = _Heard()

    @property
    def heard_until(self) -> float | None:
        """No span may close after this: an outcome is known only as far as the feed has come."""
        return self._heard.until

    @property
    def is_silent(self) -> bool:
        return self._heard.is_silent

    @property
    def silent_since(self) -> float:
        return self._heard.until or self._heard.started or 0.0

    @property
    def is_back(self) -> bool:
        """Whether more has come since the last silence than the odd conversion of a click from before it."""
        return self._heard.since_silence >= _BACK

    @property
    def usual_silence(self) -> float:
        """In seconds, of a feed that has regular ones."""
        return statistics.median(self._heard.long_silences)

    def note(self, click_times: np.ndarray, chances: np.ndarray, conversion_times: np.ndarray, now: float) -> None:
        """Of those that are dated since the last call, up to `now`. By then the feed has delivered all that it will.

        A click counts for no more than its chance of converting, so that a worse campaign is no outage.
        """
        heard = self._heard
        weights = np.minimum(1.0, chances.astype(float) / self._expected(1.0))
        if heard.started is None and len(click_times):
            heard.started = float(click_times.min())
        new = np.unique(conversion_times[conversion_times > (heard.until or -np.inf)])
        counts = np.bincount(np.searchsorted(new, click_times), weights, len(new) + 1).astype(float)
        overtaken = float(weights[click_times <= (heard.until or -np.inf)].sum())  # by the feed, so in no silence
        counts[0], heard.clicks = counts[0] - overtaken, heard.clicks + overtaken
        counts[0] += heard.clicks_since
        heard.since_silence += len(conversion_times)
        if not heard.conversions and _are_dates(conversion_times):
            heard.long_silences = [_DAY] * 3
        if len(new):
            starts = np.r_[heard.until or min(heard.started or new[0], new[0]), new[:-1]]
            for at in np.flatnonzero(self._expected(counts[:-1]) >= _LONG).tolist():
                if self._note_long_silence(float(starts[at]), float(new[at]), counts[at]):
                    counts[at], heard.since_silence = 0, int(np.count_nonzero(conversion_times >= new[at]))
            heard.until = float(new[-1])
        conversions = int(np.count_nonzero(conversion_times >= (heard.started or np.inf)))
        fading = 1 / (1 + conversions / _RATE_CONVERSIONS)
        heard.clicks = fading * (heard.clicks + float(counts[:-1].sum()))
        heard.conversions, heard.clicks_since = fading * (heard.conversions + conversions), float(counts[-1])
        self._note_silence(now)

    def note_delivered(self, conversion_times: np.ndarray) -> None:
        """Some that end a silence may wait out the feed's lateness before they are noted."""
        self._heard.since_silence += int(np.count_nonzero(conversion_times > self.silent_since))

    def note_fault(self, start: float, end: float) -> None:
        self._heard.faults.append((start, end))
        log.info("No conversion is learned from the spell from %s to %s", *map(spell_time, (start, end)))

    def spoils(self, clicked: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """For spans of clicks. A fault may have been that of a spell's clicks, which then never get a conversion."""
        lost = np.zeros(ends.shape, np.bool_)
        for start, end in self._heard.faults:
            lost |= (clicked < end) & (ends > start)
        for start, end in self._heard.outages:
            lost |= (starts < end) & (ends > start)
        return lost

    def start_anew(self) -> None:
        self._heard = _Heard()

    def forget_before(self, time: float) -> None:
        heard = self._heard
        heard.outages, heard.faults = (
            [spell for spell in spells if spell[1] >= time - self._window] for spells in (heard.outages, heard.faults)
        )

    def forget_after(self, time: float) -> None:
        """What strays have left behind."""
        heard = self._heard
        if (heard.until or heard.started or time) > time:
            heard.outages = [outage for outage in heard.outages if outage[1] <= time]
            heard.until, heard.started, heard.clicks_since, heard.long_silences = None, None, 0.0, [0.0] * 3

    def state(self) -> State:
        return State(msgspec.to_builtins(self._heard))

    def restore(self, state: State) -> None:
        self._heard = msgspec.convert(state.values, _Heard)

    def _expected(self, clicks: np.ndarray | float) -> np.ndarray | float:
        heard = self._heard
        return clicks * (
            heard.conversions / max(heard.clicks, 1) if heard.conversions else _TOO_LONG / _CLICKS_FOR_A_FIRST
        )

    def _is_outage(self, seconds: float, clicks: float) -> bool:
        least = max(min(self._least, self._window), RHYTHM * self.usual_silence)
        return bool(self._expected(clicks) >= _TOO_LONG and seconds > least)

    def _note_long_silence(self, start: float, end: float, clicks: float) -> bool:
        """Says whether it is left out, as an outage is, and a regular lull of days such as a weekend."""
        heard, seconds = self._heard, end - start
        if is_outage := self._is_outage(seconds, clicks):
            log.warning(
                "No conversion is dated from %s to %s, though clicks were. Nothing is learned from that spell",
                *map(spell_time, (start, end)),
            )
        is_lull = _OVER_A_DAY < seconds < 2 * (start - heard.last_long_end) and self._expected(clicks) >= _TOO_LONG
        heard.long_silences, heard.last_long_end = [*heard.long_silences[1:], seconds], end
        if is_outage or is_lull:  # with the time after it, when the missing ones may come all at once under new dates
            heard.outages.append((start, end + min(seconds, _DAY)))
        return bool(is_outage or is_lull)

    def _note_silence(self, now: float) -> None:
        heard = self._heard
        since = heard.until or heard.started or now
        heard.is_silent = self._is_outage(now - since, heard.clicks_since) and now - since > self.patience_seconds
        heard.since_silence *= not heard.is_silent


def _are_dates(times: np.ndarray) -> bool:
    """Whether they seem to be midnights, in any zone. The silences that follow will show if they are hours."""
    return len(times) >= _LONG and bool(is_date(times).all())
