"""Apicurio's own interface. Its serializers put IDs in headers that the Confluent one would take for other schemas."""

import re
from functools import partial
from urllib.parse import quote

import msgspec

from onnstream.stream.formats.frames import IdKind, SchemaId
from onnstream.stream.formats.registries.interface import NotRegistered, referred_texts
from onnstream.stream.formats.registries.rest import RestClient
from onnstream.stream.formats.schema import Schema

_LARGEST_ID = (1 << 63) - 1
_COMPATIBLE_PATH = re.compile(r"/ccompat/v\d+$")
_own_url = partial(_COMPATIBLE_PATH.sub, "/registry/v2")


class _ArtifactVersion(msgspec.Struct, rename="camel"):
    name: str
    artifact_id: str
    version: str
    group_id: str | None = None

    def __str__(self) -> str:
        return f'version {self.version} of "{self.artifact_id}"'


class _Artifact(msgspec.Struct):
    type: str


class _Found(msgspec.Struct):
    artifacts: list[_Artifact]


def schema_of(schema_id: SchemaId, rest: RestClient, urls: str) -> Schema:
    if not all(map(_COMPATIBLE_PATH.search, urls.split(","))):
        raise NotRegistered(
            "it is Apicurio's, and [kafka] schema_registry is no URL of Apicurio's such as "
            "http://registry:8080/apis/ccompat/v7"
        )
    if schema_id.number > _LARGEST_ID:
        raise NotRegistered("no registry gives out IDs so large")

    def text_at(path: str) -> tuple[str, list[_ArtifactVersion]]:
        references = rest.get(f"{path}/references", list[_ArtifactVersion], _own_url)
        return rest.get(path, str, _own_url), references

    def referred(reference: _ArtifactVersion) -> tuple[str, list[_ArtifactVersion]]:
        steps = reference.group_id or "default", reference.artifact_id, reference.version
        return text_at("/groups/{}/artifacts/{}/versions/{}".format(*(quote(step, safe="") for step in steps)))

    key = "globalId" if schema_id.kind is IdKind.GLOBAL_ID else "contentId"
    found = rest.get(f"/search/artifacts?{key}={schema_id.number}&limit=1", _Found, _own_url).artifacts
    if not found:
        raise NotRegistered("the registry has no such schema")
    text, references = text_at(f"/ids/{key}s/{schema_id.number}")
    return Schema(found[0].type, text, referred_texts(references if found[0].type != "JSON" else [], referred))
