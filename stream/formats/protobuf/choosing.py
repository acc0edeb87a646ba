"""Finds a message's type in its schema: by what the message starts with, or by `schema_message`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from google.protobuf.descriptor import Descriptor

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.stream.formats.frames import IdKind, named_type
from onnstream.stream.formats.protobuf import walk
from onnstream.stream.formats.protobuf.compiling import without_comments
from onnstream.stream.formats.protobuf.descriptors import (
    Linked,
    all_messages_in,
    link_local,
    link_registered,
    messages_in,
)
from onnstream.stream.formats.protobuf.messages import ProtobufMessages
from onnstream.stream.formats.schema import BadSchema, ProtobufRules, Schema

_NO_SUCH_TYPE = "the message names a type that its schema lacks"


class ProtobufFile:
    """A registered file. A message starts with its type: Confluent's indexes, Glue's one index, or Apicurio's name."""

    def __init__(self, schema: Schema, limits: LimitSettings, rules: ProtobufRules, kind: IdKind) -> None:
        root, _, self._naming = link_registered(schema, rules)
        self._limits, self._kind, self._top = limits, kind, messages_in(root)
        self._sorted = sorted(all_messages_in(root), key=lambda message: message.full_name)
        self._named = {named_type(message.name.encode()): message for message in (*self._sorted, *self._top)}
        self._declares_entries = not re.search(r"\bmap\s*<", without_comments(schema.text))
        self._opened: dict[Descriptor, ProtobufMessages] = {}

    def find(self, payload: bytes) -> tuple[ProtobufMessages, int]:
        """The reader of the payload's type, and how many bytes it takes to name that."""
        name = payload[: payload[0] + 1] if payload else b""
        if self._kind is IdKind.GLUE:
            descriptor, size = self._by_glues_index(payload)
        elif name in self._named:
            descriptor, size = self._named[name], len(name)
        elif self._kind in (IdKind.ID, IdKind.GUID):
            descriptor, size = self._by_indexes(payload)
        else:
            raise BadValue("not_protobuf", _NO_SUCH_TYPE)
        if descriptor not in self._opened:
            self._opened[descriptor] = ProtobufMessages(descriptor, self._naming, self._limits)
        return self._opened[descriptor], size

    def _by_glues_index(self, payload: bytes) -> tuple[Descriptor, int]:
        index, size = walk.read_count(np.frombuffer(payload, np.uint8))
        if size < 0 or not 0 <= index < len(self._sorted):
            raise BadValue("not_protobuf", _NO_SUCH_TYPE)
        return self._sorted[index], size

    def _by_indexes(self, payload: bytes) -> tuple[Descriptor, int]:
        data, choices = np.frombuffer(payload, np.uint8), self._top
        count, at = _read_index(data, 0)
        for _ in range(count or 1):  # ends at the first index that fails, whatever the count
            index, at = _read_index(data, at) if count else (0, at)
            descriptor = self._choose(choices, index)
            choices = messages_in(descriptor)
        return descriptor, at

    def _choose(self, messages: Sequence[Descriptor], index: int) -> Descriptor:
        """The entry of a map is a nested type too. Serializers count those where their schema declares them.

        A producer may hold the schema in the other form. None means an entry, which often tells.
        """
        own = [message for message in messages if not message.GetOptions().map_entry]
        for counted in (messages, own) if self._declares_entries else (own, messages):
            if index < len(counted) and counted[index] in own:
                return counted[index]
        raise BadValue("not_protobuf", _NO_SUCH_TYPE)


def open_local(path: Path, name: str | None, limits: LimitSettings, rules: ProtobufRules) -> ProtobufMessages:
    linked = link_local(path, rules)
    return ProtobufMessages(_named(linked, name) if name else _first(linked), linked.naming, limits)


def _first(linked: Linked) -> Descriptor:
    top, extensions = messages_in(linked.root), linked.root.extensions_by_name.values()
    extended = [each.containing_type for each in extensions if each.containing_type.file is not linked.root]
    extended = [message for message in extended if not message.full_name.startswith("google.protobuf.")]
    if extended and (not top or any(each.message_type is top[0] for each in extensions)):
        likeliest = min((_outermost(message).full_name for message in extended), key=len)
        raise BadSchema(f'it extends the messages of other files. Name the topic\'s, as schema_message = "{likeliest}"')
    if not top:
        raise BadSchema("it declares no message")
    return top[0]


def _outermost(message: Descriptor) -> Descriptor:
    return _outermost(message.containing_type) if message.containing_type else message


def _named(linked: Linked, name: str) -> Descriptor:
    messages = {message.full_name: message for file in linked.files for message in all_messages_in(file)}
    for full_name in (f"{linked.root.package}.{name}".lstrip("."), name.lstrip(".")):
        if full_name in messages:
            return messages[full_name]
    alike = [full_name for full_name in messages if full_name.endswith(f".{name}")]
    if len(alike) == 1:
        return messages[alike[0]]
    if alike:
        raise BadSchema(f'schema_message = "{name}" may be any of {", ".join(alike[:20])}. Give one of those')
    own = [file for file in reversed(linked.files) if not file.package.startswith(("google.protobuf", "confluent"))]
    known = [message.name for file in own for message in messages_in(file)]
    raise BadSchema(f'schema_message = "{name}" is not in it. It has {", ".join(known[:20]) or "none"}')


def _read_index(data: np.ndarray, at: int) -> tuple[int, int]:
    index, at = walk.read_index(data, at)
    if index < 0 or at < 0:
        raise BadValue("not_protobuf", "the message indexes after the schema's ID are missing or broken")
    return index, at
