"""Which ID has which row, on the host: lookup, admission, eviction and changes. It does not know what a row holds."""

import numpy as np

from onnstream.model.state import Arrays, ExportKind
from onnstream.model.table import ids, keymap
from onnstream.model.table.terms import Terms


class Directory:
    """The first `shared` rows belong to the fields, and the `capacity` after them to IDs."""

    def __init__(self, shared: int, capacity: int) -> None:
        self.shared, self.capacity = shared, capacity
        size = shared + capacity
        self.keys = np.zeros(size, np.uint64)
        self.fields = np.zeros(size, np.int32)
        self.last_seen = np.zeros(size, np.int64)  # the count of events after its last step; 0 for a free row
        self.admitted = 0
        self._sightings = np.zeros((ids.SIGHTING_BUCKETS, ids.WAYS), np.uint32)
        self._first_seen = np.zeros(self._sightings.shape, np.uint32)  # the count of events at each entry's first
        self._free = np.arange(shared, size, dtype=np.int32)
        self.slots = keymap.empty_map(0)
        self.end = shared  # no later row has ever been given out
        # What the next delta must tell the servers.
        self._is_exported = np.zeros(size, np.bool_)
        self._removed: list[np.ndarray] = []
        self._exported_at = 0

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    def find(self, terms: Terms) -> np.ndarray:
        """Each term's row or, where it has none, its field's shared row."""
        return ids.find_rows(self.slots, terms.keys, terms.field_starts)

    def find_or_admit(self, terms: Terms, rule: ids.AdmissionRule, fields: np.ndarray | None = None) -> np.ndarray:
        """The same, but the IDs that are due a row are given one. `fields` has each term's, where they are mixed."""
        free, rows = self.offer_rows(len(terms.keys)), self.find(terms)
        if fields is not None:
            np.copyto(rows, fields, casting="unsafe", where=rows < self.shared)
        self.note_taken(
            ids.admit(
                self.slots, self._sightings, self._first_seen, terms.keys, rows, self.shared, free, self.keys, rule
            )
        )
        return rows

    def offer_rows(self, wanted: int) -> np.ndarray:
        """The free ones, for a kernel that takes up to so many from the front and puts them in `slots`."""
        if 2 * (len(self) + min(wanted, len(self._free))) > len(self.slots):
            self._index(room=wanted)
        return self._free

    def note_taken(self, rows: int) -> None:
        self._free, self.end = self._free[rows:], min(self.end + rows, len(self.keys))
        self.admitted += rows

    def make_room(self) -> np.ndarray:
        """If few rows are free, frees the stalest and returns them. Ties go by key, so a resume evicts the same IDs."""
        if len(self._free) >= self.capacity // 32:
            return self._free[:0]
        seen, wanted = self.last_seen[self.shared :], self.capacity // 16  # the free rows count as the stalest of all
        edge = np.partition(seen, wanted - 1)[wanted - 1]
        rows = np.flatnonzero(seen <= edge) + self.shared
        seen = self.last_seen[rows]
        tied = rows[seen == edge]
        tied = tied[np.argsort(self.keys[tied])[: wanted - len(rows) + len(tied)]]
        stale = np.concatenate([rows[(seen > 0) & (seen < edge)], tied])
        self._remove(stale)
        return stale

    def _remove(self, rows: np.ndarray) -> None:
        keymap.remove(self.slots, self.keys[rows])
        if len(exported := rows[self._is_exported[rows]]):
            self._removed.append(self.keys[exported])
        self.last_seen[rows] = self._is_exported[rows] = 0
        self._free = np.concatenate([self._free, rows], dtype=np.int32)

    def forget(self, keys: np.ndarray) -> np.ndarray:
        """As if these keys had never been seen, so none counts as evicted. Returns the rows that it has freed."""
        found = np.zeros(len(keys), np.uint64)
        keymap.fill_in(self.slots, keys, found)
        self._remove(rows := np.unique(found[found > 0]).astype(np.int32))
        self.admitted -= len(rows)
        ids.forget_sightings(self._sightings, keys)
        return rows

    def seen_after(self, events: int) -> np.ndarray:
        """The rows of the IDs that were seen after so many events."""
        is_seen = self.last_seen[: self.end] > events
        is_seen[: self.shared] = False
        return np.flatnonzero(is_seen)

    def in_order_of_key(self) -> np.ndarray:
        """So that two learners with the same state write the same checkpoint."""
        # Each row's number takes the place of its key's last bits, since a sort is far quicker than an argsort.
        rows, last_bits = self.seen_after(0), np.uint64((1 << self.end.bit_length()) - 1)
        marked = self.keys[rows]
        marked &= ~last_bits
        marked |= rows.view(np.uint64)
        marked.sort()
        np.bitwise_and(marked, last_bits, out=rows.view(np.uint64))
        marked &= ~last_bits
        ties = np.flatnonzero(marked[1:] == marked[:-1])
        tied = rows[places := np.union1d(ties, ties + 1)]
        rows[places] = tied[np.argsort(self.keys[tied])]
        return rows

    def changed_rows(self) -> np.ndarray:
        """Since the last export."""
        return self.seen_after(self._exported_at)

    def export(self, kind: ExportKind, events: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a snapshot that is taken after so many events, and the keys that its servers must drop."""
        is_delta = kind == "delta"
        rows = self.in_order_of_key() if kind == "checkpoint" else self.seen_after(self._exported_at if is_delta else 0)
        removed = np.concatenate([np.empty(0, np.uint64), *(self._removed if is_delta else ())])
        self._is_exported[rows], self._removed, self._exported_at = True, [], events
        return rows, removed

    def _index(self, room: int = 0) -> None:
        rows = self.seen_after(0)
        self.slots = keymap.empty_map(min(len(rows) + room, self.capacity))
        keymap.put(self.slots, self.keys[rows], rows.astype(np.uint64))

    def state(self, rows: np.ndarray) -> Arrays:
        sighted = np.flatnonzero(self._sightings)
        return {
            "last_seen": self.last_seen[rows],
            "sighting_places": sighted.astype(np.uint32),
            "sightings": self._sightings.ravel()[sighted],
            "first_seen": self._first_seen.ravel()[sighted],
            "admitted": np.array([self.admitted]),
        }

    def restore(self, keys: np.ndarray, fields: np.ndarray, state: Arrays) -> None:
        """The IDs take the rows after the shared ones, in order."""
        end = self.end = self.shared + len(keys)
        self.keys[self.shared : end], self.fields[self.shared : end] = keys, fields
        self.last_seen = np.zeros(len(self.keys), np.int64)
        self.last_seen[:end] = state["last_seen"]
        self._sightings[:] = 0
        self._sightings.ravel()[state["sighting_places"]] = state["sightings"]
        self._first_seen = np.zeros(self._sightings.shape, np.uint32)
        if state["first_seen"].any():  # or its pages would take memory for nothing
            self._first_seen.ravel()[state["sighting_places"]] = state["first_seen"]
        self._free = np.arange(end, self.shared + self.capacity, dtype=np.int32)
        self.admitted = int(state["admitted"][0])
        self._is_exported, self._removed, self._exported_at = np.zeros(len(self.keys), np.bool_), [], 0
        self._index()
