"""Keeps the learner away from traffic whose click tracking has broken.

A model follows a change in the click rate within a few batches, and then sees nothing wrong. So the breaker looks at a
batch's labels before the model does, and is in one of three states:

closed    The labels fit the usual rate, which costs one pass over them to tell.
doubting  They do not. Events wait unlearned, so the model's scores stay what it expected before the change. If the
          change proves milder than the bound, or the model foresaw it, they are learned after all.
open      It held beyond the bound over enough expected clicks. Events are skipped until the scores fit again.
"""

import logging
from dataclasses import asdict, dataclass, field, fields, replace

import msgspec
import numpy as np

from model.batch import Batch
from model.state import State
from stream.guard.evidence import Change, UsualRate, recovery_evidence, shift_evidence
from stream.settings import GuardSettings
from stream.status import BreakerStatus

logger = logging.getLogger(__name__)

# About seven missing clicks. Lower costs more needless doubts; higher lets more of a change be learned.
_DOUBT_NATS = 6.0
_RECOVERY_NATS = 25.0
_MAX_WAITING_EVENTS = 250_000  # bounds memory where clicks are too rare to reach `expected_clicks` sooner
_QUIET_READS = 3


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


class Breaker:
    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._click_ratios = settings.max_rise, 1 / settings.max_fall  # by the label that becomes rare
        self._memory = _Memory()
        self._waiting: list[Batch] = []
        self._onset = 0  # where in the batch in hand the change began
        self._quiet_reads = 0

    @property
    def skipped_events(self) -> int:
        return self._memory.skipped_events

    @property
    def trips(self) -> int:
        return self._memory.trips

    def passes(self, batch: Batch) -> bool:
        """Whether the batch may be learned at once. If not, score it and hand it to `judge`."""
        memory = self._memory
        memory.events += len(batch)
        self._onset = self._quiet_reads = 0
        if memory.change is None and self._settings.breaker and memory.usual.is_known(self._settings.expected_clicks):
            self._look_for_change(batch)
        if memory.change is None:
            memory.usual.add(batch.labels, batch.weights, self._settings.expected_clicks)
        return memory.change is None

    def judge(self, batch: Batch, ctr: np.ndarray) -> Batch | None:
        """The events, of this batch and earlier ones, that may be learned now."""
        change = self._memory.change
        assert change is not None
        if self._memory.opened_at is not None:
            self._skip(batch, ctr, change)
            return None
        self._waiting.append(replace(batch, carried=batch.carried[:, :0]))  # a checkpoint holds only numbers
        change.add(ctr[self._onset :], batch.labels[self._onset :], batch.weights[self._onset :])
        bound = self._settings.max_fall if change.rare_label else self._settings.max_rise
        if not self._settings.breaker or not change.may_reach(bound) or self._was_foreseen(change):
            return self.release()
        expected = min(change.expected, change.weight - change.expected) / self._memory.usual.click_weight
        if expected >= self._settings.expected_clicks or change.events >= _MAX_WAITING_EVENTS:
            return self._trip(change)
        return None

    def note_quiet(self) -> None:
        """Says that the source has nothing more to read just now."""
        self._quiet_reads += 1

    def note_end(self) -> None:
        self._quiet_reads = _QUIET_READS

    def release_if_quiet(self) -> Batch | None:
        """Events don't wait for evidence that may never come."""
        return self.release() if self._quiet_reads >= _QUIET_READS else None

    def release(self) -> Batch | None:
        """Ends a doubt, and gives the events that waited."""
        if not self._waiting:
            return None
        batch, self._waiting = Batch.concat(self._waiting), []
        self._memory.usual.add(batch.labels, batch.weights, self._settings.expected_clicks)
        self._close()
        return batch

    def accept(self, opened_at: int) -> None:
        """Takes the change behind that trip as real. The breaker rests until it knows the new click rate."""
        if self._memory.opened_at == opened_at:
            logger.info("The breaker is closed: the change was accepted as real, and learning goes on")
            self._memory.usual = UsualRate()
            self._close()

    def status(self) -> BreakerStatus:
        change, opened_at = self._memory.change, self._memory.opened_at
        odds_ratio = change.click_odds_ratio if change and opened_at is not None else None
        return BreakerStatus(opened_at, odds_ratio, sum(map(len, self._waiting)))

    def state(self) -> State:
        if not self._waiting:
            return State(asdict(self._memory))
        waiting = Batch.concat(self._waiting)
        columns = {
            column.name: getattr(waiting, column.name)
            for column in fields(Batch)
            if column.name not in ("carried", "examples")
        }
        return State(asdict(self._memory), columns)

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Memory)
        self._waiting = []
        if state.arrays:
            self._waiting = [Batch(carried=np.empty((len(state.arrays["keys"]), 0), object), **state.arrays)]
        elif not self._settings.breaker:
            self._close()

    def drop_waiting(self) -> None:
        """For events that were encoded with other fields than the model now has."""
        if waiting := self.release():
            logger.warning("Skipping %d events that the breaker held when the fields changed", len(waiting))
            self._memory.skipped_events += len(waiting)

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

    def _trip(self, change: Change) -> Batch:
        """Gives the events that came before the change."""
        memory = self._memory
        waiting, self._waiting = Batch.concat(self._waiting), []
        memory.opened_at = memory.events
        memory.trips += 1
        memory.skipped_events += change.events
        clicks, expected = (
            count if change.rare_label else change.weight - count for count in (change.observed, change.expected)
        )
        logger.error(
            "The breaker is open: %.0f clicks came where the model expected %.0f. Nothing is learned until the traffic "
            "recovers. Check click tracking; if the change is real, run `onnstream accept`",
            clicks,
            expected,
        )
        return waiting[: len(waiting) - change.events]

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
