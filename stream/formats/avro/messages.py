"""Reads the messages of one Avro schema."""

import io
from collections.abc import Iterator
from typing import Any

import fastavro
import numpy as np

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.spans import Spans
from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.avro import walk
from onnstream.stream.formats.avro.schema import TIMESTAMP_DIGITS, parse_schema
from onnstream.stream.formats.binary.format import BinarySchema
from onnstream.stream.formats.binary.plan import (
    NOWHERE,
    Child,
    Node,
    NodeOf,
    WalkPlan,
    Wanted,
    list_node,
    make_plan,
    map_node,
)
from onnstream.stream.formats.binary.reading import PADDING
from onnstream.stream.formats.binary.writing import Sheet
from onnstream.stream.formats.interface import too_deep, too_large
from onnstream.stream.formats.schema import Schema

_RUN = 4096  # records of a block that are checked at a time
_PLAIN_KINDS = {
    "null": (walk.NULL, 0),
    "boolean": (walk.BOOLEAN, 1),
    "int": (walk.INTEGER, 0),
    "long": (walk.INTEGER, 0),
    "float": (walk.FLOAT, 4),
    "double": (walk.DOUBLE, 8),
    "string": (walk.STRING, -1),
    "bytes": (walk.BYTES, -1),
    "fixed": (walk.BYTES, -1),
}
_FAULTS = {
    walk.TOO_MANY: "it claims far more values than it has bytes",
    walk.CUT_SHORT: "a number or a length runs past its end",
    walk.BAD_CHOICE: "a union, an enum or a boolean has a value that the schema lacks",
    walk.BAD_TEXT: "a string is not UTF-8",
    walk.LEFT_OVER: "bytes are left over after the record",
}


class AvroMessages(BinarySchema):
    def __init__(self, schema: Schema, limits: LimitSettings) -> None:
        super().__init__(limits)
        self._holder, self._named = parse_schema(schema)
        self._types: dict[int, Any] = {}
        self._checking = self._make_plan(NOWHERE)

    def find(self, payload: bytes) -> tuple[BinarySchema, int]:
        return self, 0  # an ID names one type

    def parse(self, payload: bytes) -> Any:
        (outcome,), _ = self._check(_padded(payload), 0, 1, back_to_back=False)
        if outcome > walk.DOUBTFUL:
            raise self._fault(outcome)
        return self._parse_checked(payload)

    def parse_block(self, block: bytes, count: int) -> Iterator[Any]:
        """Each of the records that lie back to back, or a BadValue. Raises one where the rest can't be found."""
        if count > len(block):
            raise self._fault(walk.TOO_MANY)
        data, start = _padded(block), 0
        for done in range(0, count, _RUN):
            for outcome, end in zip(*self._check(data, start, min(_RUN, count - done), back_to_back=True), strict=True):
                if outcome > walk.TOO_DEEP:
                    raise self._fault(outcome)
                if end - start > self.limits.event_bytes:
                    yield too_large(end - start, self.limits)
                else:
                    yield self._fault(outcome) if outcome == walk.TOO_DEEP else self._parse_checked(block[start:end])
                start = end
        if start < len(block):
            raise self._fault(walk.LEFT_OVER)

    def _check(self, data: np.ndarray, start: int, count: int, *, back_to_back: bool) -> tuple[list[int], list[int]]:
        """How each record's walk ends, and where."""
        found = Spans.empty(data, 0, 0)
        sheet = (data, found.forms, found.bounds, found.members, np.zeros(2, np.int64))
        starts, ends = np.full(count, start), np.full(count, len(data) - PADDING)
        outcomes = walk.walk_messages(self._checking, sheet, starts, ends, 0, self.limits.nesting, back_to_back)
        return outcomes.tolist(), ends.tolist()

    def _fault(self, outcome: int) -> BadValue:
        if outcome in (walk.TOO_DEEP, walk.FAR_TOO_DEEP):
            return too_deep(self.limits)
        return BadValue("not_avro", f"not Avro of its schema: {_FAULTS[outcome]}")

    def _parse_checked(self, payload: bytes) -> Any:
        try:
            record: Any = fastavro.schemaless_reader(io.BytesIO(payload), self._holder)
        except (TypeError, ValueError, LookupError, EOFError) as error:  # as for a type that is named "request"
            # The error's own words may quote the message.
            raise BadValue("bad_schema", f"fastavro cannot read its schema ({type(error).__name__})") from None
        return record["value"]

    def _fill(self, plan: WalkPlan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
        return walk.walk_messages(plan, sheet, starts, ends, width, self.limits.nesting, False) == walk.SURE

    def _make_plan(self, wanted: Wanted) -> WalkPlan:
        return make_plan(self._handle(self._holder["fields"][0]["type"]), wanted, self._describe)

    def _handle(self, avro_type: Any) -> int:
        """A type is a dict, a list or a name, and a plan needs something that it can hash."""
        if isinstance(avro_type, str):
            avro_type = self._named.get(avro_type, avro_type)
        self._types[id(avro_type)] = avro_type
        return id(avro_type)

    def _describe(self, handle: int, wanted: Wanted, node_of: NodeOf) -> Node:
        avro_type = self._types[handle]
        if isinstance(avro_type, list):
            branches = [Child(node=node_of(self._handle(branch), wanted)) for branch in avro_type]
            return Node(walk.UNION, branches, size=len(branches))
        if isinstance(avro_type, str):
            avro_type = {"type": avro_type}
        match avro_type["type"]:
            case "record":
                fields = [node_of(self._handle(f["type"]), wanted.under(f["name"])) for f in avro_type["fields"]]
                return Node(walk.RECORD, [Child(node=node) for node in fields], is_odd=bool(wanted.arrived))
            case "array":
                return list_node(walk.ARRAY, self._handle(avro_type["items"]), wanted, node_of)
            case "map":
                return map_node(walk.MAP, self._handle(avro_type["values"]), wanted, node_of)
            case "enum":
                symbols = [Child(text=symbol) for symbol in avro_type["symbols"] if wanted.arrived]
                return Node(walk.ENUM, symbols, size=len(avro_type["symbols"]), is_value=True)
        return _value_node(avro_type, wanted)


def _padded(content: bytes) -> np.ndarray:
    return np.frombuffer(bytearray().join([content, bytes(PADDING)]), np.uint8)


def _value_node(avro_type: dict[str, Any], wanted: Wanted) -> Node:
    kind, size = _PLAIN_KINDS[avro_type["type"]]
    if avro_type["type"] == "fixed":
        size = avro_type["size"]
    meaning = avro_type.get("meaning", "")
    if meaning == "decimal":
        return Node(walk.DECIMAL, size=size, scale=avro_type["scale"], is_value=True)
    if "timestamp" in meaning:
        kind = walk.LOCAL_TIME if meaning.startswith("local") else walk.UTC_TIME
        return Node(kind, scale=10 ** TIMESTAMP_DIGITS[meaning.rpartition("-")[2]], is_value=True)
    is_unspelled = meaning == "uuid" or meaning.startswith("time-")
    kind = walk.DATE if meaning == "date" else kind
    return Node(kind, size=size, is_value=True, is_odd=is_unspelled and bool(wanted.arrived))
