"""Requests to a registry over HTTP: logging in, failing over, and what each status means."""

import base64
import http.client
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from onnstream.model.errors import Failure
from onnstream.stream.credentials import IssuerDown, is_passing, read_secret, read_token, tls_context
from onnstream.stream.formats.registries.interface import NotRegistered, RegistryDown, registry_down
from onnstream.stream.formats.settings import FormatSettings

Answer = TypeVar("Answer")

_ANSWER_SECONDS = 5
_MOST_ANSWER_BYTES = 16 << 20
_NOT_FOUND_CODES = (40401, 40402, 40403)  # no such subject, version or schema
_DENIED_CODE = 40301  # Confluent's, for a user whom it knows


class NoSuchRoute(RegistryDown):
    """A 404 that is not about a schema. An ingress with no backend says that too, so it is waited out."""


class _ErrorAnswer(msgspec.Struct):
    error_code: int = 0
    name: str = ""  # of Apicurio's exception


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would take the credentials along to the other host."""

    def redirect_request(self, *_: Any) -> None:
        return None


class RestClient:
    """Keeps no connection, and reads its secrets for each request: requests are rare, and secrets get renewed."""

    def __init__(self, settings: FormatSettings) -> None:
        self._settings, self._oauth = settings, settings.registry_oauth_client()
        self._urls = str(settings.schema_registry).split(",")
        self._opener()  # a wrong file is found at the start, and not at the first message
        self._given_login()

    def get(self, path: str, shape: type[Answer], base: Callable[[str], str] = str) -> Answer:
        """From the first URL that answers. `base` gives the URL of another interface of the same server.

        The shape `str` takes the answer as it is. Raises NotRegistered, RegistryDown, or another Failure.
        """
        tries = len(self._urls)
        while True:
            try:
                return self._get_from(base(self._urls[0]), path, shape)
            except (RegistryDown, NotRegistered) as error:
                self._urls.append(self._urls.pop(0))  # one that lags is not the next to be asked
                if isinstance(error, NotRegistered) or not (tries := tries - 1):
                    raise

    def _get_from(self, url: str, path: str, shape: type[Answer]) -> Answer:
        status, body = self._request(url, path)
        if status == 401 and self._oauth:
            self._oauth.forget()
            status, body = self._request(url, path)
        if status != 200:
            raise self._status_failure(url, status, body)
        try:
            return msgspec.convert(body.decode(), shape) if shape is str else msgspec.json.decode(body, type=shape)
        except ValueError:  # cut short, or a proxy's page
            raise registry_down(url, "its answer is not a schema") from None

    def _request(self, url: str, path: str) -> tuple[int, bytes]:
        request, opener = urllib.request.Request(url + path, headers=self._headers()), self._opener()
        try:
            try:
                response = opener.open(request, timeout=_ANSWER_SECONDS)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, response.read(_MOST_ANSWER_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise _connection_failure(url, getattr(error, "reason", error), error) from None

    def _headers(self) -> dict[str, str]:
        try:
            login = f"Bearer {self._oauth.token()}" if self._oauth else self._given_login()
        except IssuerDown as outage:
            raise RegistryDown(str(outage)) from None
        headers = {
            "Accept": "application/vnd.schemaregistry.v1+json, application/json",
            "Authorization": login,
            "target-sr-cluster": self._settings.schema_registry_logical_cluster,
            "Confluent-Identity-Pool-Id": self._settings.schema_registry_identity_pool,
        }
        return {name: value for name, value in headers.items() if value}

    def _given_login(self) -> str | None:
        settings = self._settings
        if user := settings.schema_registry_username:
            password = read_secret(
                settings.schema_registry_password, settings.schema_registry_password_file, "schema_registry_password"
            )
            return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
        token = read_token(settings.schema_registry_token, settings.schema_registry_token_file, "schema_registry_token")
        return f"Bearer {token}" if token else None

    def _opener(self) -> urllib.request.OpenerDirector:
        handlers = [urllib.request.HTTPSHandler(context=self._tls_context())] if "https://" in str(self._urls) else []
        return urllib.request.build_opener(_NoRedirects, *handlers)

    def _tls_context(self) -> ssl.SSLContext:
        settings = self._settings
        files = settings.schema_registry_cafile, settings.schema_registry_certfile, settings.schema_registry_keyfile
        password = settings.schema_registry_key_password
        return tls_context(*files, password, prefix="schema_registry", password_key="schema_registry_key_password")

    def _status_failure(self, url: str, status: int, body: bytes) -> Exception:
        error = _error_in(body)
        if status == 403 and error.error_code == _DENIED_CODE:  # one stray message can name another team's schema
            return NotRegistered("the registry does not let this user read it (HTTP 403)")
        if status in (401, 403):
            return Failure(
                f"The schema registry at {url} refused our credentials, or wants some (HTTP {status}). "
                f"Check [kafka] {self._login_keys()}, and the user's right to read"
            )
        if status == 404 and (error.error_code in _NOT_FOUND_CODES or error.name.endswith("NotFoundException")):
            return NotRegistered("the registry has no such schema")
        if is_passing(status):
            return registry_down(url, f"HTTP {status}")
        outage = registry_down(url, f"HTTP {status}, which is no registry's answer. Is the URL's scheme or path wrong?")
        return NoSuchRoute(*outage.args) if status == 404 else outage

    def _login_keys(self) -> str:
        if self._settings.schema_registry_username:
            return "schema_registry_username and schema_registry_password"
        if self._oauth or self._given_login():
            key = "schema_registry_oauth_scope" if self._oauth else "schema_registry_token"
            return f"{key}, for Confluent Cloud also schema_registry_logical_cluster and schema_registry_identity_pool"
        return "schema_registry_username and schema_registry_password, or else schema_registry_token"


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
    return registry_down(url, " ".join(str(cause).split())[:200])


def _error_in(body: bytes) -> _ErrorAnswer:
    try:
        return msgspec.json.decode(body, type=_ErrorAnswer)
    except ValueError:
        return _ErrorAnswer()
