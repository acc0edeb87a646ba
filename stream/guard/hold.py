"""Holds the served model from before a fault began until the live model has shed it."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field

import msgspec
import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State
from onnstream.stream.warnings import Standing

logger = logging.getLogger(__name__)

_SHEDDING_CLICKS = 100
_CALIBRATED = 0.12


@dataclass
class _Hold:
    since: int | None = None  # the events that the model had learned, at least, when the first fault began
    causes: dict[str, int] = field(default_factory=dict)  # the same for each warning that holds, by its name
    fault_events: int | None = None  # once the data has recovered: how many were learned meanwhile
    spell: list[float] = field(default_factory=lambda: [0.0] * 4)  # since then: events, clicks; weighted, predicted


class Hold:
    def __init__(self) -> None:
        self._memory = _Hold()

    @property
    def since(self) -> int | None:
        """None where nothing is held."""
        return self._memory.since

    @property
    def is_shedding(self) -> bool:
        return self._memory.fault_events is not None

    def follow(self, holding: Sequence[Standing], learned: int, skipped: int) -> None:
        """`holding` are the warnings that hold, and whose data has not recovered."""
        memory = self._memory
        memory.causes = {_name(each): memory.causes.get(_name(each), max(0, each.began - skipped)) for each in holding}
        if holding:
            if memory.since is None:
                logger.warning("Until the data recovers, servers go back to any snapshot from before the change")
            memory.since = min(*memory.causes.values(), learned if memory.since is None else memory.since)
            memory.fault_events = None
        elif memory.since is not None and memory.fault_events is None:
            memory.fault_events, memory.spell = learned - memory.since, [0.0] * 4

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        """Learned events, with their scores. The hold ends with a spell of them that the model predicted rightly."""
        memory = self._memory
        if memory.fault_events is None:
            return
        amounts = len(batch), batch.labels.sum(), batch.weights.dot(batch.labels), batch.weights.dot(ctr)
        events, clicks, observed, predicted = memory.spell = (np.array(amounts, float) + memory.spell).tolist()
        if events < memory.fault_events and min(clicks, events - clicks) < _SHEDDING_CLICKS:
            return
        weight = observed / clicks if clicks else 1.0
        larger = max(observed, predicted)
        if abs(observed - predicted) <= max(_CALIBRATED * larger, math.sqrt(larger * weight)):
            logger.info("The hold has ended: the data has recovered, and the model has shed the fault")
            self._memory = _Hold()
        else:
            memory.spell = [0.0] * 4

    def accept(self, still_holding: Collection[Standing]) -> None:
        """All else that the model has learned is real."""
        causes = {name: since for name, since in self._memory.causes.items() if name in map(_name, still_holding)}
        self._memory = _Hold(min(causes.values(), default=None), causes)

    def state(self) -> State:
        return State(asdict(self._memory))

    def restore(self, state: State) -> None:
        self._memory = msgspec.convert(state.values, _Hold)


def _name(standing: Standing) -> str:
    return f"{standing.warning.kind} {standing.warning.field}"
