"""The registry's schemas by their IDs, each asked for once and opened by its format."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.binary.format import BinarySchema
from onnstream.stream.formats.frames import IdKind, SchemaId
from onnstream.stream.formats.registries.interface import NotRegistered, Registry, RegistryDown
from onnstream.stream.formats.schema import BadSchema, ProtobufRules, Schema, needing_extra

SCHEMA_REASONS = ("unknown_schema", "bad_schema")

_MOST_KEPT = 1000  # of schemas, and of failures
_UNKNOWN_SECONDS = 2.0  # short, since a registry's follower may be a moment behind its leader
_BAD_SECONDS = 60.0
_MISSES_AT_ONCE, _MISSES_A_SECOND = 16.0, 1.0


class Opened(Protocol):
    def find(self, payload: bytes) -> tuple[BinarySchema, int]:
        """The reader of what follows a schema's ID, and how many bytes it took to say which. Raises BadValue."""


class _Failed(NamedTuple):
    reason: str
    detail: str
    until: float


@dataclass
class _Allowance:
    """How many more unknown IDs the registry may be asked for."""

    misses: float = _MISSES_AT_ONCE
    counted_at: float = 0.0

    def is_spent(self, now: float) -> bool:
        self.misses = min(self.misses + (now - self.counted_at) * _MISSES_A_SECOND, _MISSES_AT_ONCE)
        self.counted_at = now
        return self.misses < 1


class SchemaCatalog:
    def __init__(self, registry: Registry, limits: LimitSettings, rules: ProtobufRules) -> None:
        self._registry, self._limits, self._rules = registry, limits, rules
        self._opened: dict[SchemaId, Opened | None] = {}
        self._failed: dict[SchemaId, _Failed] = {}
        # One for each power of two. Garbage gives IDs of any size, and so can't use up the allowance of the real ones.
        self._allowances: defaultdict[tuple[IdKind, int], _Allowance] = defaultdict(_Allowance)

    def open(self, schema_id: SchemaId) -> Opened | None:
        """None for JSON, which needs no schema. Raises BadValue, or a Failure of the registry."""
        if schema_id in self._opened:
            self._opened[schema_id] = self._opened.pop(schema_id)  # the last to be dropped
            return self._opened[schema_id]
        now, allowance = time.monotonic(), self._allowances[schema_id.kind, schema_id.number.bit_length()]
        failed = self._failed.get(schema_id)
        if failed and (now < failed.until or allowance.is_spent(now)):
            raise BadValue(failed.reason, failed.detail)
        if allowance.is_spent(now):
            detail = f"{schema_id}: not asked for, since the registry knows none of many IDs like it"
            raise BadValue("unknown_schema", detail)
        try:
            opened = self._opened[schema_id] = self._read_any_form(schema_id)
        except NotRegistered as error:
            failed = _Failed("unknown_schema", f"{schema_id}: {error}", time.monotonic() + _UNKNOWN_SECONDS)
            allowance.misses -= 1
        except BadSchema as error:
            failed = _Failed("bad_schema", f"{schema_id}: {error}", now + _BAD_SECONDS)
        else:
            _trim(self._opened)
            return opened
        self._failed[schema_id] = failed
        _trim(self._failed)
        raise BadValue(failed.reason, failed.detail)

    def _read_any_form(self, schema_id: SchemaId) -> Opened | None:
        forms = self._registry.schemas(schema_id)
        try:
            return self._read(next(forms), schema_id)
        except BadSchema:
            with suppress(BadSchema, NotRegistered, RegistryDown):  # the first fault is the one to mend
                for schema in forms:
                    return self._read(schema, schema_id)
            raise

    def _read(self, schema: Schema, schema_id: SchemaId) -> Opened | None:
        if schema.kind == "AVRO":
            with needing_extra("avro"):
                from onnstream.stream.formats.avro.messages import AvroMessages
            return AvroMessages(schema, self._limits)
        if schema.kind == "PROTOBUF":
            with needing_extra("protobuf"):
                from onnstream.stream.formats.protobuf.choosing import ProtobufFile
            return ProtobufFile(schema, self._limits, self._rules, schema_id.kind)
        if schema.kind == "JSON":
            return None
        raise BadSchema(f"its type is {schema.kind[:40]}, and only AVRO, PROTOBUF and JSON are read")


def _trim(kept: dict) -> None:
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]
