"""From .proto text to descriptors, by protoc."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import grpc_tools
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.type import date_pb2

from onnstream.model.errors import Failure
from onnstream.stream.formats.schema import BadSchema

# Registries have these built in, so a schema imports them with no reference.
CONFLUENT_FILES = {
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
_WELL_KNOWN, _GOOGLE = Path(grpc_tools.__file__).with_name("_proto"), Path(date_pb2.__file__).parents[1]

_COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?(?:\*/|\Z)|("(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)""", re.S)
_IMPORT = re.compile(r"""\bimport\s*(?:(?:public|weak|option)\s*)?["']([^"'\n]+)["']\s*;""")
# Text that was printed from a descriptor declares the entry of each map, with an option that protoc refuses. A number
# that no field can have marks those messages while it compiles them.
_MAP_ENTRY, _ENTRY_MARK = re.compile(r"\boption\s+map_entry\s*=\s*true\s*;"), 19_876
# Older compilers let IAB11 stand beside IAB1_1 in proto2. Today's does so only with this option.
_NAMES_CLASH, _OLD_NAMES = "has the same name as", "deprecated_legacy_json_field_conflicts"
_ENUM = re.compile(r"\benum\s+\w+\s*\{")
_NO_COMPLAINT = re.compile(r"WARNING: |[IW]\d{4} |\S.*?: warning: ")


def compile_texts(
    texts: Mapping[str, str], given: Sequence[FileDescriptorProto] = ()
) -> dict[str, FileDescriptorProto]:
    """Gives these files and all that they import, which may be among `given`."""
    texts = {name: _MAP_ENTRY.sub(f"reserved {_ENTRY_MARK};", text) for name, text in texts.items()}
    try:
        files = _compile(texts, given)
    except BadSchema as error:
        if _NAMES_CLASH not in str(error):
            raise
        files = _compile({name: _with_old_names(text) for name, text in texts.items()}, given)
    for file in files.values():
        for message in _all_of(file.message_type):
            _restore_entry(message)
    return files


def local_texts(path: Path) -> dict[str, str]:
    """A .proto file, last, and what it imports: from the nearest folder, its own or one above, that has it all."""
    path = path.absolute()
    nearest = _texts_under(path.parent, path)
    if not nearest[1]:
        return nearest[0]
    tries = [nearest, *(_texts_under(folder, path) for folder in path.parent.parents)]
    # Where each lacks some, the one that has most lets protoc name what is truly missing.
    return max(tries, key=lambda tried: (not tried[1], len(tried[0])))[0]


def without_comments(text: str) -> str:
    """Every line keeps its number."""
    return _COMMENT_OR_STRING.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)


def _texts_under(folder: Path, path: Path) -> tuple[dict[str, str], bool]:
    """Also says whether an import is lacking."""
    root = path.relative_to(folder).as_posix()
    names, texts, is_lacking = [root], {}, False
    for name in names:  # which grows meanwhile
        if name == root or (_is_relative(name) and (folder / name).is_file()):
            texts[name] = (folder / name).read_text("utf-8-sig", "surrogateescape")
            names += [
                each for each in dict.fromkeys(_IMPORT.findall(without_comments(texts[name]))) if each not in names
            ]
        else:
            is_lacking |= not _is_supplied(name)
    return dict(reversed(texts.items())), is_lacking


def _is_supplied(name: str) -> bool:
    return name in CONFLUENT_FILES or (
        name.startswith("google/") and any((folder / name).is_file() for folder in (_WELL_KNOWN, _GOOGLE.parent))
    )


def _is_relative(name: str) -> bool:
    """And no option of protoc's."""
    is_plain = name.isprintable() and len(name.encode()) <= 250 and name[:1] not in "-@/"
    return is_plain and ".." not in PurePosixPath(name).parts


def _with_old_names(text: str) -> str:
    if _OLD_NAMES in (text := without_comments(text)) or re.match(r"\W*edition\b", text):
        return text
    return _ENUM.sub(rf"\g<0> option {_OLD_NAMES} = true;", text)


def _all_of(messages: Sequence[DescriptorProto]) -> Iterator[DescriptorProto]:
    for message in messages:
        yield message
        yield from _all_of(message.nested_type)


def _restore_entry(message: DescriptorProto) -> None:
    marks = [(reserved.start, reserved.end) for reserved in message.reserved_range]
    if marks == [(_ENTRY_MARK, _ENTRY_MARK + 1)] and [field.number for field in message.field] == [1, 2]:
        message.options.map_entry = True
        message.ClearField("oneof_decl")  # which stands for `optional` in proto3
        for field in message.field:
            field.ClearField("oneof_index")
            field.ClearField("proto3_optional")


def _compile(texts: Mapping[str, str], given: Sequence[FileDescriptorProto]) -> dict[str, FileDescriptorProto]:
    with tempfile.TemporaryDirectory() as scratch:
        sources, result, inputs = Path(scratch, "sources"), Path(scratch, "result"), Path(scratch, "inputs")
        for name, text in {**CONFLUENT_FILES, **texts}.items():
            if not _is_relative(name):
                raise BadSchema(f"{name[:100]!r} is not the relative name of a file")
            try:
                (sources / name).parent.mkdir(parents=True, exist_ok=True)
                (sources / name).write_text(text, "utf-8", "surrogateescape")
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise BadSchema(f"{name} is both a file and a folder") from None
        inputs.write_bytes(FileDescriptorSet(file=given).SerializeToString())
        options = [f"-I{sources}", f"-I{_WELL_KNOWN}", f"-Igoogle={_GOOGLE}", "--include_imports"]
        options += [f"--descriptor_set_in={inputs}", f"--descriptor_set_out={result}"]
        if complaint := _run_protoc([*options, *texts], sources):
            raise BadSchema(complaint.replace(f"{sources}/", "")[:300])
        return {file.name: file for file in FileDescriptorSet.FromString(result.read_bytes()).file}


def _run_protoc(arguments: Sequence[str], folder: Path) -> str | None:
    """Its first complaint about the schema. Any other end must not be taken for one, or messages would be rejected."""
    command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *arguments]
    # In a process of its own, since it prints its errors. In its own session, it is spared the learner's Ctrl-C.
    run = subprocess.run(command, capture_output=True, cwd=folder, start_new_session=True)
    lines = [line for line in run.stderr.decode(errors="replace").splitlines() if not _NO_COMPLAINT.match(line)]
    if not run.returncode:
        return None
    if run.returncode != 1 or not lines or lines[0].startswith("Traceback"):
        raise Failure(f"protoc ended with status {run.returncode} while compiling a schema. {''.join(lines[-1:])}")
    return lines[0]
