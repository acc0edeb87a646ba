"""Keeps the learner away from traffic whose click tracking has broken.

A model follows a change in the click rate within a few dozen clicks, and then sees nothing wrong. So the breaker looks
at a batch's labels before the model does, and is in one of three states:

closed    The labels fit the usual rate, which costs one pass over them to tell.
doubting  They do not, says `leaps.py`. Events wait unlearned, so the model's scores stay what it expected before the
          change. If the change proves milder than the bound, or the mix explains it, or the stream has had such rates
          before, they are learned after all. A silence ends no doubt, so evidence adds up at any pace of traffic.
open      It held beyond the bound over enough expected clicks. Events are skipped until the scores fit again.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.evidence import Change, recovery_evidence
from onnstream.stream.guard.kept import arrays_of, batches_from, bytes_of
from onnstream.stream.guard.leaps import LeapWatch, Verdict
from onnstream.stream.guard.odds import logit, rarer, rate_of
from onnstream.stream.guard.shifts import Shifts
from onnstream.stream.settings import GuardSettings
from onnstream.stream.status import BreakerStatus
from onnstream.stream.warnings import Moment

logger = logging.getLogger(__name__)

_RECOVERY_NATS = 25.0
_MAX_WAITING_BYTES = 48 << 20  # a checkpoint copies them, and so does a release
_QUIET_READS = 3
# A stream that has had its rate for few clicks may have any rate next, so only an all but total fault is an outage.
_SETTLED_CLICKS, _UNSETTLED = 100, 5
_LABELS_TO_WAIT_AGAIN = 40  # expected, of those that have become rare


@dataclass
class _Memory:
    """All that the breaker knows, bar the waiting events."""

    change: Change | None = None  # while doubting or open
    verdict: Verdict = "sound"  # on the last batch
    is_waiting: bool = False  # whether the doubt's latest events do
    click_weight: float = 1.0  # divides a weighted count to give the number of real observations behind it
    recovery: float = 0.0
    opened_at: int | None = None
    events: int = 0
    skipped_events: int = 0
    trips: int = 0


class Breaker:
    def __init__(self, settings: GuardSettings, leaps: LeapWatch, shifts: Shifts) -> None:
        self._settings, self._leaps, self._shifts = settings, leaps, shifts
        self._click_ratios = settings.max_rise, 1 / settings.max_fall  # by the label that becomes rare
        self._memory = _Memory()
        self._waiting: list[Batch] = []  # or, from a trip until the next batch, those that it skipped
        self._waiting_events = self._waiting_bytes = 0
        self._quiet_reads = 0

    @property
    def skipped_events(self) -> int:
        return self._memory.skipped_events

    @property
    def events(self) -> int:
        return self._memory.events

    @property
    def trips(self) -> int:
        return self._memory.trips

    @property
    def opened_at(self) -> int | None:
        return self._memory.opened_at

    @property
    def has_leapt(self) -> bool:
        """Whether a leap is confirmed, and its events still wait or are skipped."""
        return self._memory.verdict == "leap"

    @property
    def is_open(self) -> bool:
        return self._memory.opened_at is not None

    @property
    def is_holding_events(self) -> bool:
        return bool(self._waiting)

    @property
    def has_lost_events(self) -> bool:
        """Whether it is open, and some of the events that it skipped can only be had by reading them again."""
        return self.is_open and not self._waiting

    def let_through(self, batch: Batch) -> Batch:
        """Without a look at the labels."""
        self._memory.events += len(batch)
        return self._after_those_waiting(batch)

    def admit(self, batch: Batch, get_ctr: Callable[[], np.ndarray], now: Moment) -> Batch | None:
        """The events, of this batch and earlier ones, that may be learned now. It gets the scores only in doubt."""
        memory, leaps = self._memory, self._leaps
        memory.events += len(batch)
        self._quiet_reads = 0
        if memory.change and self.is_open:
            self._skip(batch, get_ctr(), memory.change)
            return None
        sound = leaps.add(batch, now.events)
        if memory.change:  # which may have outlived the watch's doubt, through an upgrade or a change of fields
            sound = 0
        elif leaps.doubted_label is not None:
            memory.change, memory.click_weight = Change(leaps.doubted_label), leaps.click_weight
            memory.verdict, memory.is_waiting = "fresh", True
        if memory.change is None:
            return self._after_those_waiting(batch)
        is_full = self._waiting_bytes + bytes_of(batch) >= _MAX_WAITING_BYTES
        if memory.verdict != "leap":
            memory.verdict = leaps.judge(now, must=is_full)
        if memory.verdict != "sound":
            memory.change.add(get_ctr()[sound:], batch.labels[sound:], batch.weights[sound:])
            self._decide_whether_to_wait(memory.change)
        if memory.verdict == "leap" and not memory.is_waiting:
            memory.verdict = leaps.settle(is_new_normal=True)
        if memory.verdict == "sound":
            self._forget_change()
        if not memory.is_waiting or (is_full and memory.verdict != "leap"):
            return self._after_those_waiting(batch)
        self._wait(batch[np.arange(len(batch))].without_text())  # a copy, since a slice holds its whole block
        is_proven = memory.verdict == "leap" and (is_full or self._expected_clicks() >= self._settings.expected_clicks)
        return self._trip() if is_proven else None

    def note_quiet(self) -> None:
        """Says that the source has nothing more to read just now."""
        self._quiet_reads += 1

    def note_end(self) -> None:
        self._quiet_reads = _QUIET_READS

    def release_if_quiet(self) -> Batch | None:
        """The waiting events, if the source is quiet and chance or the mix may explain them. The doubt goes on."""
        is_harmful = self._settings.breaker and self._memory.verdict in ("likely", "serious", "leap")
        if self._quiet_reads < _QUIET_READS or is_harmful:
            return None
        return Batch.concat(waiting) if (waiting := self._take_waiting()) else None

    def accept(self) -> None:
        """Takes the change as real. Whatever waits is learned with the next batch."""
        if self.is_open:
            logger.info("The breaker is closed: the change was accepted as real, and learning goes on")
            self._memory.skipped_events -= self._waiting_events
        self._forget_change()

    def forget(self, values: ForgottenValues) -> None:
        for batch in self._take_waiting():
            self._wait(values.taken_from(batch))

    def status(self) -> BreakerStatus:
        return BreakerStatus(self.opened_at, 0 if self.is_open else self._waiting_events)

    def state(self) -> State:
        return State(asdict(self._memory), arrays_of(self._waiting))

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Memory)
        self._take_waiting()
        for batch in batches_from(state.arrays):
            self._wait(batch)
        if self.is_open and not self._settings.breaker:
            self.accept()

    def drop_waiting(self) -> None:
        """For events that were encoded with other fields than the model now has."""
        if (count := sum(map(len, self._take_waiting()))) and not self.is_open:
            logger.warning("Skipping %d events that the breaker held when the fields changed", count)
            self._memory.skipped_events += count
        if self._memory.verdict != "leap":
            self._forget_change()

    def _wait(self, batch: Batch) -> None:
        self._waiting.append(batch)
        self._waiting_events += len(batch)
        self._waiting_bytes += bytes_of(batch)

    def _take_waiting(self) -> list[Batch]:
        waiting, self._waiting, self._waiting_events, self._waiting_bytes = self._waiting, [], 0, 0
        return waiting

    def _after_those_waiting(self, batch: Batch) -> Batch:
        return Batch.concat([*self._take_waiting(), batch.without_text()]) if self._waiting else batch

    def _expected_clicks(self) -> float:
        change = self._memory.change
        assert change
        return min(change.expected, change.weight - change.expected) / self._memory.click_weight

    def _decide_whether_to_wait(self, change: Change) -> None:
        """An outage may begin during a milder change, so what follows a mild stretch is judged by itself."""
        memory = self._memory
        if memory.verdict == "likely" or (memory.verdict == "fresh" and memory.is_waiting):
            memory.is_waiting = True
        elif not self._may_be_an_outage(change):
            memory.change, memory.is_waiting = Change(change.rare_label), False
        elif change.expected / memory.click_weight >= _LABELS_TO_WAIT_AGAIN:
            memory.is_waiting = True

    def _may_be_an_outage(self, change: Change) -> bool:
        """Where the scores have moved with the labels, the mix of the traffic has changed, and not its tracking."""
        bound = self._settings.max_fall if change.rare_label else self._settings.max_rise
        if rarer(usual := self._leaps.spells.usual) < _SETTLED_CLICKS:
            bound *= _UNSETTLED
        rate = rate_of(usual)
        was_foreseen = change.expected < change.weight * (rate if change.rare_label else 1 - rate) / 2
        is_beyond = self._settings.breaker and change.may_reach(bound)
        return is_beyond and self._leaps.spells.known.excludes(change.extreme_rate) and not was_foreseen

    def _trip(self) -> Batch:
        """Gives the events that came before the change."""
        memory, change, waiting = self._memory, self._memory.change, Batch.concat(self._take_waiting())
        assert change
        sound = max(0, len(waiting) - change.events)  # the first doubted ones may have been learned in a silence
        self._wait(waiting[sound:])
        self._leaps.discard_doubted()
        memory.opened_at = memory.events
        memory.trips += 1
        memory.skipped_events += len(waiting) - sound
        clicks, expected = (
            count if change.rare_label else change.weight - count for count in (change.observed, change.expected)
        )
        logger.error(
            "The breaker is open: %.0f clicks came where the model expected %.0f. Nothing is learned until the traffic "
            "recovers. Check click tracking. Only if the change is real, run `onnstream accept`, with this model's "
            "--name where the store has several",
            clicks,
            expected,
        )
        return waiting[:sound]

    def _skip(self, batch: Batch, ctr: np.ndarray, change: Change) -> None:
        memory = self._memory
        self._take_waiting()
        memory.skipped_events += len(batch)
        counts = batch.weights / memory.click_weight
        memory.recovery = recovery_evidence(
            memory.recovery, ctr, batch.labels, counts, self._click_ratios[change.rare_label]
        )
        if memory.recovery >= _RECOVERY_NATS:
            logger.info("The breaker is closed: clicks match the model's scores again, and learning goes on")
            self._shifts.note_expected(logit(float(np.average(ctr, weights=batch.weights))))
            self._forget_change()

    def _forget_change(self) -> None:
        memory = self._memory
        memory.change, memory.opened_at, memory.recovery = None, None, 0.0
        memory.verdict, memory.is_waiting = "sound", False
