"""The JSON files: manifests, the status and a rewind's order."""

from contextlib import suppress
from typing import Any

import msgspec


class _OldRewind(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    skip: tuple[float, float] | None = None
    more_skips: tuple[tuple[float, float], ...] = ()


def upgrade_manifest(fields: dict[str, Any]) -> None:
    """In place. It keeps its `format`, which tells how its data files are to be read."""
    fields["definition"]["features"].setdefault("spelling", 1)
    for topic in (fields["state"] or {}).get("source", {}).get("topics", {}).values():
        topic |= {"untouched": [], "read_before": []}


def upgrade_rewind(data: bytes) -> bytes:
    try:
        old = msgspec.json.decode(data, type=_OldRewind)
    except msgspec.DecodeError:  # it is today's, or its reader will name the damage
        return data
    spans = [old.skip, *old.more_skips] if old.skip or old.more_skips else []
    return msgspec.json.encode({"version": old.version, "spans": spans})


def upgrade_status(data: bytes) -> bytes:
    """Format 1 had no phase, and its curve no counts of clicks, so each stretch gets the lifetime's click rate."""
    fields = msgspec.json.decode(data, type=dict)
    if "phase" in fields:
        return data
    with suppress(KeyError, TypeError, ZeroDivisionError):  # its reader will name the damage
        fields["phase"] = "trained" if fields["source"]["broker_up"] is None else "learning"
        lifetime, before = fields["quality"]["lifetime"], 0
        for point in fields["quality"]["history"]:
            weight, before = point["events"] - before, point["events"]
            point |= {"weight": weight, "clicks": weight * lifetime["clicks"] / lifetime["weight"]}
    return msgspec.json.encode(fields)
