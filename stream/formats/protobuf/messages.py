"""Reads the messages of one Protobuf type."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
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
from onnstream.stream.formats.protobuf.naming import Keys, Naming

_SCALARS = "INT32 INT64 UINT32 UINT64 SINT32 SINT64 BOOL FIXED64 SFIXED64 DOUBLE FIXED32 SFIXED32 FLOAT STRING BYTES"
_KINDS = {getattr(FieldDescriptor, f"TYPE_{name}"): getattr(walk, name) for name in _SCALARS.split()}


class ProtobufMessages(BinarySchema):
    def __init__(self, descriptor: Descriptor, naming: Naming, limits: LimitSettings) -> None:
        super().__init__(limits)
        self._descriptor, self._naming = descriptor, naming
        self._from_bytes = message_factory.GetMessageClass(descriptor).FromString

    def parse(self, payload: bytes) -> Any:
        try:
            return records.PlainMessage(self.limits, self._naming).read(self._from_bytes(payload))
        except (DecodeError, UnicodeDecodeError):
            raise BadValue("not_protobuf", f"not Protobuf of the type {self._descriptor.full_name}") from None

    def _make_plan(self, wanted: Wanted) -> WalkPlan:
        return make_plan(self._descriptor, wanted, partial(_describe, self._naming))

    def _fill(self, plan: WalkPlan, sheet: Sheet, starts: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
        return walk.walk_messages(plan, sheet, starts, ends, width, self.limits.nesting, records.MOST_ZEROS)


class _Item(NamedTuple):
    """One value of a field, which may be repeated."""

    field: FieldDescriptor


def _describe(naming: Naming, what: Descriptor | FieldDescriptor | _Item, wanted: Wanted, node_of: NodeOf) -> Node:
    if isinstance(what, Descriptor):
        return _message_node(naming, what, wanted, node_of)
    if isinstance(what, _Item) or not what.is_repeated:
        return _value_node(naming, what.field if isinstance(what, _Item) else what, wanted, node_of)
    if not records.is_map(what):
        return list_node(walk.REPEATED, _Item(what), wanted, node_of)
    node = map_node(walk.MAP, _Item(what), wanted, node_of)
    has_text_keys = what.message_type.fields_by_number[1].type == FieldDescriptor.TYPE_STRING
    return node._replace(is_odd=node.is_odd or bool(node.children and not has_text_keys))


def _value_node(naming: Naming, field: FieldDescriptor, wanted: Wanted, node_of: NodeOf) -> Node:
    if field.type == FieldDescriptor.TYPE_GROUP:
        return Node(walk.GROUP)
    if field.message_type:
        return _message_node(naming, field.message_type, wanted, node_of)
    if not (enum := field.enum_type):
        return Node(_KINDS[field.type], is_value=True)
    numbers = sorted({value.number for value in enum.values if wanted.arrived})
    symbols = [Child(number, text=naming.symbol(field, enum.values_by_number[number])) for number in numbers]
    return Node(walk.NULL if enum.full_name == records.NULL_VALUE else walk.ENUM, symbols, is_value=True)


def _message_node(naming: Naming, message: Descriptor, wanted: Wanted, node_of: NodeOf) -> Node:
    is_entry, is_wrapper = message.GetOptions().map_entry, records.is_wrapper(message)
    is_odd = bool(wanted.arrived) and not (is_entry or is_wrapper)
    if records.is_spelled(message):
        if wanted.arrived and message.full_name == records.TIMESTAMP:
            return Node(walk.TIMESTAMP, is_value=True)
        is_odd, wanted = is_odd or wanted.is_event, NOWHERE

    fields = sorted(naming.keys_in(message).items(), key=lambda named: named[0].number)
    oneofs = [field.containing_oneof for field, _ in fields]
    children = []
    for field, keys in fields:
        is_value_of_entry = is_entry and field.number == 2
        inner = wanted if is_wrapper or is_value_of_entry else NOWHERE if is_entry else _wanted_of(field, keys, wanted)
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


def _wanted_of(field: FieldDescriptor, keys: Keys, wanted: Wanted) -> Wanted:
    if not keys:
        return NOWHERE
    inner = wanted.under(keys[0])
    if len(keys) > 1:
        return inner._replace(is_odd=True) if inner.arrived else inner.under(keys[1])
    # It shares its key with another field, and the library's side says which of the two counts.
    shares_its_key = not field.is_extension and keys[0] != field.name
    return inner._replace(is_odd=True) if shares_its_key and inner.wants else inner
