"""JSON events as plain records, for looking at a sample or sending rows on. Learning goes through the encoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from model.encoding.values import ABSENT, lookup

_MOST_COLUMNS = 1000  # an object whose keys are IDs would give a column for each
_MOST_LEVELS = 16


def objects_in(message: bytes) -> list[dict[str, Any]] | None:
    """None unless the message is an object or an array of them."""
    try:
        decoded = msgspec.json.decode(message)
    except (ValueError, RecursionError):
        return None
    objects = decoded if isinstance(decoded, list) else [decoded]
    return objects if all(isinstance(item, dict) for item in objects) else None


def records_in(messages: Sequence[bytes | None]) -> list[dict[str, Any]]:
    return [record for message in messages if message for record in objects_in(message) or ()]


def absent_names(records: Sequence[dict[str, Any]], names: Sequence[str]) -> list[str]:
    return [name for name in names if all(lookup(record, name) is ABSENT for record in records)]


def flatten(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """The records by column, with a dotted name for each nested value and None where a record lacks one."""
    columns: dict[str, list[Any]] = {}
    for row, record in enumerate(records):
        for name, value in _leaves(record, ""):
            if name not in columns and len(columns) < _MOST_COLUMNS:
                columns[name] = [None] * len(records)
            if name in columns:
                columns[name][row] = value
    return columns


def _leaves(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < _MOST_LEVELS:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
