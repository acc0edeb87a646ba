"""Asks a schema registry for schemas, over the REST interface that Confluent defined."""

import base64
import http.client
import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from model.errors import ConfigError, Failure
from stream.formats.settings import FormatSettings

_ANSWER_SECONDS = 5
_MOST_ANSWER_BYTES = 16 << 20


class RegistryDown(Failure):
    """Trying again may help. Until then, nothing is known about the messages that need the registry."""


def reach_registry(settings: FormatSettings) -> str:
    """A line for `check`. Raises Failure with what to mend."""
    RegistryClient(settings).get("/schemas/types")
    return f"{settings.schema_registry} answers"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would take the credentials along to the other host."""

    def redirect_request(self, *_: Any) -> None:
        return None


class RegistryClient:
    def __init__(self, settings: FormatSettings) -> None:
        self._settings = settings
        self._urls = str(settings.schema_registry).split(",")

    def get(self, path: str) -> Any:
        """The JSON at a path. Raises RegistryDown, or another Failure where we are refused."""
        opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=self._tls_context()))
        request = urllib.request.Request(self._urls[0] + path, headers=self._authorization())
        try:
            with opener.open(request, timeout=_ANSWER_SECONDS) as answer:
                return json.loads(answer.read(_MOST_ANSWER_BYTES))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RegistryDown(
                f"Cannot reach the schema registry at {self._urls[0]} ({error}). "
                "Check that it is running, and [kafka] schema_registry"
            ) from None

    def _authorization(self) -> dict[str, str]:
        settings = self._settings
        if settings.schema_registry_username:
            password = _secret(settings.schema_registry_password, settings.schema_registry_password_file)
            pair = base64.b64encode(f"{settings.schema_registry_username}:{password}".encode()).decode()
            return {"Authorization": f"Basic {pair}"}
        token = _secret(settings.schema_registry_token, settings.schema_registry_token_file)
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._settings.schema_registry_cafile)


def _secret(given: SecretStr | None, file: Path | None) -> str:
    if not file:
        return given.get_secret_value() if given else ""
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not text"
        raise ConfigError(f"[kafka] cannot read the registry's secret in {file}: {why}") from None
