"""The common values whose conversions are counted apart, since one campaign's tracking may break alone."""

import json

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.columns import field_columns
from onnstream.model.encoding.naming import name_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State
from onnstream.model.table.forgotten import ForgottenValues

_MOST = 48


class Segments:
    def __init__(self, features: FeatureSettings) -> None:
        self.keys = np.empty(0, np.uint64)
        self._features = features
        self.from_rows = np.empty(0)  # the first row of clicks that each was counted in
        self._spelt: tuple[int, str, str | None] | None = None  # a key, its field and its text

    def add(self, keys: np.ndarray, from_row: float) -> int:
        """Returns how many are new."""
        new = np.setdiff1d(keys, self.keys)[: _MOST - len(self.keys)]
        self.keys, self.from_rows = np.r_[self.keys, new], np.r_[self.from_rows, np.full(len(new), from_row)]
        return len(new)

    def keep(self, is_kept: np.ndarray) -> None:
        self.keys, self.from_rows = self.keys[is_kept], self.from_rows[is_kept]

    def of(self, keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of a click and a segment that it counts in, the places of both."""
        if not len(self.keys):
            return np.empty(0, int), np.empty(0, int)
        order = np.argsort(self.keys)
        places = order[np.searchsorted(self.keys, keys, sorter=order).clip(max=len(order) - 1)]
        clicks, slots = np.nonzero((self.keys[places] == keys) & (self.from_rows[places] <= rows[:, None]))
        return clicks, places[clicks, slots]

    def spell(self, place: int, events: Batch) -> None:
        """As events come, since a few of them carry their text."""
        key = int(self.keys[place])
        if self._spelt and self._spelt[0] == key and self._spelt[2] is not None:
            return
        rows, fields = np.nonzero(events.keys == self.keys[place])
        if len(rows):
            field = int(fields[0])
            column = field_columns(self._features)[field]
            self._spelt = key, self._features.fields[field], name_of(column, key, events[rows])

    def unname(self, values: ForgottenValues) -> None:
        if self._spelt and values.has_key(self._spelt[0]):
            self._spelt = None

    def name(self, place: int) -> tuple[str, str | None, str | None]:
        """The words for its clicks, its field and its value."""
        if not self._spelt or self._spelt[0] != int(self.keys[place]):
            return "Clicks with one common value", None, None
        _, field, text = self._spelt
        return f"Clicks whose {json.dumps(field)} is {'one value' if text is None else json.dumps(text)}", field, text

    def state(self) -> State:
        return State({"spelt": self._spelt and list(self._spelt)}, {"keys": self.keys, "from_rows": self.from_rows})

    def restore(self, state: State) -> None:
        self._spelt = (spelt := state.values["spelt"]) and tuple(spelt)
        self.keys, self.from_rows = state.arrays["keys"].copy(), state.arrays["from_rows"].copy()
