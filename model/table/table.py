"""The ID table: a row of its own for each admitted ID, in bounded memory."""

from typing import NamedTuple

import numpy as np
import torch

from model.errors import ConfigError
from model.network.layout import Layout
from model.settings import TableSettings
from model.state import Arrays
from model.table import grouping, ids
from model.table.plan import ROWS, Plan
from model.table.rows import Rows
from model.table.terms import Terms

EMBEDDING_STD = 0.01
NOISE_KINDS = 256
# Adagrad forgets, so that its steps stop shrinking: over this many events or sightings, whichever takes longer.
HORIZONS = (1e6, 200.0)
MIN_IDS = 64
COPY_BYTES = 1 << 26  # rows move between the table and a snapshot in pieces of this size


class TableStats(NamedTuple):
    ids: int
    capacity: int
    admitted: int
    evicted: int


class IdTable:
    """Keys are looked up on the host, and the rows live on the device. No result depends on which row an ID has."""

    def __init__(self, layout: Layout, settings: TableSettings, device: torch.device) -> None:
        self._settings = settings
        self._shared = len(layout.fields)
        self.capacity = (settings.memory_mb << 20) // layout.bytes_per_id - self._shared
        if self.capacity < MIN_IDS:
            needed = ((self._shared + MIN_IDS) * layout.bytes_per_id >> 20) + 1
            raise ConfigError(
                f"[table] memory_mb = {settings.memory_mb} is too small for this model: give it {needed} or more"
            )
        size = self._shared + self.capacity
        random = np.random.default_rng(layout.settings.seed)
        embeddings = layout.width - layout.has_linear
        noise = torch.zeros(NOISE_KINDS, layout.width)
        noise[:, :embeddings] = torch.from_numpy(random.normal(0, EMBEDDING_STD, (NOISE_KINDS, embeddings)))
        self.rows = Rows(
            _zeros(size, layout.width, device), _zeros(size, layout.optimizer_width, device), noise.to(device)
        )
        self.rows.weights[: self._shared, :embeddings] = torch.from_numpy(
            random.normal(0, EMBEDDING_STD, (self._shared, embeddings))
        )

        self._keys = np.zeros(size, np.uint64)
        self._fields = np.zeros(size, np.int32)
        self._last_seen = np.zeros(size, np.int64)  # the count of events after its last step; 0 for a free row
        self._is_exported = np.zeros(size, np.bool_)
        self._sightings = np.zeros((ids.SIGHTING_BUCKETS, ids.WAYS), np.uint32)
        self._free = np.arange(self._shared, size, dtype=np.int32)
        self._slots = ids.empty_map(0)
        self._removed: list[np.ndarray] = []
        self._exported_at = 0
        self._admitted = 0
        self._work = np.empty(0, np.int32)

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    def stats(self) -> TableStats:
        return TableStats(len(self), self.capacity, self._admitted, self._admitted - len(self))

    def plan_scoring(self, terms: Terms, plan: Plan[np.ndarray]) -> None:
        self._write_plan(plan, terms, ids.find_rows(self._slots, terms.keys, terms.field_starts))

    def plan_learning(self, terms: Terms, plan: Plan[np.ndarray], events_after: int) -> None:
        """Admits the IDs that are due. This step still reads their shared row, so its scores are a server's."""
        if 2 * (len(self) + min(len(terms.keys), len(self._free))) > len(self._slots):
            self._index(room=len(terms.keys))
        rows = ids.find_rows(self._slots, terms.keys, terms.field_starts)
        taken = ids.admit(
            self._slots,
            self._sightings,
            terms.keys,
            rows,
            self._shared,
            self._free,
            self._keys,
            self._settings.admit_after,
            events_after,
        )
        self._free = self._free[taken:]
        self._admitted += taken
        self._write_plan(plan, terms, rows)
        distinct = plan.row[: plan.counts[ROWS]]
        is_new = ids.visit(distinct, plan.row_sightings, self._last_seen, events_after, HORIZONS, plan.row_memory)
        ids.start_rows(plan, is_new, self._keys, self._fields, NOISE_KINDS)
        if len(self._free) < self.capacity // 32:
            self._evict(self.capacity // 16 - len(self._free))

    def _write_plan(self, plan: Plan[np.ndarray], terms: Terms, rows: np.ndarray) -> None:
        if len(self._work) < grouping.WORK_PER_TERM * len(rows):
            self._work = np.empty(grouping.WORK_PER_TERM * len(rows), np.int32)
        grouping.write_plan(plan, terms, rows, self._work)

    def _seen_after(self, events: int) -> np.ndarray:
        """The rows of the IDs that were seen after so many events."""
        return np.flatnonzero(self._last_seen[self._shared :] > events) + self._shared

    def _in_order_of_key(self) -> np.ndarray:
        """So that two learners with the same state write the same files."""
        rows = self._seen_after(0)
        return rows[np.argsort(self._keys[rows])]

    def _index(self, room: int = 0) -> None:
        rows = self._seen_after(0)
        self._slots = ids.empty_map(min(len(rows) + room, self.capacity))
        ids.put(self._slots, self._keys[rows], rows.astype(np.uint64))

    def _evict(self, count: int) -> None:
        """Frees the stalest rows. Ties go by key, so that a resumed learner evicts the same IDs."""
        rows = self._seen_after(0)
        seen = self._last_seen[rows]
        rows = rows[seen <= np.partition(seen, count - 1)[count - 1]]
        stale = rows[np.lexsort((self._keys[rows], self._last_seen[rows]))[:count]]
        if (exported := stale[self._is_exported[stale]]).size:
            self._removed.append(self._keys[exported])
        self._last_seen[stale], self._is_exported[stale] = 0, False
        self._free = np.concatenate([self._free, stale], dtype=np.int32)
        self._index(room=self.capacity)

    def is_finite(self) -> bool:
        rows = np.concatenate([np.arange(self._shared), self._seen_after(self._exported_at)])
        picked = torch.from_numpy(rows).to(self.rows.weights.device)
        starts = torch.arange(0, len(rows), 256, device=picked.device)
        sums = torch.nn.functional.embedding_bag(picked, self.rows.weights, starts, mode="sum")  # copies no row
        return bool(sums.isfinite().all())

    def export_rows(self, events: int, *, changed_only: bool) -> Arrays:
        rows = self._seen_after(self._exported_at) if changed_only else self._in_order_of_key()
        removed = np.concatenate([np.empty(0, np.uint64), *(self._removed if changed_only else ())])
        self._is_exported[rows], self._removed, self._exported_at = True, [], events
        return {
            "shared": _read(self.rows.weights, np.arange(self._shared)),
            "keys": self._keys[rows],
            "fields": self._fields[rows],
            "weights": _read(self.rows.weights, rows),
            "removed": removed,
        }

    def export_learner_state(self) -> Arrays:
        """For the shared rows, and then for the others in the order of a full export."""
        rows = np.concatenate([np.arange(self._shared), self._in_order_of_key()])
        sighted = np.flatnonzero(self._sightings)
        return {
            "optimizer": _read(self.rows.optimizer, rows),
            "last_seen": self._last_seen[rows],
            "sighting_places": sighted.astype(np.uint32),
            "sightings": self._sightings.ravel()[sighted],
            "admitted": np.array([self._admitted]),
        }

    def restore(self, rows: Arrays, state: Arrays) -> None:
        end = self._shared + len(rows["keys"])
        _write(self.rows.weights, rows["shared"])
        _write(self.rows.weights[self._shared :], rows["weights"])
        _write(self.rows.optimizer, state["optimizer"])
        self._keys[self._shared : end], self._fields[self._shared : end] = rows["keys"], rows["fields"]
        self._last_seen = np.zeros(len(self._keys), np.int64)
        self._last_seen[:end] = state["last_seen"]
        self._sightings[:] = 0
        self._sightings.ravel()[state["sighting_places"]] = state["sightings"]
        self._free = np.arange(end, self._shared + self.capacity, dtype=np.int32)
        self._is_exported[:], self._removed, self._exported_at = False, [], 0
        self._admitted = int(state["admitted"][0])
        self._index()


def _zeros(rows: int, width: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":  # NumPy's zeros take no memory until they are written, and then use huge pages
        return torch.from_numpy(np.zeros((rows, width), np.float32))
    return torch.zeros(rows, width, device=device)


def _piece_rows(table: torch.Tensor) -> int:
    return max(1, COPY_BYTES // (4 * table.shape[1]))


def _pieces(table: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
    return torch.from_numpy(rows).to(table.device).split(_piece_rows(table))


def _read(table: torch.Tensor, rows: np.ndarray) -> np.ndarray:
    """Only these rows leave the device."""
    if not table.is_cuda:
        copy = np.empty((len(rows), table.shape[1]), np.float32)
        torch.index_select(table, 0, torch.from_numpy(rows), out=torch.from_numpy(copy))
        return copy
    pinned = torch.empty(len(rows), table.shape[1], pin_memory=True)
    for target, piece in zip(pinned.split(_piece_rows(table)), _pieces(table, rows), strict=True):
        target.copy_(table.index_select(0, piece))
    return pinned.numpy()


def _write(table: torch.Tensor, rows: np.ndarray) -> None:
    step = _piece_rows(table)
    for start in range(0, len(rows), step):
        piece = torch.tensor(rows[start : start + step])
        table[start : start + len(piece)] = piece
