"""Parses an Avro schema, so that fastavro gives JSON's types only."""

import json
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import fastavro
from fastavro.read import LOGICAL_READERS
from fastavro.schema import SchemaParseException, UnknownType

from onnstream.stream.formats.binary import spelling
from onnstream.stream.formats.schema import BadSchema, Schema

TIMESTAMP_DIGITS = {"millis": 3, "micros": 6, "nanos": 9}
_OURS = "onnstream"  # the logical type under which fastavro calls us


class AvroSchema(NamedTuple):
    root: Any  # as fastavro parsed it
    named: dict[str, Any]


def parse_schema(schema: Schema) -> AvroSchema:
    named: dict[str, Any] = {}
    try:
        for text in schema.references.values():
            fastavro.parse_schema(_prepared(json.loads(text)), named)
        # Only a record carries the named types along to fastavro's reader, so anything else is put into one.
        root = _prepared(json.loads(schema.text))
        holder = {"type": "record", "name": "OnnstreamMessage", "fields": [{"name": "value", "type": root}]}
        return AvroSchema(fastavro.parse_schema(holder, named), named)
    except UnknownType as error:
        raise BadSchema(f"it uses the type {str(error)[:100]}, and does not define it") from None
    except KeyError as error:
        raise BadSchema(f"a type lacks its {error}") from None
    except (SchemaParseException, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadSchema(str(error)[:300]) from None


def _prepared(schema: Any) -> Any:
    """Drops the defaults, which only a reader's schema uses, and which fastavro is stricter about than registries."""
    if isinstance(schema, list):
        return [_prepared(branch) for branch in schema]
    if not isinstance(schema, dict):
        return _prepared({"type": schema}) if schema in ("float", "bytes") else schema
    kind = schema["type"]
    if kind == "object" and "properties" in schema:
        raise ValueError("it is a JSON Schema, and JSON messages need no schema")
    if not isinstance(kind, str) or kind not in _TYPES:
        return _prepared(kind)  # a name or a union, wrapped for the sake of some property
    prepared = {key: schema[key] for key in ("type", "name", "namespace", "symbols", "size") if key in schema}
    prepared |= {key: _prepared(schema[key]) for key in ("items", "values") if key in schema}
    if kind in ("record", "error"):
        prepared["type"] = "record"
        prepared["fields"] = [{"name": f["name"], "type": _prepared(f["type"])} for f in schema["fields"]]
        if len({field["name"] for field in prepared["fields"] if field["name"].encode()}) < len(prepared["fields"]):
            raise ValueError(f"the fields of {schema['name']} need different names")
    if "name" in prepared and kind in ("record", "error", "enum", "fixed") and prepared["name"] in _PRIMITIVES:
        raise ValueError(f"{prepared['name']} is the name of a primitive type")
    if kind == "fixed" and not (type(schema["size"]) is int and 0 <= schema["size"] < 1 << 31):
        raise ValueError(f"the size of {schema['name']} is not a number of bytes")
    if meaning := _meaning(schema):
        prepared |= {"logicalType": _OURS, "meaning": meaning, "scale": schema.get("scale", 0)}
    return prepared


def _meaning(schema: dict[str, Any]) -> str | None:
    """As Avro's specification asks, a logical type that is unknown or wrongly declared is passed over."""
    kind, logical, scale = schema["type"], schema.get("logicalType"), schema.get("scale", 0)
    if kind in ("bytes", "fixed"):
        if logical == "decimal" and type(scale) is int and 0 <= scale < 1000:
            return "decimal"
        return "uuid" if logical == "uuid" and schema.get("size") == 16 else "bytes"
    if kind in ("int", "long") and isinstance(logical, str) and logical.startswith(("date", "time", "local")):
        return logical if logical in _SPELLERS else None
    return "float" if kind == "float" else None


def _timestamp(digits: int, zone: str) -> Callable[[int], str]:
    return lambda count: spelling.time_text(count // 10**digits, count % 10**digits * 10 ** (9 - digits), zone)


def _time_of_day(digits: int) -> Callable[[int], str]:
    return lambda count: _timestamp(digits, "")(count).removeprefix("1970-01-01T")


_PRIMITIVES = {"null", "boolean", "int", "long", "float", "double", "bytes", "string"}
_TYPES = _PRIMITIVES | {"record", "error", "enum", "array", "map", "fixed"}
_SPELLERS: dict[str, Callable[[Any], Any]] = {
    "float": spelling.shortest_float32,
    "bytes": spelling.bytes_text,
    "uuid": lambda value: str(uuid.UUID(bytes=value)),
    "date": spelling.date_text,
    **{f"time-{unit}": _time_of_day(digits) for unit, digits in TIMESTAMP_DIGITS.items()},
    **{f"timestamp-{unit}": _timestamp(digits, "Z") for unit, digits in TIMESTAMP_DIGITS.items()},
    **{f"local-timestamp-{unit}": _timestamp(digits, "") for unit, digits in TIMESTAMP_DIGITS.items()},
}


def _spell(value: Any, schema: Any, _reader_schema: object) -> Any:
    meaning = schema["meaning"]
    return spelling.decimal_text(value, schema["scale"]) if meaning == "decimal" else _SPELLERS[meaning](value)


LOGICAL_READERS.update({f"{kind}-{_OURS}": _spell for kind in ("int", "long", "float", "bytes", "fixed")})
