"""Keeps what is expected of new clicks at the level of a while ago.

A model learns the start of a change before that is doubted. It would then expect the rest, and hide it.
"""

from typing import NamedTuple

import numpy as np

from onnstream.model.conversions.learner import ConversionLearner
from onnstream.model.conversions.slots import Slots
from onnstream.model.conversions.weights import SPANS
from onnstream.model.state import State, gather, scatter
from onnstream.model.table.forgotten import ForgottenValues

_PROBES, _PROBE_CLICKS = 6, 128
_MOST = 0.75  # is learned before a doubt. A larger move is that of clicks which no longer come


class _Probe(NamedTuple):
    learned_until: float
    slots: Slots
    by_span: np.ndarray  # what was expected of those clicks then, and 0 where nothing was


class Anchor:
    def __init__(self, learner: ConversionLearner, seconds: float) -> None:
        self._learner, self._seconds = learner, seconds
        self._probes: list[_Probe] = []

    def steadied(self, slots: Slots, by_span: np.ndarray, learned_until: float) -> np.ndarray:
        """The live model's expectations, less what it has since changed its mind by for the same clicks."""
        probes = self._probes = [probe for probe in self._probes if probe.learned_until <= learned_until]
        if not probes or learned_until - probes[-1].learned_until >= self._seconds / _PROBES:
            few = slice(_PROBE_CLICKS)
            probes.append(_Probe(learned_until, Slots(slots.keys[few].copy(), slots.plain), by_span[few].copy()))
        while len(probes) > 1 and probes[1].learned_until <= learned_until - self._seconds:
            del probes[0]
        then = probes[0].by_span
        now = (self._learner.forecast(probes[0].slots).by_span * (then > 0)).sum(axis=0)
        return by_span * np.divide(then.sum(axis=0), now, out=np.ones(SPANS), where=now > 0).clip(_MOST, 1 / _MOST)

    def start_anew(self) -> None:
        self._probes = []

    def forget(self, values: ForgottenValues) -> None:
        probes, self._probes = self._probes, []
        for time, (keys, plain), by_span in probes:
            if (is_kept := ~values.among(keys).any(axis=1)).any():
                self._probes.append(_Probe(time, Slots(keys[is_kept], plain), by_span[is_kept]))

    def state(self) -> State:
        return gather(
            {
                str(number): State({"learned_until": time, "plain": plain}, {"keys": keys, "by_span": by_span})
                for number, (time, (keys, plain), by_span) in enumerate(self._probes)
            }
        )

    def restore(self, state: State) -> None:
        self._probes = [
            _Probe(values["learned_until"], Slots(arrays["keys"].copy(), values["plain"]), arrays["by_span"].copy())
            for values, arrays in ((probe.values, probe.arrays) for probe in scatter(state).values())
        ]
