"""The REST interface that Confluent defined, and that Karapace, Redpanda and Apicurio have too."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from urllib.parse import quote, urlencode

import msgspec

from onnstream.stream.formats.frames import IdKind, SchemaId
from onnstream.stream.formats.registries import apicurio
from onnstream.stream.formats.registries.interface import NotRegistered, referred_texts
from onnstream.stream.formats.registries.rest import NoSuchRoute, RestClient
from onnstream.stream.formats.schema import Schema
from onnstream.stream.formats.settings import FormatSettings

_LARGEST_ID = (1 << 31) - 1
_CONTEXT = re.compile(r":\.[^:]*:")  # with which a subject starts, unless it is of the default one
_ZERO_HINT = "If the message has Apicurio's ID of eight bytes, have its producer put that in a header"


class _SubjectVersion(msgspec.Struct):
    name: str
    subject: str
    version: int

    def __str__(self) -> str:
        return f'version {self.version} of "{self.subject}"'


class _SchemaAnswer(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_SubjectVersion] | None = None
    subject: str | None = None

    def qualified_references(self) -> list[_SubjectVersion]:
        """A subject with no context is of the context that refers to it."""
        context = _CONTEXT.match(self.subject or "")
        return [
            msgspec.structs.replace(each, subject=context[0] + each.subject)
            if context and not _CONTEXT.match(each.subject)
            else each
            for each in self.references or ()
        ]


class ConfluentRegistry:
    def __init__(self, settings: FormatSettings, topic: str | None = None) -> None:
        self._rest, self._urls, self._topic = RestClient(settings), str(settings.schema_registry), topic

    def schemas(self, schema_id: SchemaId) -> Iterator[Schema]:
        try:
            if schema_id.kind is IdKind.ID:
                yield from self._by_number(schema_id.number)
            elif schema_id.kind is IdKind.GUID:
                yield from self._forms_at(f"/schemas/guids/{schema_id.text}", {})
            elif schema_id.kind is IdKind.GLUE:
                raise NotRegistered('it is AWS Glue\'s, which needs [kafka] schema_registry = "glue://REGION"')
            else:
                yield apicurio.schema_of(schema_id, self._rest, self._urls)
        except NoSuchRoute:
            if schema_id.kind is IdKind.ID:
                raise
            self.reach()
            raise NotRegistered("the registry looks up no IDs of this kind") from None

    def reach(self) -> str:
        with suppress(NotRegistered):
            self._rest.get("/schemas/ids/1", _SchemaAnswer)  # needs no right that the learner doesn't
            return f"{self._urls} answers, and holds schemas"
        return f"{self._urls} answers"

    def _by_number(self, number: int) -> Iterator[Schema]:
        if number > _LARGEST_ID:
            raise NotRegistered("no registry gives out IDs so large")
        # Each context counts its own IDs, and Confluent's registry finds the right one only by the topic's subject.
        if self._topic:
            with suppress(NotRegistered):  # the schema may be of another subject, or the user's rights may be
                yield from self._forms_at(f"/schemas/ids/{number}", {"subject": f"{self._topic}-value"})
                return
        try:
            yield from self._forms_at(f"/schemas/ids/{number}", {})
        except NotRegistered as error:
            raise error if number else NotRegistered(f"{error}. {_ZERO_HINT}") from None

    def _forms_at(self, path: str, query: dict[str, str]) -> Iterator[Schema]:
        """Text comes first, since Karapace's descriptors lose maps, `optional` and extensions."""
        yield (schema := self._schema_at(path, query, {}))
        if schema.kind == "PROTOBUF":
            yield self._schema_at(path, query, {"format": "serialized"})

    def _schema_at(self, path: str, query: dict[str, str], form: dict[str, str]) -> Schema:
        answer = self._rest.get(f"{path}?{urlencode(query | form)}".removesuffix("?"), _SchemaAnswer)
        kind = answer.schema_type or "AVRO"
        references = answer.qualified_references() if kind in ("AVRO", "PROTOBUF") else []
        return Schema(kind, answer.schema, referred_texts(references, partial(self._referred, form)))

    def _referred(self, form: dict[str, str], reference: _SubjectVersion) -> tuple[str, list[_SubjectVersion]]:
        path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
        answer = self._rest.get(f"{path}?{urlencode({'deleted': 'true'} | form)}", _SchemaAnswer)
        return answer.schema, answer.qualified_references()
