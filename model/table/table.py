"""The ID table: a row of its own for each admitted ID, in bounded memory.

It joins three parts that don't know each other: the directory of IDs, the rows, and the writer of a step's plan.
"""

from typing import NamedTuple

import numpy as np
import torch

from onnstream.model.errors import ConfigError
from onnstream.model.network.layout import Layout
from onnstream.model.settings import TableSettings
from onnstream.model.state import Arrays
from onnstream.model.table import ids
from onnstream.model.table.directory import Directory
from onnstream.model.table.grouping import PlanWriter, plan_uses
from onnstream.model.table.plan import ROWS, Plan
from onnstream.model.table.rows import NOISE_KINDS, are_finite, first_rows, read_rows, weighted_sums, write_rows
from onnstream.model.table.terms import Terms

# Adagrad forgets, so that its steps stop shrinking: over this many events or sightings, whichever takes longer.
HORIZONS = (1e6, 200.0)
MIN_IDS = 64


class TableStats(NamedTuple):
    ids: int
    capacity: int
    admitted: int
    evicted: int


class IdTable:
    """Keys are looked up on the host, and the rows live on the device. No result depends on which row an ID has."""

    def __init__(self, layout: Layout, settings: TableSettings, device: torch.device) -> None:
        self._settings, self.admit_after = settings, settings.admit_after
        shared = len(layout.fields)
        self.capacity = (settings.memory_mb << 20) // layout.bytes_per_id - shared
        if self.capacity < MIN_IDS:
            needed = ((shared + MIN_IDS) * layout.bytes_per_id >> 20) + 1
            raise ConfigError(
                f"[table] memory_mb = {settings.memory_mb} is too small for this model: give it {needed} or more"
            )
        self.rows = first_rows(layout, shared + self.capacity, device)
        self._directory, self._plans = Directory(shared, self.capacity), PlanWriter()
        self._shared_rows = np.arange(shared)
        # What the next delta must tell the servers.
        self._is_exported = np.zeros(shared + self.capacity, np.bool_)
        self._removed: list[np.ndarray] = []
        self._exported_at = 0

    def __len__(self) -> int:
        return len(self._directory)

    def stats(self) -> TableStats:
        admitted = self._directory.admitted
        return TableStats(len(self), self.capacity, admitted, admitted - len(self))

    def plan_scoring(self, terms: Terms, plan: Plan[np.ndarray]) -> None:
        self._plans.write(plan, terms, self._directory.find(terms))

    def plan_learning(self, terms: Terms, plan: Plan[np.ndarray], events_after: int) -> None:
        """Admits the IDs that are due. This step still reads their shared row, so its scores are a server's."""
        directory = self._directory
        self._plans.write(plan, terms, self.find_or_admit(terms, events_after))
        distinct = plan.row[: plan.counts[ROWS]]
        is_new = ids.visit(distinct, plan.row_sightings, directory.last_seen, events_after, HORIZONS, plan.row_memory)
        ids.pick_noise(plan, is_new, directory.keys, directory.fields, NOISE_KINDS)
        ids.read_shared_rows(plan)
        self._make_room()

    def find(self, terms: Terms) -> np.ndarray:
        return self._directory.find(terms)

    def find_or_admit(self, terms: Terms, events_after: int) -> np.ndarray:
        return self._directory.find_or_admit(terms, self.admit_after, events_after)

    def is_new(self, rows: np.ndarray) -> np.ndarray:
        """Which were admitted in this step, and so hold nothing yet."""
        return self._directory.last_seen[rows] == 0

    def plan_updating(
        self, rows: np.ndarray, fields: np.ndarray, sightings: np.ndarray, plan: Plan[np.ndarray], events_after: int
    ) -> None:
        """For gradients that come ready, one for each of these rows, which may repeat or have no sighting."""
        directory, count = self._directory, plan_uses(plan, rows, fields, sightings)
        distinct = plan.row[:count]
        is_new = ids.visit(distinct, plan.row_sightings, directory.last_seen, events_after, HORIZONS, plan.row_memory)
        ids.pick_noise(plan, is_new, directory.keys, directory.fields, NOISE_KINDS)
        self._make_room()

    def _make_room(self) -> None:
        directory = self._directory
        if len(evicted := directory.make_room()):
            if len(exported := evicted[self._is_exported[evicted]]):
                self._removed.append(directory.keys[exported])
            self._is_exported[evicted] = False

    def is_finite(self) -> bool:
        """Of the rows that changed since the last export."""
        return are_finite(self.rows.weights, np.r_[self._shared_rows, self._directory.seen_after(self._exported_at)])

    def average_rows(self, terms: Terms | None, counted: np.ndarray | bool = True) -> np.ndarray:
        """Each field's embedding averaged over these events, or else its shared row. A mask may leave terms out."""
        if terms is None:
            return read_rows(self.rows.weights, self._shared_rows)
        weights = np.r_[np.ones(len(terms.keys) - len(terms.weights), np.float32), terms.weights] / terms.events
        return weighted_sums(self.rows.weights, self._directory.find(terms), terms.field_starts[:-1], weights * counted)

    def export_rows(self, events: int, *, changed_only: bool) -> Arrays:
        directory = self._directory
        rows = directory.seen_after(self._exported_at) if changed_only else directory.in_order_of_key()
        removed = np.concatenate([np.empty(0, np.uint64), *(self._removed if changed_only else ())])
        self._is_exported[rows], self._removed, self._exported_at = True, [], events
        return {
            "shared": read_rows(self.rows.weights, self._shared_rows),
            "keys": directory.keys[rows],
            "fields": directory.fields[rows],
            "weights": read_rows(self.rows.weights, rows, self._settings.served_rows),
            "removed": removed,
        }

    def export_learner_state(self) -> Arrays:
        """For the shared rows, and then for the others in the order of a full export."""
        rows = np.r_[self._shared_rows, self._directory.in_order_of_key()]
        state = {"optimizer": read_rows(self.rows.optimizer, rows)} | self._directory.state(rows)
        if self._settings.served_rows != "float32":
            state["exact_weights"] = read_rows(self.rows.weights, rows[len(self._shared_rows) :])
        return state

    def restore(self, rows: Arrays, state: Arrays) -> None:
        write_rows(self.rows.weights, rows["shared"])
        write_rows(self.rows.weights[len(self._shared_rows) :], rows["weights"])
        write_rows(self.rows.optimizer, state["optimizer"])
        self._directory.restore(rows["keys"], rows["fields"], state)
        self._is_exported[:], self._removed, self._exported_at = False, [], 0
