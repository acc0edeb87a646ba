"""The ID table: a row of its own for each admitted ID, in bounded memory.

It joins three parts that don't know each other: the directory of IDs, the rows, and the writer of a step's plan.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from onnstream.model.errors import ConfigError
from onnstream.model.network.layout import Layout
from onnstream.model.settings import TableSettings
from onnstream.model.state import Arrays, ExportKind, WriteElsewhere
from onnstream.model.table import ids
from onnstream.model.table.directory import Directory
from onnstream.model.table.evidence import SERVED_SEEN, SERVED_WIDTH
from onnstream.model.table.grouping import PlanWriter, plan_uses
from onnstream.model.table.plan import Plan
from onnstream.model.table.rows import (
    NOISE_KINDS,
    RowsForServers,
    are_finite,
    first_rows,
    read_rows,
    weighted_sums,
    write_rows,
)
from onnstream.model.table.terms import Terms

# Adagrad forgets, so that its steps stop shrinking: over this many events or sightings, whichever takes longer.
HORIZONS = (1e6, 200.0)
MIN_IDS = 64


class ShardStats(NamedTuple):
    ids: int
    capacity: int
    waiting_seconds: float  # for the other ranks, and for what they send


class TableStats(NamedTuple):
    ids: int
    capacity: int
    admitted: int
    evicted: int
    shards: tuple[ShardStats, ...] = ()  # by rank, where there are several


class Table(Protocol):
    """What a learner asks of its rows, whether they lie on one device or on several."""

    @property
    def write_elsewhere(self) -> WriteElsewhere | None: ...

    def stats(self) -> TableStats: ...

    def is_finite(self) -> bool: ...

    def average_rows(self, terms: Terms | None) -> np.ndarray: ...

    def evidence_of(self, terms: Terms) -> np.ndarray: ...

    def evidence_of_fields(self) -> np.ndarray: ...

    def forget(self, keys: np.ndarray) -> None: ...

    def export(self, kind: ExportKind, events: int) -> dict[str, Arrays]: ...


class IdTable:
    """Keys are looked up on the host, and the rows live on the device. No result depends on which row an ID has."""

    write_elsewhere = None

    def __init__(self, layout: Layout, settings: TableSettings, device: torch.device) -> None:
        self._settings, self.admit_after, self._bytes_per_id = settings, settings.admit_after, layout.bytes_per_id
        self._shared_rows = np.arange(shared := len(layout.fields))
        self.capacity = (settings.memory_mb << 20) // layout.bytes_per_id - shared
        self._require(MIN_IDS, "is too small for this model")
        self.rows = first_rows(layout, shared + self.capacity, device)
        self._directory, self._plans = Directory(shared, self.capacity), PlanWriter()
        self._served = RowsForServers(self.rows.weights, settings.served_rows)

    def __len__(self) -> int:
        return len(self._directory)

    def stats(self) -> TableStats:
        admitted = self._directory.admitted
        return TableStats(len(self), self.capacity, admitted, admitted - len(self))

    def require_room(self, stored_ids: int) -> None:
        self._require(stored_ids, f"cannot hold the checkpoint's {stored_ids:,} IDs")

    def _require(self, ids: int, or_else: str) -> None:
        if ids > self.capacity:
            needed = ((len(self._shared_rows) + ids) * self._bytes_per_id >> 20) + 1
            raise ConfigError(f"[table] memory_mb = {self._settings.memory_mb} {or_else}: give it {needed} or more")

    def plan_scoring(self, terms: Terms, plan: Plan[np.ndarray]) -> None:
        self._plans.write(plan, terms, self._directory.find(terms))

    def plan_learning(
        self, terms: Terms, plan: Plan[np.ndarray], events_after: int, patience: ids.Patience = ids.NO_PATIENCE
    ) -> None:
        """Admits the IDs that are due. This step still reads their shared row, so its scores are a server's."""
        rows = self.find_or_admit(terms, ids.AdmissionRule(self.admit_after, events_after, patience))
        self._plans.write(plan, terms, rows)
        self._visit(plan, events_after, has_terms=True)

    def _visit(self, plan: Plan[np.ndarray], events: int, *, has_terms: bool) -> None:
        directory = self._directory
        ids.visit(plan, directory.last_seen, directory.keys, directory.fields, events, HORIZONS, NOISE_KINDS, has_terms)
        directory.make_room()

    def find(self, terms: Terms) -> np.ndarray:
        return self._directory.find(terms)

    def find_or_admit(self, terms: Terms, rule: ids.AdmissionRule, fields: np.ndarray | None = None) -> np.ndarray:
        return self._directory.find_or_admit(terms, rule, fields)

    def is_new(self, rows: np.ndarray) -> np.ndarray:
        """Which were admitted in this step, and so hold nothing yet."""
        return self._directory.last_seen[rows] == 0

    def plan_updating(
        self, rows: np.ndarray, fields: np.ndarray, sightings: np.ndarray, plan: Plan[np.ndarray], events_after: int
    ) -> None:
        """For gradients that come ready, one for each of these rows, which may repeat or have no sighting."""
        plan_uses(plan, rows, fields, sightings)
        self._visit(plan, events_after, has_terms=False)

    def forget(self, keys: np.ndarray) -> None:
        self._directory.forget(keys)

    def is_finite(self) -> bool:
        """Of the rows that changed since the last export."""
        directory, shared_are_finite = self._directory, are_finite(self.rows.weights, self._shared_rows)
        return shared_are_finite and self._served.are_finite(directory.changed_rows(), directory.last_seen)

    def average_rows(self, terms: Terms | None, counted: np.ndarray | bool = True) -> np.ndarray:
        """Each field's embedding averaged over these events, or else its shared row. A mask may leave terms out."""
        if terms is None:
            return read_rows(self.rows.weights, self._shared_rows)
        weights = np.r_[np.ones(len(terms.keys) - len(terms.weights), np.float32), terms.weights] / terms.events
        return weighted_sums(self.rows.weights, self._directory.find(terms), terms.field_starts[:-1], weights * counted)

    def evidence_of(self, terms: Terms) -> np.ndarray:
        """Each term's, as a server holds it, with no information where it has no row."""
        return self._served_evidence(self._directory.find(terms))

    def evidence_of_fields(self) -> np.ndarray:
        return read_rows(self.rows.of_fields, self._shared_rows)

    def _served_evidence(self, rows: np.ndarray) -> np.ndarray:
        served = read_rows(self.rows.evidence[:, :SERVED_WIDTH], rows)
        served[:, SERVED_SEEN] = self._directory.last_seen[rows]
        return served

    def export(self, kind: ExportKind, events: int) -> dict[str, Arrays]:
        """The part `rows`, and in a checkpoint the rows' share of `learner`, where the shared rows come first."""
        directory, weights = self._directory, self.rows.weights
        rows, removed = directory.export(kind, events)
        served = {
            "shared": read_rows(weights, self._shared_rows, self._settings.served_rows),
            "keys": directory.keys[rows],
            "fields": directory.fields[rows],
            "weights": self._served.read(rows, directory.last_seen),
            "evidence": self._served_evidence(rows),
            "removed": removed,
        }
        if kind != "checkpoint":
            return {"rows": served}
        with_shared = np.r_[self._shared_rows, rows]
        learner = {"optimizer": read_rows(self.rows.optimizer, with_shared)} | directory.state(with_shared)
        learner |= {"evidence": read_rows(self.rows.evidence, with_shared), "field_evidence": self.evidence_of_fields()}
        if self._settings.served_rows != "float32":
            learner |= {
                "exact_weights": read_rows(weights, rows),
                "exact_shared": read_rows(weights, self._shared_rows),
            }
        return {"rows": served, "learner": learner}

    def restore(self, rows: Arrays, state: Arrays) -> None:
        self._served.drop_copy()
        write_rows(self.rows.weights, rows["shared"])
        write_rows(self.rows.weights[len(self._shared_rows) :], rows["weights"])
        write_rows(self.rows.optimizer, state["optimizer"])
        write_rows(self.rows.evidence, state["evidence"])
        write_rows(self.rows.of_fields, state["field_evidence"])
        self._directory.restore(rows["keys"], rows["fields"], state)
