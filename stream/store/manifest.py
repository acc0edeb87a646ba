"""The manifest: the one file whose presence makes a snapshot exist."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from onnstream.model.state import CVR, HISTORY, Arrays, ExportKind, ModelSnapshot, Output, State, scatter
from onnstream.stream.store.errors import Damaged, NewerFormat
from onnstream.stream.store.upgrade.documents import upgrade_manifest
from onnstream.stream.store.upgrade.model import upgrade_model
from onnstream.stream.store.upgrade.position import upgrade_position
from onnstream.stream.store.upgrade.trainer import upgrade_trainer

FORMAT = 3
STREAM_PART = "stream"  # the arrays of the stream's state; every other part is the model's
HeldBy = Literal["gate", "breaker", "catch_up", "warning", "doubt"]


class StoredFile(Struct, frozen=True):
    bytes: int
    xxh3_128: str


class Traffic(Struct, frozen=True):
    """What the learner had lately read when it took a snapshot."""

    event_time: float | None = None  # the latest so far, in seconds since 1970
    observed_ctr: float | None = None
    logloss: float | None = None
    warnings: tuple[str, ...] = ()  # the kinds that stood
    events_read: int | None = None  # with those that were not learned


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    version: int
    kind: ExportKind
    parent: int | None  # the version that a delta is laid over
    created: float  # seconds since 1970
    events: int  # learned in all
    held_by: HeldBy | None
    held_because: str | None
    held_at: int | None = None  # the version that servers go back to, while this is the newest snapshot
    unfit: dict[Output, str] = {}  # the outputs that are served as null, and why
    traffic: Traffic = Traffic()
    forgotten: tuple[str, ...] = ()  # the standing orders of `forget` that its model has been through
    folder: str  # under data/; no other snapshot has the same, even in a store that was emptied
    files: dict[str, StoredFile]  # by part
    state: dict[str, Any] | None  # in a checkpoint: the JSON half of the stream's state
    definition: dict[str, Any]

    @property
    def checkpoint(self) -> bool:
        return self.kind == "checkpoint"

    @property
    def published(self) -> bool:
        return self.held_by is None

    def is_from_before(self, orders: Iterable[str]) -> bool:
        """Whether its model has not been through all of these orders of `forget`."""
        return not set(orders) <= set(self.forgotten)

    @property
    def served_parts(self) -> list[str]:
        return [part for part in self.files if part.partition("-")[0] in ("dense", "rows", CVR, HISTORY)]

    @property
    def undone(self) -> list[list[int]]:
        """In a checkpoint: the first and last version of each run of snapshots that a rewind on its way undid."""
        return (self.state or {}).get("lineage", {}).get("undone", [])

    @property
    def position(self) -> dict[str, Any]:
        """In a checkpoint: the JSON half of the source's position."""
        return (self.state or {}).get("source", {})

    @property
    def breaker(self) -> tuple[int, int | None]:
        """In a checkpoint: the events that the breaker had seen, and how many by its trip if it was open."""
        breaker = (self.state or {}).get("trainer", {}).get("breaker", {})
        return breaker.get("events", 0), breaker.get("opened_at")

    @property
    def size(self) -> int:
        """Of its own data files, in bytes."""
        return sum(file.bytes for file in self.files.values())

    def snapshot_of(self, parts: Mapping[str, Arrays]) -> ModelSnapshot:
        """Its model, as today's format has it."""
        snapshot = ModelSnapshot(self.definition, parts, self.unfit)
        return snapshot if self.format == FORMAT else upgrade_model(snapshot)

    def stream_of(self, arrays: Arrays) -> dict[str, State]:
        """Of a checkpoint: the parts of the stream's state, as today's format has them. It takes STREAM_PART."""
        parts = scatter(State(self.state or {}, arrays))
        if self.format < FORMAT:
            parts["trainer"] = upgrade_trainer(parts["trainer"])
            fields = list(self.definition["layout"]["row"])
            parts["source"] = upgrade_position(parts["source"], parts["trainer"], fields)
        return parts

    def encode(self) -> bytes:
        """One key a line, after a first line that holds the checksum of all the others."""
        # Unlike msgspec, json keeps an infinite time in a position as it is.
        fields = msgspec.to_builtins(msgspec.structs.replace(self, definition={}), enc_hook=np.generic.item)
        texts = {key: json.dumps(value).encode() for key, value in fields.items()}
        texts["definition"] = msgspec.json.format(msgspec.json.encode(self.definition), indent=0)  # long, and finite
        body = b",\n".join(b'"%s": %s' % (key.encode(), text) for key, text in texts.items()) + b"}\n"
        return _checksum_line(body) + body

    @classmethod
    def decode(cls, data: bytes, version: int) -> "Manifest":
        try:
            fields = json.loads(data)
            if fields["format"] > FORMAT:
                raise NewerFormat(
                    f"snapshot {version} has format {fields['format']}, and this release reads format {FORMAT}. "
                    "Upgrade onnstream"
                )
            if fields["format"] < FORMAT:
                upgrade_manifest(fields)
            manifest = msgspec.convert(fields, cls)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"the manifest of snapshot {version} is damaged: {error}") from error
        if not data.startswith(_checksum_line(data.partition(b"\n")[2])) or manifest.version != version:
            raise Damaged(f"the manifest of snapshot {version} is damaged: it does not match its checksum or its name")
        return manifest


def _checksum_line(body: bytes) -> bytes:
    return f'{{"xxh3_128": "{xxhash.xxh3_128_hexdigest(body)}",\n'.encode()
