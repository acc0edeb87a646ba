"""The conversion model as it learns. It is small, stays on the host, and shares no weight with the click model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from model.conversions import kernels
from model.conversions.slots import Slots
from model.network.layout import BOOKKEEPING_BYTES
from model.settings import ConversionModelSettings
from model.state import Arrays, ExportKind
from model.table.directory import Directory
from model.table.terms import Terms

SPANS = 10  # each ends twice as late as the one before
_FIRST_CVR, _FACTOR_STD, _NOISE_KINDS = 0.05, 0.02, 256
_LINEAR_RATE, _SPEED_RATE, _FACTOR_RATE, _COMMON_RATE = 0.6, 1.2, 0.03, 0.1  # the first three for one field
_DAMPING, _FACTOR_DAMPING = 0.5, 0.1
_MEMORY_LESSONS = 1e6  # over which a row's Adagrad forgets


class Lessons(NamedTuple):
    """Each says whether a click that had not converted before a span did so in it."""

    slots: Slots
    spans: np.ndarray
    converted: np.ndarray
    weights: np.ndarray


def span_ends(window_seconds: float) -> np.ndarray:
    return window_seconds / 2.0 ** np.arange(SPANS)[::-1]


class ConversionLearner:
    def __init__(self, settings: ConversionModelSettings, fields: int, seed: int) -> None:
        self.settings = settings
        capacity = (settings.table_mb << 20) // (4 * kernels.WIDTH + BOOKKEEPING_BYTES)
        self._directory = Directory(1, capacity)
        self._table = np.zeros((1 + capacity, kernels.WIDTH), np.float32)
        self._noise = np.zeros((_NOISE_KINDS, kernels.WIDTH), np.float32)
        random = np.random.default_rng(seed)
        self._noise[:, : kernels.FACTORS] = random.normal(0, _FACTOR_STD, (_NOISE_KINDS, kernels.FACTORS))
        self._common = np.zeros((2, 1 + SPANS))
        # To begin with, delays have a mean of an eighth of the window.
        self._common[0] = math.log(_FIRST_CVR / (1 - _FIRST_CVR)), *np.log(np.diff(span_ends(8.0), prepend=0))
        by_field = np.array([_LINEAR_RATE, _SPEED_RATE, _FACTOR_RATE]) / math.sqrt(fields)
        self._rates = np.array([*by_field, _COMMON_RATE, _DAMPING, _FACTOR_DAMPING, 1 - 1 / _MEMORY_LESSONS])
        self._lessons = self._exported_at = 0
        self._is_exported = np.zeros(1 + capacity, np.bool_)
        self._removed: list[np.ndarray] = []

    def score(self, slots: Slots) -> np.ndarray:
        rows = self._directory.find(_terms_of(slots)).reshape(slots.keys.shape)
        addresses = self._table.ctypes.data + rows.astype(np.uint64) * np.uint64(self._table.strides[0])
        return kernels.score(*slots, addresses, self._common[0, kernels.BIAS])

    def learn(self, lessons: Lessons) -> np.ndarray:
        """Returns each lesson's chance of a conversion, from before it was learned."""
        directory, slots = self._directory, lessons.slots
        self._lessons += len(slots.keys)
        rows = directory.find_or_admit(_terms_of(slots), 1, self._lessons)
        new = rows[(directory.last_seen[rows] == 0) & (rows > 0)]
        self._table[new] = self._noise[(directory.keys[new] >> np.uint64(32)) % np.uint64(_NOISE_KINDS)]
        directory.last_seen[rows] = self._lessons
        chances = kernels.learn(
            *slots, rows.reshape(slots.keys.shape), *lessons[1:], self._table, self._common, self._rates
        )
        if len(evicted := directory.make_room()):
            self._removed.append(directory.keys[evicted[self._is_exported[evicted]]])
            self._is_exported[evicted] = False
        return chances

    def is_finite(self) -> bool:
        changed = self._table[self._directory.seen_after(self._exported_at)]
        return bool(np.isfinite(self._common).all() and np.isfinite(changed).all())

    def export(self, kind: ExportKind) -> dict[str, Arrays]:
        """Its own `dense` and `rows`, and in a checkpoint `learner`."""
        directory, is_delta = self._directory, kind == "delta"
        rows = directory.seen_after(self._exported_at) if is_delta else directory.in_order_of_key()
        removed = np.concatenate([np.empty(0, np.uint64), *(self._removed if is_delta else ())])
        self._is_exported[rows], self._removed, self._exported_at = True, [], self._lessons
        weights = self._table[rows, : kernels.SERVED_WIDTH]
        parts = {
            "dense": {"common": self._common.copy()},
            "rows": {"keys": directory.keys[rows], "weights": weights, "removed": removed},
        }
        if kind == "checkpoint":
            own = {"rest": self._table[rows, kernels.SERVED_WIDTH :], "lessons": np.array([self._lessons])}
            parts["learner"] = own | directory.state(np.r_[0, rows])
        return parts

    def restore(self, parts: Mapping[str, Arrays]) -> None:
        """A smaller table keeps the IDs that were seen last."""
        dense, rows, state = (parts[name] for name in ("dense", "rows", "learner"))
        kept = np.sort(np.argsort(state["last_seen"][1:], kind="stable")[-self._directory.capacity :])
        self._table[1 : 1 + len(kept)] = np.hstack([rows["weights"], state["rest"]])[kept]
        last_seen = {"last_seen": state["last_seen"][np.r_[0, 1 + kept]]}
        self._directory.restore(rows["keys"][kept], np.zeros(len(kept), np.int32), state | last_seen)
        self._common[:], self._lessons = dense["common"], int(state["lessons"][0])
        self._is_exported[:], self._removed, self._exported_at = False, [], 0


def _terms_of(slots: Slots) -> Terms:
    """All as one field, since keys differ by field anyway."""
    none = np.empty(0, np.float32)
    return Terms(slots.keys.size, 1, slots.keys.ravel(), np.array([0, slots.keys.size]), none, none)
