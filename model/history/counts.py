"""The learner's counts, in bounded memory.

Each row holds two records. The fresh one has every event that was learned, and goes to the servers. The stale one
follows it through the delay line, and gives the learner its inputs, so that they are as old as a server's were.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.history import kernels, records
from onnstream.model.history.entries import Entries, combine
from onnstream.model.history.kernels import Owners, Timing
from onnstream.model.history.line import DelayLine, Showings, bytes_per_showing
from onnstream.model.network.layout import BOOKKEEPING_BYTES
from onnstream.model.state import HISTORY, HISTORY_LEARNER, Arrays, ExportKind
from onnstream.model.table.directory import Directory

log = logging.getLogger(__name__)

_LINE_SHARE = 0.25  # of the memory


class CountStats(NamedTuple):
    rows: int
    capacity: int
    evicted: int
    waiting_events: int  # in the delay line
    waiting_capacity: int
    uncounted_events: int  # that found it full


def bytes_per_row(most_fields: int) -> int:
    """`most_fields` are those of the longest entry."""
    return 2 * 8 * records.WIDTH + 8 * most_fields + BOOKKEEPING_BYTES


class Counts:
    def __init__(self, features: FeatureSettings, memory_mb: int) -> None:
        self.entries, self._memory = Entries(features), memory_mb << 20
        self._clear()

    def _clear(self) -> None:
        entries, most_fields = self.entries.combining.columns.shape
        capacity = int((1 - _LINE_SHARE) * self._memory) // bytes_per_row(most_fields)
        self._directory = Directory(1, capacity)
        self._fresh, self._stale = (np.zeros((1 + capacity, records.WIDTH)) for _ in range(2))
        self._members = np.zeros((1 + capacity, most_fields), np.uint64)  # so that a value's combinations can be found
        self._line = DelayLine(entries, int(_LINE_SHARE * self._memory) // bytes_per_showing(entries))
        self._counted = self._uncounted = 0

    def stats(self) -> CountStats:
        directory, line = self._directory, self._line
        evicted = directory.admitted - len(directory)
        return CountStats(len(directory), directory.capacity, evicted, len(line), line.capacity, self._uncounted)

    def read_in_turn(self, batch: Batch, timing: Timing, delay: float) -> np.ndarray:
        """Each event's inputs, from the showings that are older than it by the delay. Those are then seen for good."""
        line, entries = self._line, self.entries
        table = self._directory.slots, self._stale, line.ring, line.first, line.end
        inputs, line.first = kernels.read_in_turn(
            _columns_of(batch), entries.combining, timing, delay, *table, entries.bucket_keys
        )
        return inputs

    def read_stale(self, batch: Batch) -> np.ndarray:
        """As for the last event that was read. It changes nothing."""
        return self.read_in_turn(batch, Timing(0.0, 0.0), np.inf)

    def read_fresh(self, batch: Batch) -> np.ndarray:
        """As a server would, from a snapshot that is taken now."""
        keys = combine(batch.keys, self.entries.combining)
        rows, stream = kernels.find_rows(self._directory.slots, keys), self._served_stream()
        rounded = np.vstack([stream, records.from_served(records.as_served(self._fresh[rows.ravel()]))])
        places = np.arange(1, len(rounded), dtype=np.int32).reshape(rows.shape) * (rows > 0) * stream.any()
        return kernels.read(rounded, places, keys, self.entries.bucket_keys)

    def count(self, batch: Batch, timing: Timing, witnesses: int) -> None:
        """A time that is not yet believed is taken for a stray, unless it is within so many more events."""
        directory, line = self._directory, self._line
        if len(batch) > (room := max(line.capacity - len(line), 0)):
            self._note_uncounted(len(batch) - room)
            batch = batch[:room]
        self._counted += (events := len(batch))
        line.make_room(events)
        free = directory.offer_rows(events * len(self.entries.names))
        table = directory.slots, free, self._owners, self._counted, self._fresh, line.ring, line.end
        directory.note_taken(kernels.count(_columns_of(batch), self.entries.combining, timing, *table))
        line.end += events
        line.pull_back_strays(timing.reached + timing.shift, witnesses if room else 0)
        if len(evicted := directory.make_room()):
            self._empty(evicted)

    def forget(self, keys: np.ndarray) -> None:
        """Removes the rows of these values and of their combinations."""
        rows = self._directory.seen_after(0)
        rows = rows[np.isin(self._members[rows], keys).any(axis=1)]
        self._empty(self._directory.forget(self._directory.keys[rows]))

    def export(self, kind: ExportKind) -> dict[str, Arrays]:
        directory = self._directory
        rows, removed = directory.export(kind, self._counted)
        weights = records.as_served(self._fresh.take(rows, axis=0))
        served = {"keys": directory.keys[rows], "weights": weights, "removed": removed}
        parts = {HISTORY: served | {"stream": self._served_stream()}}
        return parts | ({HISTORY_LEARNER: self._state(rows)} if kind == "checkpoint" else {})

    def state(self) -> dict[str, Arrays]:
        """What `restore` takes, with no effect on the next delta."""
        rows = self._directory.in_order_of_key()
        return {HISTORY: {"keys": self._directory.keys[rows]}, HISTORY_LEARNER: self._state(rows)}

    def restore(self, parts: Mapping[str, Arrays], stored_names: Sequence[str]) -> None:
        """Entries may have been added or retired since. A smaller table keeps the rows that were seen last."""
        self._clear()
        if not stored_names:
            return
        keys, state, names = parts[HISTORY]["keys"], parts[HISTORY_LEARNER], self.entries.names
        entry_of = np.array([names.index(name) if name in names else -1 for name in stored_names])[state["entries"]]
        kept = np.flatnonzero(entry_of >= 0)
        if len(kept) > (capacity := self._directory.capacity):
            kept = np.sort(kept[np.argsort(state["last_seen"][1 + kept], kind="stable")[-capacity:]])
        sources, width = np.r_[0, 1 + kept], state["members"].shape[1]
        self._fresh[: len(sources)], self._stale[: len(sources)] = state["fresh"][sources], state["stale"][sources]
        columns = np.arange(self._members.shape[1]).clip(max=width - 1)
        self._members[1 : len(sources)] = state["members"][kept][:, columns]
        self._directory.restore(keys[kept], entry_of[kept], state | {"last_seen": state["last_seen"][sources]})
        self._counted, self._uncounted = state["counts"].tolist()

        rows = np.zeros((len(state["times"]), len(names)), np.int32)
        new_rows = _numbering(sources, 1 + len(keys))
        for entry, name in enumerate(stored_names):
            if name in names:
                rows[:, names.index(name)] = new_rows[state["rows"][:, entry]]
        self._line.restore(Showings(state["times"], state["amounts"], rows), int(state["checked"][0]))

    def _state(self, rows: np.ndarray) -> Arrays:
        directory, line, with_stream = self._directory, self._line.state(), np.r_[0, rows]
        line["rows"] = _numbering(with_stream, len(self._fresh))[line["rows"]]
        own = {"fresh": self._fresh[with_stream], "stale": self._stale[with_stream], "members": self._members[rows]}
        own |= {"entries": directory.fields[rows], "counts": np.array([self._counted, self._uncounted])}
        return own | line | directory.state(with_stream)

    def _served_stream(self) -> np.ndarray:
        """Empty while the learner has seen no counts itself, since it has then learned nothing of what they mean."""
        return self._fresh[0] * (self._stale[0, records.SHOWINGS] > 0)

    @property
    def _owners(self) -> Owners:
        return Owners(self._directory.keys, self._directory.fields, self._members, self._directory.last_seen)

    def _empty(self, rows: np.ndarray) -> None:
        """Rows that the directory has freed."""
        self._fresh[rows] = self._stale[rows] = self._members[rows] = 0
        self._line.keep_rows(self._directory.last_seen)

    def _note_uncounted(self, events: int) -> None:
        if not self._uncounted:
            log.warning(
                "History has room for %s events that the learner may not see yet, and leaves further ones uncounted. "
                "Raise [table] history_mb, or check that the events' times rise",
                f"{self._line.capacity:,}",
            )
        self._uncounted += events


def _columns_of(batch: Batch) -> kernels.Events:
    return batch.keys, batch.times, batch.labels, batch.weights


def _numbering(rows: np.ndarray, size: int) -> np.ndarray:
    """From each of these rows to its place among them, and from any other to 0."""
    numbers = np.zeros(size, np.int32)
    numbers[rows] = np.arange(len(rows))
    return numbers
