"""Reads the messages of one Protobuf type, and finds that type in its file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.message import DecodeError

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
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
from onnstream.stream.formats.binary.writing import Sheet
from onnstream.stream.formats.protobuf import records, walk
from onnstream.stream.formats.protobuf.descriptors import local_file, messages_in, registered_file
from onnstream.stream.formats.schema import BadSchema, Schema

_SCALARS = "INT32 INT64 UINT32 UINT64 SINT32 SINT64 BOOL FIXED64 SFIXED64 DOUBLE FIXED32 SFIXED32 FLOAT STRING BYTES"
_KINDS = {getattr(FieldDescriptor, f"TYPE_{name}"): getattr(walk, name) for name in _SCALARS.split()}


class ProtobufMessages(BinarySchema):
    def __init__(self, descriptor: Descriptor, limits: LimitSettings) -> None:
        super().__init__(limits)
        self._descriptor = descriptor
        self._from_bytes = message_factory.GetMessageClass(descriptor).FromString

    def parse(self, payload: bytes) -> Any:
        try:
            return records.PlainMessage(self.limits).read(self._from_bytes(payload))
        except (DecodeError, UnicodeDecodeError):
            raise BadValue("not_protobuf", f"not Protobuf of the type {self._descriptor.full_name}") from None

    def _make_plan(self, wanted: Wanted) -> WalkPlan:
        return make_plan(self._descriptor, wanted, _describe)

    def _fill(self, plan: WalkPlan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
        return walk.walk_messages(plan, sheet, starts, ends, width, self.limits.nesting, records.MOST_ZEROS)


class ProtobufFile:
    """A registered file. A framed message starts with the indexes of its type in the file."""

    def __init__(self, schema: Schema, limits: LimitSettings, *, numbers: bool) -> None:
        self._top = messages_in(registered_file(schema, numbers=numbers))
        self._limits = limits
        self._opened: dict[Descriptor, ProtobufMessages] = {}

    def find(self, payload: bytes) -> tuple[ProtobufMessages, int]:
        """The reader of the payload's type, and how many bytes the indexes take."""
        data, choices = np.frombuffer(payload, np.uint8), self._top
        count, at = _read_index(data, 0)
        for _ in range(count or 1):  # ends at the first index that fails, whatever the count
            index, at = _read_index(data, at) if count else (0, at)
            descriptor = _choose(choices, index)
            choices = messages_in(descriptor)
        if descriptor not in self._opened:
            self._opened[descriptor] = ProtobufMessages(descriptor, self._limits)
        return self._opened[descriptor], at


def open_local(path: Path, name: str | None, limits: LimitSettings, *, numbers: bool) -> ProtobufMessages:
    file: FileDescriptor = local_file(path, numbers=numbers)
    top = messages_in(file)
    if not name:
        if not top:
            raise BadSchema("it declares no message")
        return ProtobufMessages(top[0], limits)
    for full_name in (f"{file.package}.{name}".lstrip("."), name.lstrip(".")):
        try:
            return ProtobufMessages(file.pool.FindMessageTypeByName(full_name), limits)
        except KeyError:
            continue
    raise BadSchema(f'schema_message = "{name}" is not in it. It has {", ".join(m.name for m in top[:20]) or "none"}')


def _read_index(data: np.ndarray, at: int) -> tuple[int, int]:
    index, at = walk.read_index(data, at)
    if index < 0 or at < 0:
        raise BadValue("not_protobuf", "the message indexes after the schema's ID are missing or broken")
    return index, at


def _choose(messages: Sequence[Descriptor], index: int) -> Descriptor:
    """The entry of a map is a nested type too. Some serializers count those and some don't, and none means one."""
    declared = [message for message in messages if not message.GetOptions().map_entry]
    if index < len(messages) and messages[index] in declared:
        return messages[index]
    if index < len(declared):
        return declared[index]
    raise BadValue("not_protobuf", "the message indexes name a type that its schema lacks")


class _Item(NamedTuple):
    """One value of a field, which may be repeated."""

    field: FieldDescriptor


def _describe(what: Descriptor | FieldDescriptor | _Item, wanted: Wanted, node_of: NodeOf) -> Node:
    if isinstance(what, Descriptor):
        return _message_node(what, wanted, node_of)
    if isinstance(what, _Item) or not what.is_repeated:
        return _value_node(what.field if isinstance(what, _Item) else what, wanted, node_of)
    if not records.is_map(what):
        return list_node(walk.REPEATED, _Item(what), wanted, node_of)
    node = map_node(walk.MAP, _Item(what), wanted, node_of)
    has_text_keys = what.message_type.fields_by_number[1].type == FieldDescriptor.TYPE_STRING
    return node._replace(is_odd=node.is_odd or bool(node.children and not has_text_keys))


def _value_node(field: FieldDescriptor, wanted: Wanted, node_of: NodeOf) -> Node:
    if field.type == FieldDescriptor.TYPE_GROUP:
        return Node(walk.GROUP)
    if field.message_type:
        return _message_node(field.message_type, wanted, node_of)
    if not (enum := field.enum_type):
        return Node(_KINDS[field.type], is_value=True)
    numbers = sorted({value.number for value in enum.values if wanted.arrived})
    symbols = [Child(number, text=enum.values_by_number[number].name) for number in numbers]
    return Node(walk.NULL if enum.full_name == records.NULL_VALUE else walk.ENUM, symbols, is_value=True)


def _message_node(message: Descriptor, wanted: Wanted, node_of: NodeOf) -> Node:
    is_entry, is_wrapper = message.GetOptions().map_entry, records.is_wrapper(message)
    is_odd = bool(wanted.arrived) and not (is_entry or is_wrapper)
    if records.is_spelled(message):
        if wanted.arrived and message.full_name == records.TIMESTAMP:
            return Node(walk.TIMESTAMP, is_value=True)
        is_odd, wanted = is_odd or wanted.is_event, NOWHERE

    fields = sorted(records.named_fields(message).items(), key=lambda named: named[0].number)
    oneofs = [field.containing_oneof for field, _ in fields]
    children = []
    for field, name in fields:
        is_value_of_entry = is_entry and field.number == 2
        inner = wanted if is_wrapper or is_value_of_entry else NOWHERE if is_entry else wanted.under(name)
        rival = oneofs.index(field.containing_oneof) if field.containing_oneof else None
        # An entry with no value, and a wrapper with no field, still stand for something.
        is_implicit = is_value_of_entry or records.is_implicit(field) or (is_wrapper and field.number == 1)
        children.append(Child(field.number, node_of(field, inner), "", rival, is_implicit and bool(inner.wants)))
    return Node(
        walk.WRAPPER if is_entry or is_wrapper else walk.MESSAGE,
        children,
        size=sum(records.is_implicit(field) for field, _ in fields),
        scale=any(child.is_implicit for child in children),
        is_odd=is_odd or (is_wrapper and wanted.is_event),
    )
