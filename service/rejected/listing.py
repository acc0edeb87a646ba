"""Finds the list of rejected events in the newest checkpoint, and sums it up."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnstream.model.encoding.values import REASONS
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.state import State
from onnstream.service.config import Config
from onnstream.service.stored import existing_store
from onnstream.stream.kafka.rejected.listing import ListedRange, RejectedList
from onnstream.stream.status import spell_time
from onnstream.stream.store.errors import Damaged
from onnstream.stream.store.manifest import STREAM_PART, Manifest
from onnstream.stream.store.store import Store

log = logging.getLogger(__name__)


class Filter(NamedTuple):
    reason: str | None
    field: str | None
    topic: str | None
    partition: int | None
    offsets: range

    def allows(self, entry: ListedRange) -> bool:
        return (
            self.reason in (None, entry.cause.reason)
            and self.field in (None, entry.cause.field)
            and self.topic in (None, entry.origin.topic)
            and self.partition in (None, entry.origin.partition)
            and entry.first[0] < self.offsets.stop
            and entry.last[0] >= self.offsets.start
        )


class Listed(NamedTuple):
    checkpoint: Manifest
    position: State
    entries: list[ListedRange]  # oldest first
    dropped: int
    unlisted: int

    def notes(self) -> list[str]:
        """How far the list goes, and what it lacks."""
        version, written = self.checkpoint.version, spell_time(self.checkpoint.created)
        notes = [f"The list goes up to checkpoint {version}, written at {written}. The next one adds any since"]
        if self.dropped:
            notes.append(f"The list is full, so the places of the {self.dropped:,} oldest events were dropped")
        if self.unlisted:
            notes.append(f"{self.unlisted:,} more were rejected by an earlier release, which kept no places")
        return notes


def read_list(config: Config, name: str | None, wanted: Filter) -> Listed:
    if wanted.reason not in (None, *REASONS):
        raise ConfigError(f'--reason: "{wanted.reason}" is no reason. Give one of {", ".join(REASONS)}')
    checkpoint, position = _newest_position(existing_store(config, name))
    if position.values.get("kind") != "kafka":
        raise Failure(
            f"checkpoint {checkpoint.version} has read only files, and this lists messages in Kafka. "
            "`train` logs the lines that it rejects"
        )
    listed = RejectedList(position)
    entries, dropped = listed.as_saved()
    return Listed(checkpoint, position, list(filter(wanted.allows, entries)), dropped, listed.unlisted)


def as_object(listed: Listed, limit: int) -> dict[str, Any]:
    return {
        "checkpoint": listed.checkpoint.version,
        "until": spell_time(listed.checkpoint.created),
        "events": sum(entry.events for entry in listed.entries),
        "dropped": listed.dropped,
        "unlisted": listed.unlisted,
        "counts": [
            {"topic": topic, "reason": reason, "field": field or None, "events": events}
            for (topic, reason, field), events in _counts(listed.entries)
        ],
        "places": [_describe(entry) for entry in listed.entries[-limit:]],
    }


def as_text(listed: Listed, limit: int) -> str:
    notes = [f"{note}." for note in listed.notes()]
    if not listed.entries:
        return "\n".join(["No rejected event is listed.", *notes])
    counts = [(f"{events:,}", *what) for what, events in _counts(listed.entries)]
    newest = listed.entries[-limit:]
    places = [
        (f"{e.events:,}", e.origin.topic, str(e.origin.partition), _offsets(e), spell_time(e.seconds), *e.cause)
        for e in newest
    ]
    if len(newest) < len(listed.entries):
        notes.insert(0, f"These are the newest {len(newest):,} of {len(listed.entries):,} places. --limit 0 gives all.")
    return "\n\n".join(
        [
            _table(("events", "topic", "reason", "field"), counts),
            _table(("events", "topic", "partition", "offsets", "latest", "reason", "field"), places),
            "\n".join([*notes, "`onnstream rejected show` prints the messages."]),
        ]
    )


def _newest_position(store: Store) -> tuple[Manifest, State]:
    for checkpoint in store.catalog().checkpoints():
        try:
            return checkpoint, checkpoint.stream_of(store.map_part(checkpoint, STREAM_PART))["source"]
        except Damaged as damage:
            log.warning("Falling back to an older checkpoint: %s", damage)
    raise Failure(f"the store {store.url} has no whole checkpoint. `onnstream learn` lists rejected events in each")


def _counts(entries: Sequence[ListedRange]) -> list[tuple[tuple[str, str, str], int]]:
    counts: Counter[tuple[str, str, str]] = Counter()
    for entry in entries:
        counts[entry.origin.topic, entry.cause.reason, entry.cause.field] += entry.events
    return counts.most_common()


def _describe(entry: ListedRange) -> dict[str, Any]:
    return {
        "topic": entry.origin.topic,
        "partition": entry.origin.partition,
        "offset": entry.first[0],
        "item": entry.first[1],
        "last_offset": entry.last[0],
        "last_item": entry.last[1],
        "events": entry.events,
        "exact": entry.is_exact,
        "latest": spell_time(entry.seconds),
        "reason": entry.cause.reason,
        "field": entry.cause.field or None,
    }


def _offsets(entry: ListedRange) -> str:
    (first, item), (last, _) = entry.first, entry.last
    if not entry.is_exact:
        return f"among {first}-{last}"
    return f"{first}-{last}" if first < last else f"{first}, item {item}" if item else str(first)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column holds numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    padded = ([row[0].rjust(widths[0]), *map(str.ljust, row[1:], widths[1:])] for row in (header, *rows))
    return "\n".join("  ".join(cells).rstrip() for cells in padded)
