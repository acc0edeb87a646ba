"""From a schema's text or descriptors to the library's account of its messages."""

import base64
import binascii
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

from onnstream.stream.formats.protobuf.compiling import CONFLUENT_FILES, compile_texts, local_texts
from onnstream.stream.formats.protobuf.naming import Naming, is_text_in_openrtb, openrtb_messages
from onnstream.stream.formats.schema import BadSchema, ProtobufRules, Schema

_ROOT = "schema.proto"
_FIXED_FILES = ("google/protobuf/descriptor.proto", "google/protobuf/struct.proto")


class Linked(NamedTuple):
    root: FileDescriptor
    files: list[FileDescriptor]  # the root too
    naming: Naming


def link_registered(schema: Schema, rules: ProtobufRules) -> Linked:
    """A registry gives each file as .proto text, or as a descriptor in base64."""
    files: dict[str, FileDescriptorProto] = {}
    texts: dict[str, str] = {}
    root = "_" * any(name == _ROOT for name in schema.references) + _ROOT
    for name, text in {**schema.references, root: schema.text}.items():
        if name.startswith("google/protobuf/") and _built_in(name):
            continue  # some producers register these too
        if descriptor := _from_base64(text):
            descriptor.name = name
            files[name] = descriptor
        else:
            texts[name] = text
    if texts:
        files |= compile_texts(texts, list(files.values()))
    return _link(files, root, rules)


def link_local(path: Path, rules: ProtobufRules) -> Linked:
    """A .proto file, or a descriptor set, whose root is its last file."""
    if path.suffix.lower() == ".proto":
        texts = local_texts(path)
        return _link(compile_texts(texts), list(texts)[-1], rules)
    try:
        listed = FileDescriptorSet.FromString(path.read_bytes()).file
    except DecodeError:
        listed = FileDescriptorSet().file
    if not listed:
        raise BadSchema("it is no Avro schema, no .proto file, and no descriptor set from protoc")
    return _link({file.name: file for file in listed}, listed[-1].name, rules)


def messages_in(holder: FileDescriptor | Descriptor) -> list[Descriptor]:
    """In the order of their declarations, which is what a message's indexes count."""
    if isinstance(holder, Descriptor):
        return list(holder.nested_types)
    declared = FileDescriptorProto.FromString(holder.serialized_pb).message_type
    return [holder.message_types_by_name[message.name] for message in declared]


def all_messages_in(holder: FileDescriptor | Descriptor) -> Iterator[Descriptor]:
    for message in messages_in(holder):
        yield message
        yield from all_messages_in(message)


def _from_base64(text: str) -> FileDescriptorProto | None:
    try:
        return FileDescriptorProto.FromString(base64.b64decode(text.strip(), validate=True))
    except (binascii.Error, ValueError, DecodeError):
        return None


def _built_in(name: str) -> FileDescriptorProto | None:
    if not re.fullmatch(r"google/(protobuf|type|api|rpc)/\w+\.proto", name):
        return None
    try:
        module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
    except ModuleNotFoundError:
        return None
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def _link(files: dict[str, FileDescriptorProto], root: str, rules: ProtobufRules) -> Linked:
    """All of them, since a file that nothing imports may declare extensions."""
    ordered: dict[str, FileDescriptorProto] = {}

    def add(name: str, importers: tuple[str, ...]) -> None:
        if name in importers or len(importers) > 100:
            raise BadSchema(f"{name} imports itself")
        if name in ordered:
            return
        if name not in files and name in CONFLUENT_FILES:
            files.update(compile_texts({name: CONFLUENT_FILES[name]}) | files)
        file = files.get(name) or _built_in(name)
        if not file:
            raise BadSchema(f"{importers[-1]} imports {name}, which is not given with it")
        for imported in file.dependency:
            add(imported, (*importers, name))
        ordered[name] = file

    for name in list(files):
        add(name, ())
    pool = _pool_of(ordered)
    openrtb = openrtb_messages(map(pool.FindFileByName, ordered)) if rules.knows_openrtb else frozenset[str]()
    if rules.numbers or openrtb:
        for name in ordered.keys() - _FIXED_FILES:
            for field, linked in _fields_in(ordered[name], pool.FindFileByName(name)):
                is_openrtb = linked.containing_type.full_name in openrtb
                if not is_text_in_openrtb(linked) if is_openrtb else rules.numbers:
                    _make_number(field, linked)
        pool = _pool_of(ordered)
    return Linked(pool.FindFileByName(root), list(map(pool.FindFileByName, ordered)), Naming(openrtb, rules.names))


def _pool_of(files: dict[str, FileDescriptorProto]) -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in files.values():
            pool.AddSerializedFile(file.SerializeToString())
    except TypeError as error:
        raise BadSchema(str(error)[:300]) from None
    return pool


def _make_number(field: FieldDescriptorProto, linked: FieldDescriptor) -> None:
    """An enum or a boolean is an int32 on the wire. Read as one, it keeps even a value newer than the schema."""
    if linked.type in (FieldDescriptorProto.TYPE_ENUM, FieldDescriptorProto.TYPE_BOOL):
        field.type = FieldDescriptorProto.TYPE_INT32
        field.ClearField("type_name")
        field.ClearField("default_value")
    elif linked.message_type and linked.message_type.full_name == "google.protobuf.BoolValue":
        field.type_name = ".google.protobuf.Int32Value"


def _fields_in(declared: Any, linked: Any) -> Iterator[tuple[FieldDescriptorProto, Any]]:
    """Each field as it is declared, which may leave its type open, and as the library has linked it."""
    yield from ((field, linked.extensions_by_name[field.name]) for field in declared.extension)
    if isinstance(declared, descriptor_pb2.DescriptorProto):
        yield from ((field, linked.fields_by_name[field.name]) for field in declared.field)
        inner = [(message, linked.nested_types_by_name[message.name]) for message in declared.nested_type]
    else:
        inner = [(message, linked.message_types_by_name[message.name]) for message in declared.message_type]
    for pair in inner:
        yield from _fields_in(*pair)
