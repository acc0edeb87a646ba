"""A parsed message as JSON would hold it. This is the definition; the compiled walk only hurries the usual cases."""

from functools import lru_cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.binary import spelling
from onnstream.stream.formats.interface import too_deep
from onnstream.stream.formats.protobuf.naming import Keys, Naming

TIMESTAMP, DURATION, DECIMAL = "google.protobuf.Timestamp", "google.protobuf.Duration", "confluent.type.Decimal"
MOST_ZEROS = 1_000_000  # they take no bytes, so [limits] event_bytes does not bound them
NULL_VALUE = "google.protobuf.NullValue"
_WRAPPED = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes", "List", "")
_WRAPPERS = {"google.protobuf.Struct", *(f"google.protobuf.{kind}Value" for kind in _WRAPPED)}
_SPELLED_FIELDS = {
    TIMESTAMP: [("seconds", 1, FieldDescriptor.TYPE_INT64), ("nanos", 2, FieldDescriptor.TYPE_INT32)],
    DURATION: [("seconds", 1, FieldDescriptor.TYPE_INT64), ("nanos", 2, FieldDescriptor.TYPE_INT32)],
    DECIMAL: [
        ("value", 1, FieldDescriptor.TYPE_BYTES),
        ("precision", 2, FieldDescriptor.TYPE_UINT32),
        ("scale", 3, FieldDescriptor.TYPE_INT32),
    ],
}


def is_wrapper(message: Descriptor) -> bool:
    """It stands for the one field that it holds."""
    return message.full_name in _WRAPPERS


@lru_cache(4096)
def is_spelled(message: Descriptor) -> bool:
    """It stands for one text or number."""
    fields = [(field.name, field.number, field.type) for field in message.fields if not field.is_repeated]
    return _SPELLED_FIELDS.get(message.full_name) == fields


@lru_cache(4096)
def is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def is_implicit(field: FieldDescriptor) -> bool:
    """Its zero is left out on the wire, so where it is absent it is zero."""
    return not (field.has_presence or field.is_repeated)


@lru_cache(4096)
def _zeros(message: Descriptor, naming: Naming) -> dict[str, Any]:
    implicit = {field: keys for field, keys in naming.keys_in(message).items() if keys and is_implicit(field)}
    return {keys[0]: _scalar(field, field.default_value, naming) for field, keys in implicit.items()}


def _scalar(field: FieldDescriptor, value: Any, naming: Naming) -> Any:
    if enum := field.enum_type:
        symbol = enum.values_by_number.get(value)
        return None if enum.full_name == NULL_VALUE else naming.symbol(field, symbol) if symbol else value
    if isinstance(value, bytes):
        return spelling.bytes_text(value)
    return spelling.shortest_float32(value) if field.type == FieldDescriptor.TYPE_FLOAT else value


class PlainMessage:
    """Reads one message, within the limits."""

    def __init__(self, limits: LimitSettings, naming: Naming) -> None:
        self._limits, self._naming = limits, naming
        self._zeros_left = MOST_ZEROS

    def read(self, message: Any, depth: int = 0) -> Any:
        """`depth` counts the objects and lists around it."""
        descriptor = message.DESCRIPTOR
        if is_spelled(descriptor):
            if descriptor.full_name == TIMESTAMP:
                return spelling.time_text(message.seconds, message.nanos)
            if descriptor.full_name == DURATION:
                return (message.seconds * 10**9 + message.nanos) / 10**9
            return spelling.decimal_text(message.value, message.scale)
        present = message.ListFields()
        if is_wrapper(descriptor):
            held = present or [(f, getattr(message, f.name)) for f in descriptor.fields if not f.has_presence]
            return self._field(held[0][0], held[0][1], depth) if held else None
        record = dict(_zeros(descriptor, self._naming))
        self._zeros_left -= len(record)
        if self._zeros_left < 0:
            raise BadValue("too_large", f"its messages have more than {MOST_ZEROS:,} fields together")
        self._enter(depth)
        keys = self._naming.keys_in(descriptor)
        for field, value in present:
            _put(record, keys[field], self._field(field, value, depth + 1))
        return record

    def _field(self, field: FieldDescriptor, value: Any, depth: int) -> Any:
        if not field.is_repeated:
            return self._value(field, value, depth)
        self._enter(depth)
        if not is_map(field):
            return [self._value(field, item, depth + 1) for item in value]
        entry = field.message_type.fields_by_number[2]
        return {_key_text(key): self._value(entry, item, depth + 1) for key, item in value.items()}

    def _value(self, field: FieldDescriptor, value: Any, depth: int) -> Any:
        return self.read(value, depth) if field.message_type else _scalar(field, value, self._naming)

    def _enter(self, depth: int) -> None:
        if depth >= self._limits.nesting:
            raise too_deep(self._limits)


def _put(record: dict[str, Any], keys: Keys, value: Any) -> None:
    if len(keys) > 1:
        _put(record.setdefault(keys[0], {}), keys[1:], value)
    elif keys:
        held = record.get(keys[0])
        record[keys[0]] = held | value if isinstance(held, dict) and isinstance(value, dict) else value


def _key_text(key: str | bytes | int) -> str:
    return key if isinstance(key, str) else key.hex() if isinstance(key, bytes) else str(key).lower()
