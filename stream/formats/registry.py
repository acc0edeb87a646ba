"""Asks a schema registry for schemas, over the REST interface that Confluent defined."""

import base64
import http.client
import re
import ssl
import urllib.error
import urllib.request
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.credentials import read_secret, tls_context
from onnstream.stream.formats.schema import Schema
from onnstream.stream.formats.settings import FormatSettings

Answer = TypeVar("Answer")

_ANSWER_SECONDS = 5
_MOST_ANSWER_BYTES = 16 << 20
_MOST_REFERENCES = 500
_LARGEST_ID = (1 << 31) - 1
_NOT_FOUND_CODES = (40401, 40402, 40403)  # no such subject, version or schema
_PASSING_STATUSES = (408, 425, 429)


class RegistryDown(Failure):
    """Trying again may help. Until then, nothing is known about the messages that need the registry."""


class NotRegistered(Exception):
    """The registry answered that it has no such schema."""


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _SchemaAnswer(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_Reference] | None = None


class _ErrorAnswer(msgspec.Struct):
    error_code: int


def reach_registry(settings: FormatSettings) -> str:
    """A line for `check`. Raises Failure with what to mend."""
    try:
        RegistryClient(settings).get("/schemas/ids/1", _SchemaAnswer)  # needs no right that the learner doesn't
    except NotRegistered:
        return f"{settings.schema_registry} answers"
    return f"{settings.schema_registry} answers, and holds schemas"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would take the credentials along to the other host."""

    def redirect_request(self, *_: Any) -> None:
        return None


class RegistryClient:
    """Keeps no connection, and reads its secrets for each request: requests are rare, and secrets get renewed."""

    def __init__(self, settings: FormatSettings) -> None:
        self._settings = settings
        self._urls = str(settings.schema_registry).split(",")
        self._opener()  # a wrong file is found at the start, and not at the first message
        self._authorization()

    def schema(self, schema_id: int) -> Schema:
        if schema_id > _LARGEST_ID:
            raise NotRegistered("no registry gives out IDs so large")
        path, references = f"/schemas/ids/{schema_id}", dict[str, str]()
        answer = self.get(path, _SchemaAnswer)
        kind = answer.schema_type or "AVRO"
        if kind == "AVRO":
            self._add_references(answer, "deleted=true", references, set())
        elif kind == "PROTOBUF":
            # A registry that can then gives descriptors, which need no compiling. Not all take this for other kinds.
            answer = self.get(f"{path}?format=serialized", _SchemaAnswer)
            self._add_references(answer, "deleted=true&format=serialized", references, set())
        return Schema(kind, answer.schema, references)

    def _add_references(self, answer: _SchemaAnswer, query: str, texts: dict[str, str], seen: set[str]) -> None:
        for reference in answer.references or ():
            if reference.name in seen:
                continue
            seen.add(reference.name)
            if len(seen) > _MOST_REFERENCES:
                raise NotRegistered(f"it has more than {_MOST_REFERENCES} references")
            path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
            try:
                referred = self.get(f"{path}?{query}", _SchemaAnswer)
            except NotRegistered:
                lacking = f'version {reference.version} of "{reference.subject}"'
                raise NotRegistered(f"the registry lacks {lacking}, which it refers to") from None
            self._add_references(referred, query, texts, seen)
            texts[reference.name] = referred.schema

    def get(self, path: str, shape: type[Answer]) -> Answer:
        """From the first URL that answers. Raises NotRegistered, RegistryDown, or Failure where waiting won't help."""
        for _ in self._urls[1:]:
            try:
                return self._get_from(self._urls[0], path, shape)
            except RegistryDown:
                self._urls.append(self._urls.pop(0))
        return self._get_from(self._urls[0], path, shape)

    def _get_from(self, url: str, path: str, shape: type[Answer]) -> Answer:
        headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"} | self._authorization()
        opener = self._opener()
        try:
            try:
                response = opener.open(urllib.request.Request(url + path, headers=headers), timeout=_ANSWER_SECONDS)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                status, body = response.status, response.read(_MOST_ANSWER_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise _connection_failure(url, getattr(error, "reason", error), error) from None
        if status != 200:
            raise _status_failure(url, status, body)
        try:
            return msgspec.json.decode(body, type=shape)
        except ValueError:  # cut short, or a proxy's page
            raise _down(url, "its answer is not a schema") from None

    def _authorization(self) -> dict[str, str]:
        settings = self._settings
        if user := settings.schema_registry_username:
            password = read_secret(
                settings.schema_registry_password, settings.schema_registry_password_file, "schema_registry_password"
            )
            return {"Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}
        token = read_secret(
            settings.schema_registry_token, settings.schema_registry_token_file, "schema_registry_token"
        ).strip()
        if not re.fullmatch("[!-~]*", token):  # http.client would refuse it too, and quote it
            raise ConfigError("[kafka] schema_registry_token must be one word of ASCII. Leave out the word Bearer")
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _opener(self) -> urllib.request.OpenerDirector:
        handlers = [urllib.request.HTTPSHandler(context=self._tls_context())] if "https://" in str(self._urls) else []
        return urllib.request.build_opener(_NoRedirects, *handlers)

    def _tls_context(self) -> ssl.SSLContext:
        settings = self._settings
        files = settings.schema_registry_cafile, settings.schema_registry_certfile, settings.schema_registry_keyfile
        password = settings.schema_registry_key_password
        return tls_context(*files, password, prefix="schema_registry", password_key="schema_registry_key_password")


def _down(url: str, cause: object) -> RegistryDown:
    return RegistryDown(
        f"Cannot reach the schema registry at {url} ({cause}). Check that it is running, and [kafka] schema_registry"
    )


def _connection_failure(url: str, cause: object, error: Exception) -> Failure:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Failure(
            f"The TLS certificate of the schema registry at {url} is not trusted ({cause.verify_message}). "
            "Check [kafka] schema_registry_cafile and the registry's name"
        )
    if re.search(r"ALERT_\w*(CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE)", str(error)):
        return Failure(
            f"The schema registry at {url} ended the TLS handshake: it may want a client certificate, or another. "
            "Check [kafka] schema_registry_certfile and schema_registry_keyfile"
        )
    return _down(url, " ".join(str(cause).split())[:200])


def _status_failure(url: str, status: int, body: bytes) -> Exception:
    if status in (401, 403):
        return Failure(
            f"The schema registry at {url} refused our credentials, or wants some (HTTP {status}). Check [kafka] "
            "schema_registry_username and schema_registry_password, or schema_registry_token, and their right to read"
        )
    if status == 404 and _error_code(body) in _NOT_FOUND_CODES:
        return NotRegistered("the registry has no such schema")
    if status >= 500 or status in _PASSING_STATUSES:
        return _down(url, f"HTTP {status}")
    # An ingress with no backend also says 404, so this is waited out. It never makes a dead letter.
    return _down(url, f"HTTP {status}, which is no registry's answer. Is the URL's scheme or path wrong?")


def _error_code(body: bytes) -> int | None:
    try:
        return msgspec.json.decode(body, type=_ErrorAnswer).error_code
    except ValueError:
        return None
