"""From a schema's text or descriptors to the library's account of its messages."""

import base64
import binascii
import importlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

import grpc_tools
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError
from google.type import date_pb2

from onnstream.model.errors import Failure
from onnstream.stream.formats.schema import BadSchema, Schema

_ROOT = "schema.proto"
_FIXED_FILES = ("google/protobuf/descriptor.proto", "google/protobuf/struct.proto")

# Registries have these built in, so a schema imports them with no reference.
_CONFLUENT_FILES = {
    "confluent/type/decimal.proto": """syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/types/decimal.proto": 'syntax = "proto3"; import public "confluent/type/decimal.proto";',
    "confluent/type/variant.proto": """syntax = "proto3"; package confluent.type;
        message Variant { bytes metadata = 1; bytes value = 2; }""",
    "confluent/meta.proto": """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        message Meta {
            string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4;
        }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }""",
}


def registered_file(schema: Schema, *, numbers: bool) -> FileDescriptor:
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
        files |= _compile(list(texts), texts=texts, given=list(files.values()))
    return _link(files, root, numbers)


def local_file(path: Path, *, numbers: bool) -> FileDescriptor:
    """A .proto file, whose imports start at its folder or one above it, or a descriptor set, whose last file counts."""
    if path.suffix.lower() == ".proto":
        root = _import_root(path.absolute())
        name = path.absolute().relative_to(root).as_posix()
        return _link(_compile([name], folder=root), name, numbers)
    try:
        files = {file.name: file for file in FileDescriptorSet.FromString(path.read_bytes()).file}
    except DecodeError:
        files = {}
    if not files:
        raise BadSchema("it is no Avro schema, no .proto file, and no descriptor set from protoc")
    return _link(files, list(files)[-1], numbers)


def messages_in(holder: FileDescriptor | Descriptor) -> list[Descriptor]:
    """In the order of their declarations, which is what a message's indexes count."""
    if isinstance(holder, Descriptor):
        return list(holder.nested_types)
    declared = FileDescriptorProto.FromString(holder.serialized_pb).message_type
    return [holder.message_types_by_name[message.name] for message in declared]


def _import_root(path: Path) -> Path:
    imports = re.findall(r"""^\s*import\s+(?:\w+\s+)?["'](.+?)["']""", path.read_text("utf-8", "replace"), re.M)
    own = [name for name in imports if not name.startswith(("google/", "confluent/"))]
    return next((folder for folder in path.parents if all((folder / name).exists() for name in own)), path.parent)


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


def _compile(
    names: Sequence[str],
    *,
    folder: Path | None = None,
    texts: dict[str, str] | None = None,
    given: Sequence[FileDescriptorProto] = (),
) -> dict[str, FileDescriptorProto]:
    """Runs protoc, in a process of its own since it prints its errors. Gives the files and all that they import."""
    with tempfile.TemporaryDirectory() as scratch:
        sources, result, inputs = Path(scratch, "sources"), Path(scratch, "result"), Path(scratch, "inputs")
        for name, text in (_CONFLUENT_FILES | (texts or {})).items():
            if not re.fullmatch(r"\w[\w./+-]{0,200}", name) or ".." in PurePosixPath(name).parts:
                raise BadSchema(f"{name[:100]!r} is not the relative name of a file")
            try:
                (sources / name).parent.mkdir(parents=True, exist_ok=True)
                (sources / name).write_text(text, "utf-8")
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise BadSchema(f"{name} is both a file and a folder") from None
        inputs.write_bytes(FileDescriptorSet(file=given).SerializeToString())
        folders = [folder or sources, sources, resources.files(grpc_tools) / "_proto"]
        options = [f"-I{each}" for each in folders] + [f"-Igoogle={Path(date_pb2.__file__).parents[1]}"]
        options += [f"--descriptor_set_in={inputs}", f"--descriptor_set_out={result}", "--include_imports"]
        if complaint := _run_protoc([*options, *names], folder or sources):
            raise BadSchema(complaint.replace(f"{sources}/", "")[:300])
        return {file.name: file for file in FileDescriptorSet.FromString(result.read_bytes()).file}


def _run_protoc(arguments: Sequence[str], folder: Path) -> str | None:
    """Its first complaint about the schema. Any other end must not be taken for one, or messages would be rejected."""
    command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *arguments]
    # In a session of its own, it is spared the Ctrl-C that is meant for the learner.
    run = subprocess.run(command, capture_output=True, cwd=folder, start_new_session=True)
    lines = [line for line in run.stderr.decode(errors="replace").splitlines() if "warning" not in line.lower()]
    if not run.returncode:
        return None
    if run.returncode != 1 or not lines or lines[0].startswith("Traceback"):
        raise Failure(f"protoc ended with status {run.returncode} while compiling a schema. {''.join(lines[-1:])}")
    return lines[0]


def _link(files: dict[str, FileDescriptorProto], root: str, numbers: bool) -> FileDescriptor:
    ordered: dict[str, FileDescriptorProto] = {}

    def add(name: str, importers: tuple[str, ...]) -> None:
        if name in importers or len(importers) > 100:
            raise BadSchema(f"{name} imports itself")
        if name in ordered:
            return
        if name not in files and name in _CONFLUENT_FILES:
            files.update(_compile([name]) | files)
        file = files.get(name) or _built_in(name)
        if not file:
            raise BadSchema(f"it imports {name}, which is not given with it")
        for imported in file.dependency:
            add(imported, (*importers, name))
        ordered[name] = file

    add(root, ())
    pool = _pool_of(ordered)
    if numbers:
        for name, file in ordered.items():
            if name not in _FIXED_FILES:
                _make_numbers(file, pool)
        pool = _pool_of(ordered)
    return pool.FindFileByName(root)


def _pool_of(files: dict[str, FileDescriptorProto]) -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in files.values():
            pool.AddSerializedFile(file.SerializeToString())
    except TypeError as error:
        raise BadSchema(str(error)[:300]) from None
    return pool


def _make_numbers(file: FileDescriptorProto, pool: descriptor_pool.DescriptorPool) -> None:
    """An enum or a boolean is an int32 on the wire. Read as one, it keeps even a value newer than the schema."""
    for field, linked in _fields_in(file, pool.FindFileByName(file.name)):
        if linked.type in (FieldDescriptorProto.TYPE_ENUM, FieldDescriptorProto.TYPE_BOOL):
            field.type = FieldDescriptorProto.TYPE_INT32
            field.ClearField("type_name")
            field.ClearField("default_value")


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
