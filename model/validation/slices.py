"""Recent metrics for the commonest values of one field, in fixed memory however many values it has."""

import math
from collections import Counter

import numpy as np

from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.validation.metrics import Slice, Sums
from onnstream.model.validation.tally import SUMS, Outcomes, sums_by_group

_TRACKED = 256
_REPORTED = 10
_MAX_LENGTH = 200  # values become metric labels


class Slices:
    def __init__(self, field: str) -> None:
        self.field = field
        self._rows: dict[str, int] = {}
        self._sums = np.zeros((_TRACKED, SUMS))

    def add(self, values: list[str], scored: Outcomes, recent_events: int) -> None:
        if newcomers := set(values).difference(self._rows):
            self._admit(Counter(value for value in values if value in newcomers and len(value) <= _MAX_LENGTH))
        rows = np.array([self._rows.get(value, _TRACKED) for value in values], np.int64)
        self._sums *= math.exp(-len(values) / recent_events)
        self._sums += sums_by_group(scored, rows, _TRACKED + 1)[:_TRACKED]

    def commonest(self) -> list[Slice]:
        ranked = self._ranked()[:_REPORTED]
        return [Slice(self.field, value, Sums(*self._sums[row].tolist())) for value, row in ranked]

    def forget(self, values: ForgottenValues) -> None:
        self._keep([(value, row) for value, row in self._rows.items() if not values.has_text(self.field, value)])

    def state(self) -> State:
        return State({"values": list(self._rows)}, {"sums": self._sums.copy()})

    def restore(self, state: State) -> None:
        self._rows = {value: row for row, value in enumerate(state.values["values"])}
        self._sums = state.arrays["sums"].copy()

    def _admit(self, newcomers: Counter[str]) -> None:
        admitted = newcomers.most_common(_TRACKED // 2)
        if len(self._rows) + len(admitted) > _TRACKED:
            self._keep(self._ranked()[: _TRACKED // 2])
        for value, _ in admitted:
            self._rows[value] = len(self._rows)

    def _keep(self, kept: list[tuple[str, int]]) -> None:
        self._sums[: len(kept)] = self._sums[[row for _, row in kept]]
        self._sums[len(kept) :] = 0
        self._rows = {value: row for row, (value, _) in enumerate(kept)}

    def _ranked(self) -> list[tuple[str, int]]:
        events = self._sums[:, 0].tolist()
        return sorted(self._rows.items(), key=lambda item: -events[item[1]])
