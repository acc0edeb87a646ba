"""Keeps the learner away from traffic whose click tracking has broken.

A model follows a change in the click rate within a few batches, and then sees nothing wrong. So the breaker looks at a
batch's labels before the model does, and is in one of three states:

closed    The labels fit the usual rate, which costs one pass over them to tell.
doubting  They do not. Events wait unlearned, so the model's scores stay what it expected before the change. If the
          change proves milder than the bound, or the model foresaw it, or the stream has had such rates before, they
          are learned after all. A silence ends no doubt, so evidence adds up at any pace of traffic.
open      It held beyond the bound over enough expected clicks. Events are skipped until the scores fit again.
"""

import logging
from dataclasses import asdict, dataclass, field

import msgspec
import numpy as np

from model.batch import Batch
from model.state import State
from stream.guard.evidence import Change, KnownRange, UsualRate, recovery_evidence, shift_evidence
from stream.guard.kept import arrays_of, batches_from, bytes_of, numbers_of
from stream.settings import GuardSettings
from stream.status import BreakerStatus

logger = logging.getLogger(__name__)

# About seven missing clicks. Lower costs more needless doubts; higher lets more of a change be learned.
_DOUBT_NATS = 6.0
_RECOVERY_NATS = 25.0
_MAX_WAITING_EVENTS = 250_000  # bounds memory where clicks are too rare to reach `expected_clicks` sooner
_MAX_WAITING_BYTES = 48 << 20  # a checkpoint copies them, and so does a release
_QUIET_READS = 3
# In a silence, events don't wait for evidence that may never come, as long as learning them can do little harm: until
# the model has expected so many clicks of them. Healthy traffic lacks that many next to never.
_HARMLESS_CLICKS = 20


@dataclass
class _Memory:
    """All that the breaker knows, bar the waiting events."""

    usual: UsualRate = field(default_factory=UsualRate)
    evidence: list[float] = field(default_factory=lambda: [0.0, 0.0])  # that the label 0, or 1, has become rare
    change: Change | None = None  # while doubting or open
    recovery: float = 0.0
    opened_at: int | None = None
    events: int = 0
    skipped_events: int = 0
    trips: int = 0
    known: KnownRange = field(default_factory=KnownRange)


class Breaker:
    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._click_ratios = settings.max_rise, 1 / settings.max_fall  # by the label that becomes rare
        self._memory = _Memory()
        self._waiting: list[Batch] = []
        self._waiting_bytes = 0
        self._onset = 0  # where in the batch in hand the change began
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
    def is_open(self) -> bool:
        return self._memory.opened_at is not None

    def passes(self, batch: Batch) -> bool:
        """Whether the batch may be learned at once. If not, score it and hand it to `judge`."""
        memory = self._memory
        memory.events += len(batch)
        self._onset = self._quiet_reads = 0
        if memory.change is None and self._settings.breaker and memory.usual.is_known(self._settings.expected_clicks):
            self._look_for_change(batch)
        if memory.change is None:
            self._get_used_to(batch)
        return memory.change is None

    def judge(self, batch: Batch, ctr: np.ndarray) -> Batch | None:
        """The events, of this batch and earlier ones, that may be learned now."""
        change = self._memory.change
        assert change is not None
        if self._memory.opened_at is not None:
            self._skip(batch, ctr, change)
            return None
        self._waiting.append(numbers_of(batch[np.arange(len(batch))]))  # a copy, since a slice holds its whole block
        self._waiting_bytes += bytes_of(batch)
        change.add(ctr[self._onset :], batch.labels[self._onset :], batch.weights[self._onset :])
        if not self._settings.breaker or not self._may_be_an_outage(change):
            return self._end_doubt()
        expected = self._expected_clicks(change)
        is_full = self._waiting_bytes >= _MAX_WAITING_BYTES
        if is_full and expected <= _HARMLESS_CLICKS:
            return self._take_waiting()
        if expected >= self._settings.expected_clicks or change.events >= _MAX_WAITING_EVENTS or is_full:
            return self._trip(change)
        return None

    def note_quiet(self) -> None:
        """Says that the source has nothing more to read just now."""
        self._quiet_reads += 1

    def note_end(self) -> None:
        self._quiet_reads = _QUIET_READS

    def release_if_quiet(self) -> Batch | None:
        """The waiting events, if the source is quiet and they can do little harm. The doubt goes on."""
        change = self._memory.change
        if self._quiet_reads < _QUIET_READS or change is None or self._expected_clicks(change) > _HARMLESS_CLICKS:
            return None
        return self._take_waiting()

    def accept(self, opened_at: int | None) -> bool:
        """Takes the change behind that trip as real. The breaker rests until it knows the new click rate."""
        if opened_at is None or self._memory.opened_at != opened_at:
            return False
        logger.info("The breaker is closed: the change was accepted as real, and learning goes on")
        self._memory.usual = UsualRate()
        self._close()
        return True

    def status(self) -> BreakerStatus:
        change, opened_at = self._memory.change, self._memory.opened_at
        odds_ratio = change.click_odds_ratio if change and opened_at is not None else None
        return BreakerStatus(opened_at, odds_ratio, sum(map(len, self._waiting)))

    def state(self) -> State:
        return State(asdict(self._memory), arrays_of(self._waiting))

    def restore(self, state: State) -> None:
        self._memory = memory = msgspec.convert(state.values, _Memory)
        if "known" not in state.values:  # format 1
            memory.usual.other_weights = memory.usual.others * memory.usual.click_weights / max(memory.usual.clicks, 1)
        self._waiting = batches_from(state.arrays)
        self._waiting_bytes = sum(map(bytes_of, self._waiting))
        if not self._waiting and not self._settings.breaker:
            self._close()

    def drop_waiting(self) -> None:
        """For events that were encoded with other fields than the model now has."""
        if waiting := self._take_waiting():
            logger.warning("Skipping %d events that the breaker held when the fields changed", len(waiting))
            self._memory.skipped_events += len(waiting)

    def _get_used_to(self, batch: Batch) -> None:
        usual, enough = self._memory.usual, self._settings.expected_clicks
        usual.add(batch.labels, batch.weights, enough)
        if usual.is_known(enough):
            self._memory.known.add(usual.weighted_rate, clicks=len(batch) * min(usual.rate, 1 - usual.rate))

    def _take_waiting(self) -> Batch | None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return Batch.concat(waiting) if waiting else None

    def _end_doubt(self) -> Batch | None:
        if waiting := self._take_waiting():
            self._get_used_to(waiting)
        self._close()
        return waiting

    def _expected_clicks(self, change: Change) -> float:
        return min(change.expected, change.weight - change.expected) / self._memory.usual.click_weight

    def _may_be_an_outage(self, change: Change) -> bool:
        bound = self._settings.max_fall if change.rare_label else self._settings.max_rise
        is_unheard_of = self._memory.known.excludes(change.extreme_rate)
        return change.may_reach(bound) and is_unheard_of and not self._was_foreseen(change)

    def _look_for_change(self, batch: Batch) -> None:
        memory = self._memory
        for label, ratio in enumerate(self._click_ratios):
            memory.evidence[label], onset = shift_evidence(
                memory.evidence[label], batch.labels, memory.usual.rate, ratio
            )
            if memory.evidence[label] >= _DOUBT_NATS:
                memory.change, self._onset = Change(label), onset

    def _was_foreseen(self, change: Change) -> bool:
        """Whether the scores moved with the labels: then the mix of the traffic changed, and not its tracking."""
        usual = self._memory.usual
        usual_count = change.events * (usual.rate if change.rare_label else 1 - usual.rate)
        return change.expected / usual.click_weight < usual_count / 2

    def _trip(self, change: Change) -> Batch | None:
        """Gives the events that came before the change."""
        memory = self._memory
        waiting = self._take_waiting()
        assert waiting is not None
        skipped = min(change.events, len(waiting))  # the first may have been learned in a silence
        memory.opened_at = memory.events
        memory.trips += 1
        memory.skipped_events += skipped
        clicks, expected = (
            count if change.rare_label else change.weight - count for count in (change.observed, change.expected)
        )
        logger.error(
            "The breaker is open: %.0f clicks came where the model expected %.0f. Nothing is learned until the traffic "
            "recovers. Check click tracking; if the change is real, run `onnstream accept`",
            clicks,
            expected,
        )
        return waiting[: len(waiting) - skipped]

    def _skip(self, batch: Batch, ctr: np.ndarray, change: Change) -> None:
        memory = self._memory
        memory.skipped_events += len(batch)
        counts = batch.weights / memory.usual.click_weight
        memory.recovery = recovery_evidence(
            memory.recovery, ctr, batch.labels, counts, self._click_ratios[change.rare_label]
        )
        if memory.recovery >= _RECOVERY_NATS:
            logger.info("The breaker is closed: clicks match the model's scores again, and learning goes on")
            self._close()

    def _close(self) -> None:
        memory = self._memory
        memory.change, memory.opened_at, memory.recovery, memory.evidence = None, None, 0.0, [0.0, 0.0]
