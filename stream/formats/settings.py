"""Typed settings of where the messages' schemas come from."""

import re
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from onnstream.model.settings import Name, Settings


class SchemaFileSettings(Settings):
    schema_file: Path | None = Field(
        None,
        description="The schema of messages with no registry's framing: `.avsc`, `.proto` or a descriptor set.",
    )
    schema_message: Name | None = Field(
        None, description="Which Protobuf message of `schema_file` the topic holds. Unset: the file's first."
    )

    @model_validator(mode="after")
    def _check_message(self) -> Self:
        if self.schema_message and not self.schema_file:
            raise ValueError("schema_message needs schema_file")
        return self


class FormatSettings(SchemaFileSettings):
    protobuf_numbers: bool = Field(
        False, description="Read Protobuf's enums and booleans as numbers, which is how OpenRTB's JSON writes them."
    )
    schema_registry: str | None = Field(
        None, description="The schema registry's URL, or several separated by commas. Framed messages need it."
    )
    schema_registry_username: Name | None = Field(None, description="The registry's user or API key.")
    schema_registry_password: SecretStr | None = Field(
        None, description="Its password or API secret. Give it as `ONNSTREAM_KAFKA__SCHEMA_REGISTRY_PASSWORD`."
    )
    schema_registry_password_file: Path | None = Field(None, description="A file that holds that password instead.")
    schema_registry_token: SecretStr | None = Field(None, description="A bearer token, in place of user and password.")
    schema_registry_token_file: Path | None = Field(
        None, description="A file that holds that token instead. It is read for each request, so it may be renewed."
    )
    schema_registry_cafile: Path | None = Field(
        None, description="PEM file of the authority that signed the registry's certificate. Unset: the system's."
    )
    schema_registry_certfile: Path | None = Field(
        None, description="PEM file of the client's certificate, for mutual TLS with the registry."
    )
    schema_registry_keyfile: Path | None = Field(
        None, description="PEM file of its private key, unless `schema_registry_certfile` holds it."
    )
    schema_registry_key_password: SecretStr | None = Field(
        None, description="The password of that key, if it is encrypted."
    )

    @model_validator(mode="before")
    @classmethod
    def _take_credentials_out_of_urls(cls, given: Any) -> Any:
        """Other clients take https://user:password@host. The URL is shown in logs, so it must not keep them."""
        if not (isinstance(given, dict) and isinstance(given.get("schema_registry"), str)):
            return given
        urls, found = [], {}
        for url in re.split(r",\s*(?=https?://)", given["schema_registry"]):
            scheme, separator, rest = url.strip().partition("://")
            credentials, _, address = rest.rpartition("@")
            urls.append(scheme + separator + address)
            user, _, password = credentials.partition(":")
            if user:
                found["schema_registry_username"] = unquote(user)
            if password:
                found["schema_registry_password"] = unquote(password)
        return found | given | {"schema_registry": ",".join(urls)}

    @field_validator("schema_registry")
    @classmethod
    def _check_urls(cls, given: str | None) -> str | None:
        if given is None:
            return None
        for url in given.split(","):
            try:
                parts = urlsplit(url)
                is_sound = (
                    parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
                )
            except ValueError:
                is_sound = False
            if not is_sound or not re.fullmatch(r"[!-~]+", url) or any(mark in url for mark in "@?#"):
                raise ValueError('write each registry as a URL, such as "https://registry:8081"')
        return ",".join(url.rstrip("/") for url in given.split(","))

    @model_validator(mode="after")
    def _check_registry(self) -> Self:
        given = [key for key, value in self if key.startswith("schema_registry_") and value]
        if given and not self.schema_registry:
            raise ValueError(f"{given[0]} needs schema_registry")
        if self.schema_registry and self.schema_file:
            raise ValueError("give schema_registry for framed messages or schema_file for bare ones, not both")
        secrets = [key for key in given if key.endswith(("registry_password", "password_file", "token", "token_file"))]
        if len(secrets) > 1:
            raise ValueError(f"give {secrets[0]} or {secrets[1]}, not both")
        if any("password" in key for key in secrets) != bool(self.schema_registry_username):
            raise ValueError("schema_registry_username goes with a password, and a token goes alone")
        if self.schema_registry_keyfile and not self.schema_registry_certfile:
            raise ValueError("schema_registry_keyfile needs schema_registry_certfile")
        if (self.schema_registry_cafile or self.schema_registry_certfile) and "http://" in str(self.schema_registry):
            raise ValueError("schema_registry_cafile and schema_registry_certfile need an https:// schema_registry")
        return self
