"""The conversion model as it learns. It is small, stays on the host, and shares no weight with the click model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnstream.model.conversions import doubt, kernels
from onnstream.model.conversions.slots import Slots, fields_of_slots
from onnstream.model.conversions.weights import (
    BIAS,
    EVIDENCE,
    FACTORS,
    NO_FIELD,
    SCORING_WIDTH,
    SPANS,
    SPEED,
    WIDTH,
    first_common,
)
from onnstream.model.settings import ConversionModelSettings
from onnstream.model.state import Arrays, ExportKind
from onnstream.model.table.directory import Directory
from onnstream.model.table.ids import AdmissionRule
from onnstream.model.table.terms import Terms

_FACTOR_STD, _NOISE_KINDS = 0.02, 256
_ID_BYTES = 140  # a row, its key, its place in the index and when it was last seen
_ALWAYS_WALKED, _WALKED_FOR_EACH_CHANGE = 1 << 16, 4  # rows, for a delta's priors


class Lessons(NamedTuple):
    """Each says whether a click that had not converted before a span did so in it."""

    slots: Slots
    spans: np.ndarray
    converted: np.ndarray
    weights: np.ndarray


class Forecast(NamedTuple):
    cvr: np.ndarray
    by_span: np.ndarray  # [clicks, SPANS]: the chance of converting in each span, which add up to `cvr`
    evidence: np.ndarray  # [clicks, slots]: the conversions behind each key's weight, and inf for a list's unused slot


class ConversionLearner:
    def __init__(self, settings: ConversionModelSettings, fields: int, seed: int) -> None:
        self.settings = settings
        self._make_table(_ID_BYTES)
        self._noise = np.zeros((_NOISE_KINDS, WIDTH), np.float32)
        random = np.random.default_rng(seed)
        self._noise[:, :FACTORS] = random.normal(0, _FACTOR_STD, (_NOISE_KINDS, FACTORS))
        self._common = first_common()
        self._filter = {  # in the order of the kernel's arguments
            "level": np.zeros(WIDTH),
            "field_squares": np.zeros(fields),
            "usual_importance": np.zeros(2),
        }
        self._lessons = self._closed_windows = 0
        self._priors: np.ndarray | None = None  # the fields', as last exported
        self._rows_to_walk = 0

    def _make_table(self, id_bytes: int) -> None:
        self._id_bytes, capacity = id_bytes, (self.settings.table_mb << 20) // id_bytes
        self._directory = Directory(1, capacity)
        self._table = np.zeros((1 + capacity, WIDTH), np.float32)

    def score(self, slots: Slots) -> np.ndarray:
        return self._score(slots, self._rows_of(slots))

    def forecast(self, slots: Slots) -> Forecast:
        rows = self._rows_of(slots)
        cvr, evidence = self._score(slots, rows), self._table[rows, EVIDENCE]
        shares = kernels.shares_by_span(*slots, self._table[rows, SPEED], np.exp(self._common[0, 1:]))
        evidence[:, slots.plain :][slots.keys[:, slots.plain :] == 0] = np.inf
        return Forecast(cvr, cvr[:, None] * shares, evidence)

    def _rows_of(self, slots: Slots) -> np.ndarray:
        return self._directory.find(_terms_of(slots)).reshape(slots.keys.shape)

    def _score(self, slots: Slots, rows: np.ndarray) -> np.ndarray:
        addresses = self._table.ctypes.data + rows.astype(np.uint64) * np.uint64(self._table.strides[0])
        return kernels.score(*slots, addresses, self._common[0, BIAS])

    def learn(self, lessons: Lessons) -> np.ndarray:
        """Returns each lesson's chance of a conversion, from before it was learned."""
        directory, slots = self._directory, lessons.slots
        before, self._lessons = self._lessons, self._lessons + len(slots.keys)
        rows = directory.find_or_admit(_terms_of(slots), AdmissionRule(1, self._lessons)).reshape(slots.keys.shape)
        self._closed_windows += int(np.count_nonzero(lessons.spans == SPANS - 1))
        fields = fields_of_slots(slots)
        if fields.max(initial=NO_FIELD) + 1 != len(self._filter["field_squares"]):  # clicks may outlast their fields
            fields[:] = NO_FIELD
        new = doubt.visit(rows, fields, before, self._table, directory.last_seen, directory.fields)
        self._table[new] = self._noise[(directory.keys[new] >> np.uint64(32)) % np.uint64(_NOISE_KINDS)]
        chances = kernels.learn(*slots, rows, *lessons[1:], self._table, self._common, *self._filter.values())
        directory.make_room()
        return chances

    def forget(self, keys: np.ndarray) -> int:
        return len(self._directory.forget(keys))

    def is_finite(self) -> bool:
        changed = self._table.take(self._directory.changed_rows(), axis=0)
        return bool(np.isfinite(self._common).all() and np.isfinite(changed).all())

    def export(self, kind: ExportKind) -> dict[str, Arrays]:
        """Its own `dense` and `rows`, and in a checkpoint `learner`."""
        directory = self._directory
        rows, removed = directory.export(kind, self._lessons)
        weights = doubt.served_rows(rows, self._table, directory.last_seen)
        priors = self._field_priors(kind, len(rows))
        counts = np.array([self._lessons, self._closed_windows])
        parts = {
            "dense": {"common": self._common.copy(), "priors": priors, "counts": counts},
            "rows": {"keys": directory.keys[rows], "weights": weights, "removed": removed},
        }
        if kind == "checkpoint":
            own = {"rest": self._table[rows, SCORING_WIDTH:], "fields": directory.fields[rows]}
            own |= {"counts": counts.copy(), "id_bytes": np.array([self._id_bytes])}
            own |= {name: array.copy() for name, array in self._filter.items()}
            parts["learner"] = own | directory.state(np.r_[0, rows])
        return parts

    def _field_priors(self, kind: ExportKind, exported_rows: int) -> np.ndarray:
        """They take a walk over all IDs, and move slowly. So a large table's deltas repeat them for a while."""
        directory = self._directory
        self._rows_to_walk += _WALKED_FOR_EACH_CHANGE * exported_rows
        if self._priors is None or kind != "delta" or directory.end <= _ALWAYS_WALKED + self._rows_to_walk:
            ever_used, squares = directory.last_seen[: directory.end], self._filter["field_squares"]
            self._priors = doubt.field_priors(self._table, ever_used, directory.fields, squares, self._lessons)
            self._rows_to_walk = 0
        return self._priors.copy()

    def restore(self, parts: Mapping[str, Arrays]) -> None:
        """A smaller table keeps the IDs that were seen last."""
        dense, rows, state = (parts[name] for name in ("dense", "rows", "learner"))
        if (id_bytes := int(state["id_bytes"][0])) != self._id_bytes:  # a stored model keeps its room for IDs
            self._make_table(id_bytes)
        self._priors = None
        kept = np.sort(np.argsort(state["last_seen"][1:], kind="stable")[-self._directory.capacity :])
        self._table[1 : 1 + len(kept)] = np.hstack([rows["weights"][:, :SCORING_WIDTH], state["rest"]])[kept]
        last_seen = {"last_seen": state["last_seen"][np.r_[0, 1 + kept]]}
        self._directory.restore(rows["keys"][kept], state["fields"][kept], state | last_seen)
        self._common[:], (self._lessons, self._closed_windows) = dense["common"], state["counts"].tolist()
        for name, array in self._filter.items():  # what is kept by field starts anew if their number has changed
            array[:] = state[name] if state[name].shape == array.shape else 0

    def renumber_fields(self, old: Sequence[str], new: Sequence[str]) -> None:
        """After a restore, so that each field keeps its prior where others were added or retired."""
        numbers = [new.index(field) if field in new else NO_FIELD for field in old]
        self._directory.fields[:] = np.array([*numbers, NO_FIELD])[self._directory.fields.clip(max=len(old))]


def _terms_of(slots: Slots) -> Terms:
    """All as one field, since keys differ by field anyway."""
    none = np.empty(0, np.float32)
    return Terms(slots.keys.size, 1, slots.keys.ravel(), np.array([0, slots.keys.size]), none, none)
